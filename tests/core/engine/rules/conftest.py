import functools

import pytest

from tests.core.engine.rules.support import ALL_WAYS, WAYS, Agent


@pytest.fixture
def wrapped(drive):
    """`wrapped(protocol, script, **behaviours)` makes an `Agent` of a wrapped `create_agent`."""
    return functools.partial(Agent, drive, "wrap")


@pytest.fixture(params=WAYS)
def agent(request, drive):
    """The same, in each of the main ways of wrapping."""
    return functools.partial(Agent, drive, request.param)


@pytest.fixture(params=ALL_WAYS)
def any_agent(request, drive):
    return functools.partial(Agent, drive, request.param)
