"""What goes over the wire to Redis, and what happens when a reply does not come back."""

import pytest
import redis

from governor import StepFailed
from tests.integration.fleet.support import TEN, given, ledger, outcome, pay_tool, protocol, writer
from tests.support.redis import wait_until

HOLD, SETTLE, TURN = b'"amount"', b":receipt:", b":turns:"
"""Bytes that only the one kind of request has."""


@pytest.fixture
def sent(monkeypatch):
    """Each request that redis-py sends. A pipeline is one."""
    requests, send = [], redis.Connection.send_packed_command

    def noted(connection, command, *args, **kwargs):
        requests.append(b"".join(command))
        send(connection, command, *args, **kwargs)

    monkeypatch.setattr(redis.Connection, "send_packed_command", noted)
    return requests


def test_a_hold_on_many_caps_is_one_round_trip_and_so_is_its_settlement(redis_url, sent, govern, drive):
    caps = [{"per": "tenant", "window": "day", "total": 99, "max_tokens": 99}, {"per": "task", "credits": 99}]
    during = []
    model = govern(protocol(*caps), redis_url).wrap(writer(1, 8, lambda: during.append(trips())))

    def trips():
        return sum(b"{task:shop}" in request for request in sent)

    drive.invoke(model, "hello", given(tenant="acme"))  # The server learns the scripts.
    sent.clear()
    for _ in range(3):
        drive.invoke(model, "hello", given(tenant="acme"))
    assert (during[1:], trips()) == ([1, 3, 5], 6)


def test_a_run_without_shared_limits_takes_no_hold(redis_url, sent, govern, drive):
    drive.invoke(govern(protocol(), redis_url).wrap(pay_tool()), {})
    assert sent and not any(HOLD in request for request in sent)
    assert ledger(redis_url) == {}


@pytest.mark.parametrize(
    ("request_kind", "times", "ends", "spent"),
    [(HOLD, 1, "ok", 2), (HOLD, 2, "STORE_UNAVAILABLE", 1), (SETTLE, 1, "ok", 2), (SETTLE, 3, "ok", 2)],
    ids=["hold", "hold-twice", "settlement", "settlement-thrice"],
)
def test_a_request_whose_reply_was_lost_counts_once(proxy, govern, drive, request_kind, times, ends, spent):
    model = govern(protocol(TEN), proxy.url).wrap(writer(1, 8))
    drive.invoke(model, "hello")
    proxy.drop_reply(request_kind, times)
    assert outcome(drive.invoke, model, "hello") == ends
    wait_until(lambda: proxy.dropped == times, "the replies to be lost")
    wait_until(lambda: ledger(proxy.url) == {"shop": (spent, 0)}, "the hold to end", seconds=20)


def test_a_turn_whose_reply_was_lost_is_taken_once(proxy, govern, drive):
    pay = govern(protocol(rate_limit="3/hour"), proxy.url).wrap(pay_tool())
    drive.invoke(pay, {})
    proxy.drop_reply(TURN)
    assert [drive.invoke(pay, {}) for _ in range(2)] == ["paid", "paid"]
    with pytest.raises(StepFailed, match="rate_limit"):
        drive.invoke(pay, {})
    assert proxy.dropped == 1


def test_records_whose_reply_was_lost_are_stored_once(proxy, govern):
    gov = govern(None, proxy.url)
    proxy.drop_reply(b"attribution:exec_", 2)
    gov.wrap(pay_tool()).invoke({})
    (run,) = gov.runs()
    assert (proxy.dropped, run.status, [step.id for step in run.steps]) == (2, "completed", ["pay#1"])
