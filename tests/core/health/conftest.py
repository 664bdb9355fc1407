import pytest

from governor.testing import FakeClock
from tests.core.cli.conftest import cli  # noqa: F401


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/governor.db"


@pytest.fixture
def check(drive):
    """`check(gov, tools, ...)` is `check_tools` or `acheck_tools`, as `drive` is."""

    def run(gov, tools, **options):
        return (
            drive.run(gov.acheck_tools(tools, **options))
            if drive.is_async
            else gov.check_tools(tools, **options)
        )

    return run
