"""The ledger against a plain model, which keeps every hold and adds them up when asked."""

import itertools
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from governor.stores import open_store
from governor.stores.base import Balance, Claim

UNIT = 10**14 - 1
CAPS = {
    "total": (10 * UNIT, None, True),
    "minute": (5 * UNIT, "minute", True),
    "slots": (3 * UNIT, None, False),
}

hold_ids = st.sampled_from("abcdef")
leases = st.sampled_from([1, 8, 30])
amounts = st.dictionaries(st.sampled_from(list(CAPS)), st.integers(0, 4).map(lambda n: n * UNIT), min_size=1)


@dataclass
class Hold:
    held: dict
    taken_at: float
    expires_at: float
    settled: dict | None = None


class Ledger(RuleBasedStateMachine):
    def __init__(self, store, clock, task):
        super().__init__()
        self.store, self.clock, self.task = store, clock, task
        self.holds = {}
        clock.time += -clock.time % 60 + 45

    def is_open(self, hold):
        return hold is not None and hold.settled is None and hold.expires_at > self.clock.time

    def holds_on(self, key):
        minute = self.clock.time // 60
        holds = [hold for hold in self.holds.values() if key in hold.held]
        return [hold for hold in holds if key != "minute" or hold.taken_at // 60 == minute]

    def balance(self, key):
        limit, window, spends = CAPS[key]
        spent = held = 0
        for hold in self.holds_on(key):
            if self.is_open(hold):
                held += hold.held[key]
            elif spends:
                spent += hold.held[key] if hold.settled is None else hold.settled.get(key, 0)
        resets_at = window and datetime.fromtimestamp(self.clock.time // 60 * 60 + 60, UTC)
        return Balance(key, limit, spent, held, resets_at)

    @rule(hold_id=hold_ids, held=amounts, lease=leases)
    def hold(self, hold_id, held, lease):
        before = [self.balance(key) for key in held]
        answer = self.store.hold(self.task, hold_id, [Claim(k, n, *CAPS[k]) for k, n in held.items()], lease)
        fits = all(cap.spent + cap.held + held[cap.key] <= cap.limit for cap in before)
        assert (answer.ok, answer.balances) == (fits or hold_id in self.holds, before)
        if fits:
            self.holds.setdefault(hold_id, Hold(held, self.clock.time, self.clock.time + lease))

    @rule(hold_id=hold_ids, charged=amounts | st.just({}))
    def settle(self, hold_id, charged):
        is_open = self.is_open(self.holds.get(hold_id))
        assert self.store.settle(self.task, hold_id, charged).ok == is_open
        if is_open:
            self.holds[hold_id].settled = charged
        self.holds.setdefault(hold_id, Hold({}, self.clock.time, self.clock.time, {}))

    @rule(chosen=st.lists(hold_ids, max_size=4), lease=leases)
    def renew(self, chosen, lease):
        self.store.renew(self.task, chosen, lease)
        for hold in filter(self.is_open, map(self.holds.get, chosen)):
            hold.expires_at = self.clock.time + lease

    # Few and short enough that no hold is forgotten within one example.
    @rule(seconds=st.sampled_from([0.5, 1, 7, 15]), hold_id=hold_ids, then_settle=st.booleans())
    def wait(self, seconds, hold_id, then_settle):
        self.clock.time += seconds
        if then_settle:  # Before the invariant's own look at the ledger ends what has expired.
            self.settle(hold_id, {"total": 1})

    @invariant()
    def balances_agree(self):
        expected = [self.balance(key) for key in ("minute", "total") if self.holds_on(key)]
        assert self.store.balances().get(self.task, []) == expected


@pytest.mark.slow
def test_the_ledger_agrees_with_a_plain_model(shared_url, clock, request):
    examples = itertools.count()
    with closing(open_store(shared_url, clock=clock)) as store:

        def start():
            if shared_url.startswith("redis"):  # Reading balances visits every task.
                request.getfixturevalue("redis_server").flush()
            return Ledger(store, clock, f"task {next(examples)}")

        quick = settings(
            max_examples=60,
            stateful_step_count=30,
            derandomize=True,
            deadline=None,
            suppress_health_check=[HealthCheck.too_slow],
        )
        run_state_machine_as_test(start, settings=quick)
