from contextlib import ExitStack, closing

import pytest

from governor import Governor
from tests.core.cli.conftest import cli  # noqa: F401
from tests.integration.fleet.conftest import fallible, sqlite_url, url  # noqa: F401


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("governor.live_protocol.watcher.POLL_SECONDS", 0.01)
    monkeypatch.setattr("governor.live_protocol.sources.STABLE_SECONDS", 0.02)
    monkeypatch.setattr("governor.live_protocol.sources.SHRUNK_STABLE_SECONDS", 0.04)


@pytest.fixture
def closed():
    """`closed(gov)` gives it back, and closes it with the test."""
    with ExitStack() as stack:
        yield lambda gov: stack.enter_context(closing(gov))


@pytest.fixture
def follow(closed):
    return lambda store=None, **options: closed(Governor.from_store("shop", store=store, **options))
