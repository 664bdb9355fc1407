"""What a run asks of its store, and what it does not wait for."""

import sqlite3
import threading
from contextlib import closing

import pytest
from langchain.agents import create_agent

from governor.engine import stop_requests
from governor.health import monitor
from governor.stores import Store
from governor.testing import ScriptedModel, call
from tests.integration.fleet.support import (
    HELLO,
    PATIENCE,
    given,
    logged,
    outcome,
    pay_tool,
    protocol,
    shopper,
    stored,
    writer,
)


def test_shared_caps_cost_one_command_to_admit_and_one_to_settle(govern, redis_server, redis_url, drive):
    caps = {"per": "task", "total": 1000}, {"per": "tenant", "total": 500, "window": "day"}
    gov = govern(protocol(*caps, {"per": "tenant", "max_tokens": 10_000}), redis_url)
    model, pay, config = gov.wrap(writer(2, 5)), gov.wrap(pay_tool()), given(tenant="acme")
    drive.invoke(model, "The first call also loads the scripts.", config)

    with redis_server.client() as client, client.monitor() as commands:
        for _ in range(3):
            drive.invoke(model, "hello", config)
            drive.invoke(pay, {}, config)
        client.echo("end")
        seen = list(until_end(commands))

    on_ledger = [each for each in seen if each["client_type"] != "lua" and ":caps" in each["command"]]
    assert [each["command"].split()[0] for each in on_ledger] == ["EVALSHA"] * 12


def until_end(commands):
    while (command := commands.next_command())["command"] != "ECHO end":
        yield command


@pytest.fixture
def always_stale(monkeypatch):
    monkeypatch.setattr(monitor, "CACHE_SECONDS", 0)
    monkeypatch.setattr(stop_requests, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(stop_requests, "MAX_STALE_SECONDS", 0)


def long_run(gov, body=lambda: None):
    model = ScriptedModel([*[call("pay")] * 10, "done"], model="free", max_tokens=10, repeat=True)
    return gov.wrap(create_agent(model, [pay_tool(body)]))


@pytest.mark.slow
def test_a_run_without_shared_limits_ends_while_redis_answers_nothing(
    govern, proxy, drive, always_stale, caplog
):
    gov = govern(protocol(), f"{proxy.url}?socket_timeout={PATIENCE}")
    proxy.flowing.clear()
    try:
        for _ in range(2):
            assert drive.invoke(long_run(gov), HELLO)["messages"][-1].content == "done"
        assert not gov._engine.client.down  # So no request has ended, even by timing out.
    finally:
        proxy.flowing.set()
    assert sum("is slow" in each for each in logged(caplog)) == 1
    assert [run.status for run in gov.runs()] == ["completed"] * 2


@pytest.mark.slow
def test_a_stop_is_obeyed_while_the_sqlite_file_is_locked(govern, sqlite_url, drive):
    gov = govern(protocol(), sqlite_url)
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), check_same_thread=False)) as other:

        def stop_and_lock():
            stop_requests.request_stop(
                gov._engine.store, run_id=None, labels={"tenant": "acme"}, reason="No."
            )
            other.execute("BEGIN EXCLUSIVE")

        drive.invoke(shopper(gov), HELLO)
        assert outcome(drive.invoke, long_run(gov, stop_and_lock), HELLO, given(tenant="acme")) != "ok"
        assert outcome(drive.invoke, long_run(gov), HELLO) == "ok"
        assert not gov._engine.client.down  # So the recorder is still waiting for the lock.
    gov.close()
    assert sorted(run.status for run in stored(sqlite_url)) == ["completed", "completed", "stopped"]


def test_a_run_without_shared_limits_never_calls_the_store_itself(govern, url, drive, always_stale):
    gov, threads = govern(protocol(), url), set()

    def noting(method):
        return lambda *args, **kwargs: threads.add(threading.current_thread().name) or method(*args, **kwargs)

    for name in Store.__abstractmethods__ - {"__str__"}:
        setattr(gov._engine.store, name, noting(getattr(gov._engine.store, name)))
    drive.invoke(long_run(gov), HELLO)

    assert "governor-refresh" in threads
    assert [name for name in threads if not name.startswith("governor") or "-store" in name] == []
