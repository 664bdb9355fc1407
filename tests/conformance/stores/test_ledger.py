"""Conformance: holds and turns."""

from datetime import UTC, datetime

import pytest

from governor.stores.base import Balance, Claim
from governor.stores.common import IDEMPOTENCY_SECONDS
from tests.conformance.stores.samples import AWKWARD, DAY


def usd(amount, limit=100, window=None):
    return [Claim("usd", amount, limit, window)]


def totals(store):
    return [(balance.spent, balance.held) for balance in store.balances().get("t", [])]


def refused(reply):
    assert not reply.ok
    return reply.balances


def test_a_hold_is_settled_once(store):
    assert store.hold("t", "h", usd(60), 30).ok
    assert totals(store) == [(0, 60)]
    assert store.settle("t", "h", {"usd": 25}).ok
    assert not store.settle("t", "h", {"usd": 25}).ok
    assert not store.settle("t", "never", {"usd": 25}).ok
    assert store.balances() == {"t": [Balance("usd", 100, 25, 0)]}


def test_claims_are_taken_together_or_not_at_all(store):
    both = [Claim("new", 1, 5), *usd(41)]
    store.hold("t", "first", usd(60), 30)
    assert refused(store.hold("t", "h", both, 30)) == [Balance("new", 5, 0, 0), Balance("usd", 100, 0, 60)]
    assert totals(store) == [(0, 60)]
    store.settle("t", "first", {})
    assert store.hold("t", "h", both, 30).ok
    assert totals(store) == [(0, 1), (0, 41)]


def test_a_hold_may_claim_nothing_or_one_cap_twice(store):
    assert store.hold("t", "nothing", [], 30).ok
    assert store.hold("t", "twice", usd(60) + usd(60, limit=70), 30).ok
    assert store.settle("t", "nothing", {}).ok
    assert store.settle("t", "twice", {"usd": 5}).ok
    assert totals(store) == [(5, 0)]


def test_a_repeated_hold_changes_nothing_until_it_is_forgotten(store, clock):
    assert store.hold("t", "h", usd(100), 30).ok
    assert store.hold("t", "h", usd(100), 30).ok
    store.settle("t", "h", {"usd": 1})
    clock.time += IDEMPOTENCY_SECONDS - 1
    assert store.hold("t", "h", usd(5), 30).ok
    assert totals(store) == [(1, 0)]
    clock.time += 1
    store.hold("t", "h", usd(5), 30)
    assert totals(store) == [(1, 5)]


def test_a_free_claim_is_granted_until_a_settlement_exceeds_the_cap(store):
    store.hold("t", "h", usd(100), 30)
    assert store.hold("t", "full", usd(0), 30).ok
    store.settle("t", "h", {"usd": 101})
    assert refused(store.hold("t", "passed", usd(0), 30)) == [Balance("usd", 100, 101, 0)]


def test_large_amounts_are_exact(store):
    limit = 10**15
    store.hold("t", "a", usd(limit - 1, limit), 30)
    assert refused(store.hold("t", "b", usd(2, limit), 30)) == [Balance("usd", limit, 0, limit - 1)]
    assert not store.hold("t", "b", usd(10**30, limit), 30).ok
    assert store.hold("t", "b", usd(1, limit), 30).ok
    store.settle("t", "a", {"usd": 3 * limit + 7})
    assert totals(store) == [(3 * limit + 7, 1)]


def test_an_expired_hold_is_charged_and_its_slot_freed(store, clock):
    slot = [Claim("slot", 1, 1, spends=False)]
    store.hold("t", "h", usd(60) + slot, 30)
    assert refused(store.hold("t", "next", slot, 30)) == [Balance("slot", 1, 0, 1)]
    clock.time += 30
    store.renew("t", ["h"], 30)
    assert not store.settle("t", "h", {"usd": 1}).ok
    assert store.hold("t", "next", slot, 30).ok
    assert totals(store) == [(60, 0)]


def test_renewal_extends_only_the_holds_named(store, clock):
    store.hold("t", "long", usd(1), 30)
    store.hold("t", "short", usd(10), 30)
    clock.time += 29
    store.renew("t", ["long", "never"], 30)
    clock.time += 29
    assert totals(store) == [(10, 1)]


def test_a_hold_is_charged_to_the_window_that_it_was_taken_in(store, clock):
    store.hold("t", "h", usd(100, window="day"), 2 * DAY)
    assert refused(store.hold("t", "next", usd(7, window="day"), 30))[0].resets_at == datetime(
        2026, 3, 2, tzinfo=UTC
    )
    clock.time += DAY
    assert store.balances() == {}
    assert store.hold("t", "next", usd(7, window="day"), 30).ok
    assert store.settle("t", "h", {"usd": 100}).ok
    assert store.balances() == {"t": [Balance("usd", 100, 0, 7, datetime(2026, 3, 3, tzinfo=UTC))]}


def test_the_limit_shown_is_the_last_claimed_even_by_a_refused_hold(store):
    store.hold("t", "a", usd(60), 30)
    assert not store.hold("t", "b", usd(1, limit=50), 30).ok
    assert store.balances()["t"][0].limit == 50


def test_special_characters_in_names_are_preserved(store):
    for task in AWKWARD:
        assert store.hold(task, task, [Claim(key, 1, 1) for key in AWKWARD], 30).ok
        assert store.settle(task, task, {task: 1}).ok
        assert store.reserve_rate_slot(task, task, task, calls=1, period=60, max_wait=0) == 0
        assert store.reserve_rate_slot("t", task, "turn", calls=1, period=60, max_wait=0) == 0
    assert store.balances() == {
        task: [Balance(key, 1, int(key == task), 0) for key in sorted(AWKWARD)] for task in AWKWARD
    }


@pytest.fixture
def turn(store):
    return lambda slot_id, max_wait=99: store.reserve_rate_slot(
        "t", "k", slot_id, calls=2, period=10, max_wait=max_wait
    )


def test_turns_respect_the_rate_in_any_period(turn, clock):
    assert turn("a") == 0
    clock.time += 4.5
    assert [turn(name) for name in "bcde"] == [0, 5.5, 10, 15.5]
    clock.time += 40
    assert [turn(name) for name in "fgh"] == [0, 0, 10]


def test_a_turn_too_far_away_is_not_reserved(turn):
    assert [turn(name, max_wait=9) for name in "abcdef"] == [0, 0, 10, 10, 10, 10]
    assert [turn(name, max_wait=10) for name in "cde"] == [10, 10, 20]


def test_a_repeated_turn_keeps_its_scheduled_time(turn, clock):
    assert [turn(name) for name in "aabcc"] == [0, 0, 0, 10, 10]
    clock.time += 4
    assert [turn(name) for name in "acd"] == [0, 6, 6]
    clock.time += 60
    assert [turn(name) for name in "abcef"] == [0] * 5


def test_a_hold_that_arrives_after_its_release_takes_nothing(store):
    assert not store.settle("t", "late", {}).ok
    store.hold("t", "late", [Claim("usd", 10, 100)], 30)
    assert store.balances() == {}
