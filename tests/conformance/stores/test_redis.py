"""What is particular to Redis: the layout of its keys, and faults."""

import socket
import time
import traceback
from contextlib import closing
from dataclasses import replace

import pytest
import redis

from governor.errors import StoreError
from governor.queries.filters import RunFilter
from governor.queries.finder import RunFinder
from governor.stores import open_store
from governor.stores.base import Balance, Claim
from governor.stores.common import IDEMPOTENCY_SECONDS
from governor.stores.redis import run_hash
from tests.conformance.stores.samples import DAY, full_step, run, step
from tests.support.redis import HOST, Proxy, RedisServer, SentinelSet, wait_until
from tests.support.store_fixtures import require

USD = [Claim("usd", 10, 100)]


@pytest.fixture
def client(redis_server, redis_url):
    with redis_server.client(decode_responses=True) as client:
        yield client


@pytest.fixture
def proxy(redis_server, redis_url):
    with Proxy(redis_server) as proxy:
        yield proxy


@pytest.fixture
def store(proxy):
    with closing(open_store(proxy.url)) as store:
        yield store


def test_a_run_is_one_readable_hash(store, client):
    store.write([run("r:1", [step(1), full_step(2)])])
    expected = {
        "format": "1",
        "search#1:input_hash": "sha256:" + "a" * 64,
        "search#1:upstream": "[]",
        "search#1:status": "ok",
        "search#1:duration_ms": "1000.25",
        "search#1:cpu_percent": "12.5",
        "search#1:started_at": "2026-03-01T12:00:00.123456Z",
        "search#2:output_hash": "sha256:" + "b" * 64,
        "search#2:upstream": '["a:b#1","c\\"#2"]',
    }
    assert client.hgetall("attribution:exec_r:1").items() >= expected.items()
    assert DAY - 600 < client.ttl("attribution:exec_r:1") <= DAY


def test_a_step_that_was_read_in_part_is_left_out():
    fields = run_hash.encode([step(1), full_step(2)])
    del fields[b"search#2:failures"]
    assert run_hash.decode([fields]) == [step(1)]


def test_a_field_that_a_later_version_added_is_ignored(store, client):
    store.write([run(steps=[step(1)])])
    client.hset("attribution:exec_r", "search#1:mood", "calm")
    client.hincrby("attribution:exec_r", "search#1:fields")
    assert store.report("r").steps == (step(1),)


def test_nothing_of_a_run_outlasts_its_retention(store, client):
    store.write(
        [
            replace(run(steps=[step(1)], retention=0.05), terms=['["tool","a"]']),
            run("pending", retention=0.05),
        ]
    )
    wait_until(lambda: client.keys() == ["governor:format"], "the keys to expire", seconds=10)


def test_writing_prunes_the_indexes(store, client, clock):
    store.write([run("old"), run("kept", retention=9 * DAY)])
    clock.time += DAY
    store.write([run("new")])
    indexes = client.keys("governor:{runs}:*")
    assert [set(client.zrange(index, 0, -1)) for index in indexes] == [{"kept", "new"}] * 4


def test_an_evicted_run_leaves_no_gap_in_a_page(store, client):
    store.write([run(str(number), second=number) for number in range(3)])
    client.delete("attribution:exec_2")
    assert [summary.id for summary in store.summaries(2)] == ["1", "0"]


def test_an_evicted_part_of_the_index_never_lists_another_customers_run(store, client):
    def write(tenant):
        store.write([replace(run(tenant), terms=RunFilter(labels={"tenant": tenant}).terms())])

    write("a")
    client.delete("governor:{runs}:entries")
    write("b")
    found = [
        [each.id for each in RunFinder(store).entries(RunFilter(labels={"tenant": name}))] for name in "ab"
    ]
    assert found == [[], ["b"]]


def test_a_damaged_run_does_not_keep_the_others_from_being_found(store, client, caplog):
    store.write([run("damaged", [step(1)]), run("whole")])
    client.hset("attribution:exec_damaged", "search#1:number", "x")
    assert [each.id for each in RunFinder(store).entries(RunFilter())] == ["whole"]
    assert "damaged cannot be read" in caplog.text


def test_the_ledger_keeps_only_caps_without_a_window_forever(store, client, clock):
    store.hold("t", "h", [*USD, Claim("daily", 1, 9, "day")], 30)
    store.settle("t", "h", {"usd": 1})
    store.reserve_rate_slot("t", "k", "old", calls=1, period=1, max_wait=0)
    assert 0 < client.ttl("governor:{task:t}:ended") <= IDEMPOTENCY_SECONDS
    clock.time += DAY
    store.reserve_rate_slot("t", "k", "new", calls=1, period=1, max_wait=0)
    store.renew("t", [], 30)
    assert client.zrange("governor:{task:t}:turns:k", 0, -1) == ["new"]
    assert {key for key in client.scan_iter() if client.ttl(key) == -1} == {
        "governor:format",
        "governor:{task:t}:caps",
    }
    assert client.hgetall("governor:{task:t}:caps") == {":0:usd": "1 0 100 1"}
    assert not client.exists("governor:{task:t}:ended")


def test_a_newer_format_is_not_modified(store, client):
    client.set("governor:format", 2)
    for use in lambda: store.write([run()]), lambda: store.hold("t", "h", USD, 30):
        with pytest.raises(StoreError, match=r"has format 2.*Upgrade"):
            use()
    assert (client.keys(), client.get("governor:format")) == (["governor:format"], "2")


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("format", 2, "has format 2"), ("run", "{", "damaged"), ("search#1:number", "x", "damaged")],
)
def test_a_run_that_cannot_be_read_is_a_store_error(store, client, field, value, message):
    store.write([run(steps=[step(1)])])
    client.hset("attribution:exec_r", field, value)
    with pytest.raises(StoreError, match=message):
        store.report("r")


def test_without_create_reading_leaves_no_key(redis_url, client):
    store = open_store(redis_url, create=False)
    assert (store.summaries(5), store.balances(), client.keys()) == ([], {}, [])


def test_the_users_client_stays_connected(client):
    connection = client.client_id()
    with closing(open_store(client)) as store:
        store.write([run()])
    assert str(connection) in [each["id"] for each in client.client_list()]


def warm_up(store):
    """So that the server knows the scripts, and the next request is the one that takes effect."""
    store.hold("other", "h", [], 30)
    store.settle("other", "h", {})
    store.swap("other", "k", None, b"")
    store.reserve_rate_slot("other", "k", "turn", calls=1, period=1, max_wait=0)


def test_a_hold_is_one_round_trip_and_a_settlement_is_one(store, proxy):
    warm_up(store)
    before = proxy.requests
    store.hold("t", "h", [*USD, Claim("daily", 1, 9, "day")], 30)
    store.settle("t", "h", {"usd": 1})
    assert proxy.requests - before == 2


def test_a_lost_reply_changes_neither_the_effect_nor_the_answer(store, proxy):
    warm_up(store)
    for call, answer in [
        (lambda: store.hold("t", "h", [Claim("usd", 100, 100)], 600).ok, True),
        (lambda: store.settle("t", "h", {"usd": 7}).ok, True),
        (lambda: store.update("s", "k", lambda old: (old or b"") + b"x"), b"x"),
        (lambda: store.reserve_rate_slot("t", "k", "turn", calls=1, period=600, max_wait=0), 0),
    ]:
        proxy.drop_reply()
        assert call() == answer
    proxy.drop_reply(to=b"HSET")
    store.write([run(steps=[full_step(1)])])
    assert proxy.dropped == 5
    assert store.balances() == {"t": [Balance("usd", 100, 7, 0)]}
    assert store.report("r").steps == (full_step(1),)


def test_a_hold_whose_replies_are_all_lost_can_be_repeated(store, proxy):
    warm_up(store)
    proxy.drop_reply(times=2)
    with pytest.raises(StoreError):
        store.hold("t", "h", USD, 600)
    assert store.hold("t", "h", USD, 600).ok
    assert store.balances() == {"t": [Balance("usd", 100, 0, 10)]}


def test_waits_use_the_servers_clock(store):
    store.reserve_rate_slot("t", "k", "first", calls=1, period=600, max_wait=0)
    time.sleep(0.01)
    assert 500 < store.reserve_rate_slot("t", "k", "second", calls=1, period=600, max_wait=0) < 599.995


def test_a_restarted_server_keeps_working():
    require("redis-server")
    with RedisServer(durable=True) as server, closing(open_store(server.url)) as store:
        store.hold("t", "h", USD, 600)
        server.kill()
        with pytest.raises(StoreError, match=f"{HOST}:{server.port}"):
            store.settle("t", "h", {"usd": 7})
        server.start()
        assert store.hold("t", "h", USD, 600).ok
        assert store.settle("t", "h", {"usd": 7}).ok
        assert store.balances() == {"t": [Balance("usd", 100, 7, 0)]}


def test_a_cluster_keeps_working_once_its_nodes_are_back(cluster):
    with closing(open_store(cluster.url)) as store:
        store.renew("t", [], 30)
        for node in cluster.nodes:
            node.kill()
        try:
            with pytest.raises(StoreError):
                store.renew("t", [], 30)
        finally:
            for node in cluster.nodes:
                node.start()
            cluster.wait_until_whole()
        assert store.hold("t", "h", USD, 600).ok
        assert store.balances() == {"t": [Balance("usd", 100, 0, 10)]}


@pytest.mark.slow
def test_a_failover_is_followed():
    require("redis-server")
    with SentinelSet() as servers, closing(open_store(servers.url)) as store:
        store.hold("t", "h", USD, 600)
        servers.wait_for_replica()
        servers.fail_over()
        servers.sentinels[0].kill()
        assert store.settle("t", "h", {"usd": 7}).ok
        assert store.balances() == {"t": [Balance("usd", 100, 7, 0)]}


@pytest.mark.parametrize(
    "form", ["redis://{}", "rediss://{}", "redis+sentinel://{}/main", "redis+cluster://{}"]
)
@pytest.mark.parametrize("silent", [False, True], ids=["refusing", "silent"])
def test_a_server_that_is_down_is_an_error_only_at_first_use(form, silent):
    with socket.socket() as port:
        port.bind((HOST, 0))
        if silent:
            port.listen()
        url = form.format(f":hunter2@{HOST}:{port.getsockname()[1]}")
        store = open_store(url + "?socket_timeout=0.05&socket_connect_timeout=0.05")
        with pytest.raises(StoreError, match=HOST) as caught:
            store.hold("t", "h", USD, 30)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_tls_checks_the_password_and_the_certificate(tls):
    wrong = tls.url.replace("sesame", "barley")
    with pytest.raises(StoreError, match="password") as caught:
        open_store(wrong).summaries(1)
    assert "barley" not in "".join(traceback.format_exception(caught.value))
    with pytest.raises(StoreError, match="certificate verify failed"):
        open_store(tls.url.partition("?")[0]).summaries(1)


def test_a_client_of_a_sentinel_is_named_by_its_service(sentinel):
    sentinels = redis.Sentinel([(HOST, server.port) for server in sentinel.sentinels])
    store = open_store(sentinels.master_for(sentinel.service))
    store.put("s", {"k": b"v"})
    assert (store.get("s", "k"), str(store)) == (b"v", "Redis behind Sentinel, service governor")
