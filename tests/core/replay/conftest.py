import pytest
from langchain_core.tools import tool

from governor import Governor
from tests.core.cli.conftest import cli  # noqa: F401
from tests.core.replay.parts import FULL


@pytest.fixture
def gov():
    with Governor(FULL, store="memory://") as governor:
        yield governor


@pytest.fixture
def effects():
    return []


@pytest.fixture
def sales(effects):
    @tool
    def sales(region: str) -> list:
        """Sales in a region."""
        effects.append(region)
        if region == "down":
            raise ConnectionError("no route to the warehouse")
        return [1, 2, 3]

    return sales
