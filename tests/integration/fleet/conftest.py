import signal
from contextlib import ExitStack, closing, contextmanager

import pytest

from governor import Governor
from tests.support.redis import Proxy, RedisServer
from tests.support.store_fixtures import require


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/governor.db"


@pytest.fixture(params=["sqlite", "redis"])
def url(request):
    """The stores that processes can share."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def govern():
    """Makes Governors that are closed with the test. `lease` is in seconds."""

    def make(protocol, store, *, lease=None, **options):
        gov = stack.enter_context(closing(Governor(protocol, store=store, **options)))
        if lease:
            gov._engine.leases.seconds = lease
        return gov

    with ExitStack() as stack:
        yield make


@pytest.fixture
def proxy(redis_server, redis_url):
    with Proxy(redis_server) as proxy:
        yield proxy


class Fallible(RedisServer):
    """A Redis that can fail for a while, and keeps its data."""

    def __init__(self, way):
        super().__init__(durable=True)
        self.way = way

    @property
    def url(self):
        return f"{super().url}?socket_timeout=0.5"

    def fail(self):
        self.kill() if self.way == "refusing" else self.process.send_signal(signal.SIGSTOP)

    def recover(self):
        self.start() if self.way == "refusing" else self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def down(self):
        self.fail()
        try:
            yield
        finally:
            self.recover()


@pytest.fixture(params=["refusing", "silent"])
def fallible(request):
    require("redis-server")
    with Fallible(request.param) as server:
        yield server
