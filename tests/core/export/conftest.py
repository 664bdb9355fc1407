import pytest

from tests.core.cli.conftest import cli  # noqa: F401


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Also the store of every command."""
    url = f"sqlite:///{tmp_path}/runs.db"
    monkeypatch.setenv("GOVERNOR_STORE", url)
    return url
