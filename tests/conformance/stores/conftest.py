import hashlib
import time
from contextlib import ExitStack, closing

import pytest

from governor.clock import Clock
from governor.stores import open_store
from governor.stores.redis import connection as redis_connection
from governor.stores.redis.store import RedisStore
from tests.conformance.stores.samples import START
from tests.support.redis import Cluster, RedisServer, SentinelSet, TlsServer
from tests.support.store_fixtures import require


class SetClock(Clock):
    time = START.timestamp() // 1

    def now(self):
        return self.time


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when it is set. Redis's scripts read it too, but its keys expire in real time."""
    clock, script = SetClock(), redis_connection._load_script

    def with_set_time(parts):
        seconds, fraction = divmod(clock.time, 1)
        reply = b"{'%d', '%d'}" % (seconds, round(fraction * 1e6))
        source = script(parts)[0].replace(b"redis.call('TIME')", reply)
        return source, hashlib.sha1(source).hexdigest().encode()

    monkeypatch.setattr(redis_connection, "_load_script", with_set_time)
    return clock


def _serve(servers, *programs):
    for program in programs:
        require(program)
    with servers:
        yield servers


@pytest.fixture(scope="package")
def valkey():
    yield from _serve(RedisServer(program="valkey-server"), "valkey-server")


@pytest.fixture(scope="package")
def tls():
    yield from _serve(TlsServer(), "redis-server", "openssl")


@pytest.fixture(scope="package")
def sentinel():
    yield from _serve(SentinelSet(), "redis-server")


@pytest.fixture(scope="package")
def cluster():
    yield from _serve(Cluster(), "redis-server")


REDISES = {
    "redis": ("redis_server", None),
    "valkey": ("valkey", None),
    "tls": ("tls", None),
    "sentinel": ("sentinel", None),
    "cluster": ("cluster", None),
    "resp2-client": ("redis_server", {"protocol": 2, "decode_responses": True, "encoding": "latin-1"}),
    "resp3-client": ("redis_server", {"protocol": 3, "decode_responses": True}),
    "cluster-client": ("cluster", {"decode_responses": True}),
}


@pytest.fixture(params=["memory", "sqlite", *REDISES])
def store(request, tmp_path, clock):
    """Each kind of store, empty."""
    with ExitStack() as stack:
        if request.param in REDISES:
            fixture, options = REDISES[request.param]
            servers = request.getfixturevalue(fixture)
            servers.flush()
            address = stack.enter_context(servers.client(**options)) if options else servers.url
        else:
            address = "memory://" if request.param == "memory" else f"sqlite:///{tmp_path}/governor.db"
        yield stack.enter_context(closing(open_store(address, clock=clock)))


@pytest.fixture
def advance_past(store, clock):
    """Advance time by more than this many seconds, both for key expiry and for scripts."""

    def wait(seconds):
        clock.time += seconds + 0.01
        if isinstance(store, RedisStore):
            time.sleep(seconds + 0.01)

    return wait


@pytest.fixture(params=["sqlite", "redis"])
def shared_url(request, tmp_path):
    """The stores that processes can share."""
    if request.param == "redis":
        return request.getfixturevalue("redis_url")
    return f"sqlite:///{tmp_path}/new/governor.db"
