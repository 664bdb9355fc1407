"""A run's own ledger, against a plain model of it."""

from decimal import Decimal

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from governor.budget.caps import Cap
from governor.budget.holds import Ledger

LIMITS = {"usd": 100, "usd llm": 70, "usd tool.search": 40}
POOLS = st.sampled_from(["llm", "tool.search"])


def total(entries, key):
    return sum(amount for pool, amount in entries if key in ("usd", f"usd {pool}"))


class RunLedger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger, self.open, self.charges, self.made = Ledger(), {}, [], 0

    @rule(pool=POOLS, amount=st.integers(0, 8).map(lambda units: 5 * units))
    def hold(self, pool, amount):
        self.made += 1
        keys = ["usd", f"usd {pool}"]
        caps = [Cap(key, "usd", LIMITS[key], "a setting") for key in keys]
        refusal = self.ledger.hold(str(self.made), pool, {"usd": amount}, caps)
        balances = [(total(self.charges, key), total(self.open.values(), key)) for key in keys]
        if all(sum(balance) + amount <= LIMITS[key] for key, balance in zip(keys, balances, strict=True)):
            assert refusal is None
            self.open[str(self.made)] = pool, amount
        else:
            assert [(each.spent, each.held) for each in refusal] == balances

    @precondition(lambda self: self.open)
    @rule(data=st.data(), share=st.sampled_from([0, 0.2, 1, 2]))
    def settle(self, data, share):
        hold = data.draw(st.sampled_from(sorted(self.open)))
        pool, held = self.open.pop(hold)
        self.charges.append((pool, int(held * share)))
        self.ledger.settle(hold, pool, {"usd": int(held * share)})

    @rule()
    def crash_and_resume(self):
        """What was in flight may have been billed."""
        stored, self.ledger = self.ledger.dump(), Ledger()
        self.ledger.restore(stored)
        self.charges += self.open.values()
        self.open = {}

    @precondition(lambda self: not self.open)
    @rule()
    def resume_from_the_report(self):
        spent, self.ledger = self.ledger.spent(), Ledger()
        self.ledger.restore_from(spent)

    @invariant()
    def reports_exactly_what_was_charged(self):
        spent = self.ledger.spent()
        assert spent.usd == Decimal(total(self.charges, "usd")) / 10**9
        assert spent.usd == sum(pool.usd for pool in spent.pools.values())
        assert {key: self.ledger.used(key) for key in LIMITS} == {k: total(self.charges, k) for k in LIMITS}


TestRunLedger = RunLedger.TestCase
TestRunLedger.settings = settings(
    max_examples=50, stateful_step_count=30, derandomize=True, deadline=None, database=None
)
