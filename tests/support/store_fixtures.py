"""Fixtures for stores and the servers behind them."""

import os
import shutil

import pytest

from tests.support.redis import RedisServer


def require(program):
    """Skip the test where a program is missing, but fail it in CI."""
    if not shutil.which(program):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"{program} is not on PATH")


@pytest.fixture(scope="session")
def redis_server():
    require("redis-server")
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    redis_server.flush()
    return redis_server.url


@pytest.fixture(params=["memory", "sqlite", "redis"])
def store_url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_url")
    return "memory://" if request.param == "memory" else f"sqlite:///{tmp_path}/governor.db"
