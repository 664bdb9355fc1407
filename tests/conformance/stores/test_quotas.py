"""Thresholds, overrides, adjustments and rows of spending."""

from datetime import UTC, date, datetime

from governor.stores import base
from governor.stores.base import UNKNOWN_LIMIT, Balance, BalanceId, Claim, SpendEntry, SpendKey, SpendTotals
from governor.stores.redis import ledger as redis_ledger

DAY = 86400
TODAY, TOMORROW = date(2026, 3, 1), date(2026, 3, 2)
DAILY, FOREVER = BalanceId("usd", "day"), BalanceId("all", None)
ROWS = [SpendKey("all", "row"), SpendKey("by tenant", "a")]


def daily(amount, limit=100, thresholds=()):
    return [Claim("usd", amount, limit, "day", thresholds=thresholds)]


def entry(usd, keys=ROWS, day=None):
    return SpendEntry(keys, SpendTotals(usd, calls=1), day)


def shares(reply):
    return [crossing.millionths for crossing in reply.crossings]


def pay(store, hold_id, amount, limit=100, thresholds=(500_000, 800_000)):
    """Returns the thresholds that were found."""
    held = store.hold("t", hold_id, daily(amount, limit, thresholds), 30)
    return sorted({*shares(held), *shares(store.settle("t", hold_id, {"usd": amount}))})


def rows(store, series="all", first=TODAY, last=TOMORROW):
    return {(each.ledger, each.day, each.row): each.totals for each in store.read_spend(series, first, last)}


def test_each_threshold_is_found_once_in_each_window(store, clock):
    assert [pay(store, str(number), usd) for number, usd in enumerate([49, 1, 29, 1, 20])] == [
        [],
        [500_000],
        [],
        [800_000],
        [],
    ]
    clock.time += DAY
    assert pay(store, "next day", 90) == [500_000, 800_000]


def test_a_threshold_is_exact_at_the_largest_limit(store):
    limit, needed = 10**15 - 1, -(-(10**15 - 1) * 333_333 // 10**6)
    assert pay(store, "below", needed - 1, limit, (333_333,)) == []
    assert pay(store, "at", 1, limit, (333_333,)) == [333_333]


def test_a_threshold_that_no_settlement_crossed_goes_to_the_next_hold_even_if_refused(store, clock):
    store.hold("t", "killed", daily(60, thresholds=(500_000,)), 30)
    clock.time += 31
    store.balances()
    reply = store.hold("t", "next", daily(50, thresholds=(500_000,)), 30)
    assert not reply.ok
    assert [(share, balance.spent) for share, balance in reply.crossings] == [(500_000, 60)]
    store.adjust("t", [DAILY], entry(20), b"charge", covered=True)
    assert pay(store, "last", 1) == [800_000]


def test_neither_a_refund_nor_a_higher_limit_repeats_a_threshold(store):
    assert pay(store, "first", 50) == [500_000]
    store.adjust("t", [DAILY], entry(-40), b"refund", covered=True)
    assert pay(store, "again", 45) == []
    assert pay(store, "upgraded", 800, limit=1000) == [800_000]


def test_an_override_replaces_every_limit_in_every_window_until_it_is_cleared(store, clock):
    store.set_override("t", DAILY, 500, b"set")
    assert store.balances() == {"t": [Balance("usd", 500, 0, 0, datetime(2026, 3, 2, tzinfo=UTC), True)]}
    for day in "12":
        assert pay(store, day, 300) == [500_000]
        refused = store.hold("t", "more", daily(201, limit=10**6), 30)
        assert (refused.ok, refused.balances[0].limit) == (False, 500)
        clock.time += DAY
    store.set_override("t", DAILY, None, b"clear")
    store.set_override("t", DAILY, 500, b"set")  # A request that arrives twice.
    assert not store.hold("t", "more", daily(101), 30).ok
    assert sorted(store.audit_records()) == [b"clear", b"set"]


def test_an_adjustment_applies_once_and_stops_at_zero(store):
    assert store.adjust("t", [FOREVER], entry(50), b"charge", covered=True).ok
    pay(store, "h", 10)
    assert not store.adjust("t", [FOREVER, DAILY], entry(-51), b"too much", covered=True).ok
    for _ in range(2):
        reply = store.adjust("t", [FOREVER, DAILY], entry(-20), b"refund", covered=True)
        assert (reply.ok, [each.spent for each in reply.balances]) == (True, [30, 0])
    assert [each.limit for each in store.read_balances("t", [DAILY, FOREVER])] == [100, UNKNOWN_LIMIT]
    assert rows(store)["t", TODAY, "row"].usd == 30
    assert sorted(store.audit_records()) == [b"charge", b"refund"]


def test_a_hold_adds_to_the_rows_of_its_own_day_once_however_it_ends(store, clock):
    for hold_id, lease in ("settled", 2 * DAY), ("released", 2 * DAY), ("expired", 30):
        store.hold("t", hold_id, daily(30), lease, SpendEntry(ROWS, SpendTotals(30, 30, calls=1)))
    assert rows(store) == {}
    clock.time += DAY
    assert rows(store) == {("t", TODAY, "row"): SpendTotals(30, 30, calls=1)}
    for hold_id in "settled", "settled", "expired":
        store.settle("t", hold_id, {"usd": 7}, SpendTotals(7, tokens=5, calls=1))
    store.settle("t", "released", {})
    assert rows(store, "by tenant") == {("t", TODAY, "a"): SpendTotals(37, 30, tokens=5, calls=2)}


def test_a_batch_is_added_once_and_read_by_series_and_day(store, monkeypatch):
    monkeypatch.setattr(redis_ledger, "_ROWS_PER_PAGE", 1)
    large = 4 * 10**15 + 1
    batch = [entry(large, day=TODAY), entry(2, day=TOMORROW), entry(3, [SpendKey("al", "row")], TODAY)]
    for ledger, writer, sequence in (
        ("t", "a", 0),
        ("t", "a", 1),
        ("t", "a", 1),
        ("t", "a", 0),
        ("{é} *", "a", 0),
    ):
        store.add_spend(ledger, writer, sequence, batch)
    assert {key: totals.usd for key, totals in rows(store, last=TODAY).items()} == {
        ("t", TODAY, "row"): 2 * large,
        ("{é} *", TODAY, "row"): large,
    }
    assert {day for _, day, _ in rows(store, first=TOMORROW, last=date.max)} == {TOMORROW}
    assert len(rows(store, first=date.min)) == 4


def test_rows_beyond_the_bound_go_to_their_overflow_row(store, monkeypatch):
    monkeypatch.setattr(base, "MAX_BOUNDED_ROWS", 2)
    keys = [*(SpendKey("all", row, "rest") for row in "abcda"), SpendKey("all", "exact")]
    store.add_spend("t", "w", 0, [entry(1, [key]) for key in keys])
    assert {row: totals.usd for (_, _, row), totals in rows(store).items()} == {
        "a": 2,
        "b": 1,
        "rest": 2,
        "exact": 1,
    }
