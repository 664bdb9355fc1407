"""The interface that every store implements: run graphs, working records, a ledger and rate limits."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Literal, NamedTuple, Self

from governor.clock import Clock
from governor.records import Feedback, RunReport, RunSummary, Step
from governor.stores.run_index import RunIndex

Window = Literal["minute", "hour", "day", "week", "month"]

MILLION = 1_000_000
UNKNOWN_LIMIT = -1
"""The limit of a balance that no call has claimed in this window."""
MAX_BOUNDED_ROWS = 10_000


@dataclass(frozen=True, slots=True)
class RunWrite:
    """A run's latest summary, and the steps that ended since its last write."""

    summary: RunSummary
    steps: Sequence[Step]
    retention: float
    terms: Collection[str] | None = None
    """What to index the run by. Without them it is pending, and is indexed when runs are next queried."""


@dataclass(frozen=True, slots=True)
class Claim:
    """An amount to hold against one cap."""

    key: str
    amount: int
    limit: int
    window: Window | None = None
    """The cap resets at the start of each such UTC calendar period."""
    spends: bool = True
    """Whether an expired hold is charged. Money may have been billed; a concurrency slot is only freed."""
    thresholds: tuple[int, ...] = ()
    """Shares of the limit, in millionths."""


@dataclass(frozen=True, slots=True)
class Balance:
    """How much of a cap is spent and held in its current window."""

    key: str
    limit: int
    spent: int
    held: int
    resets_at: datetime | None = None
    overridden: bool = False
    """Whether `limit` is an operator's, and not a protocol's."""

    def has_reached(self, millionths: int) -> bool:
        """Whether this share of the limit is spent. Holds do not count."""
        return self.spent > 0 and self.spent * MILLION >= self.limit * millionths


class BalanceId(NamedTuple):
    key: str
    window: Window | None


class Crossing(NamedTuple):
    """A threshold of a claim, and the balance that was first seen to have reached it."""

    millionths: int
    balance: Balance


class LedgerReply(NamedTuple):
    ok: bool
    balances: Sequence[Balance] = ()
    crossings: Sequence[Crossing] = ()
    """Each is given to one hold in each window. That hold may be given it again, in case a reply was lost."""


class SpendTotals(NamedTuple):
    usd: int = 0
    estimated_usd: int = 0
    adjusted_usd: int = 0
    """This and `estimated_usd` are parts of `usd`."""
    tokens: int = 0
    credits: int = 0
    calls: int = 0

    def plus(self, other: Iterable[int]) -> "SpendTotals":
        return SpendTotals(*map(operator.add, self, other))


class SpendKey(NamedTuple):
    """Names a row of spending, within a ledger and a day. No text has a line break."""

    series: str
    """The rows of one series are read together."""
    row: str
    overflow_row: str | None = None
    """If given, it is used in place of a new `row` once the series has `MAX_BOUNDED_ROWS` on that day."""


class SpendEntry(NamedTuple):
    """Totals to add to each of some rows."""

    keys: Sequence[SpendKey]
    totals: SpendTotals
    day: date | None = None
    """By default, the store's current UTC day."""


class StoredSpend(NamedTuple):
    ledger: str
    day: date
    row: str
    totals: SpendTotals


class Store(ABC):
    """A storage backend. It is thread-safe and fork-safe, and raises `StoreError`, never a driver's error.

    Times are in seconds, measured by the store's own clock.
    """

    blocking = True
    """Whether a call can wait on a disk or a network, and so must be kept off an event loop."""
    index: RunIndex

    @classmethod
    @abstractmethod
    def from_url(cls, scheme: str, rest: str, *, clock: Clock, create: bool) -> Self:
        """The store at `scheme://rest`, not yet connected. A `ValueError` must not quote a password."""

    # Run graphs

    @abstractmethod
    def write(self, runs: Sequence[RunWrite]) -> None:
        """Replace each run's summary and add its steps. Idempotent."""

    @abstractmethod
    def summary(self, run_id: str) -> RunSummary | None: ...

    def summaries_of(self, run_ids: Sequence[str]) -> list[RunSummary | None]:
        """The `summary` of each."""
        return [self.summary(run_id) for run_id in run_ids]

    @abstractmethod
    def report(self, run_id: str) -> RunReport | None: ...

    @abstractmethod
    def summaries(self, limit: int, *, task: str | None = None, offset: int = 0) -> list[RunSummary]:
        """A page of run summaries, most recently started first."""

    @abstractmethod
    def run_ids(self, prefix: str, limit: int) -> list[str]:
        """Up to `limit` of the ids that start with `prefix`, sorted."""

    @abstractmethod
    def delete_runs(self, run_ids: Collection[str]) -> None:
        """Delete the runs, with their steps, feedback and index entries."""

    @abstractmethod
    def set_feedback(self, run_id: str, feedback: Feedback) -> bool:
        """Replace a run's feedback, which `write` never changes. Returns false if there is no such run."""

    @abstractmethod
    def find_run_by_span(self, span_id: str) -> str | None:
        """The id of the run that this span belongs to. It may be the run's span or a step's."""

    # Working records: bytes by key, grouped in spaces (namespaces) that expire as a whole

    @abstractmethod
    def get(self, space: str, key: str) -> bytes | None: ...

    @abstractmethod
    def get_all(self, space: str) -> dict[str, bytes]: ...

    @abstractmethod
    def put(self, space: str, values: Mapping[str, bytes | None], ttl: float | None = None) -> None:
        """Set the values atomically, and restart the space's time to live. `None` deletes its key."""

    @abstractmethod
    def swap(
        self, space: str, key: str, old: bytes | None, new: bytes | None, ttl: float | None = None
    ) -> bool:
        """Compare-and-swap: `put` one key only if it still has the value `old`. Returns whether it did."""

    @abstractmethod
    def put_if(
        self,
        space: str,
        key: str,
        expected: bytes | None,
        values: Mapping[str, bytes | None],
        ttl: float | None = None,
    ) -> bytes | None:
        """`put` the values only if `key` has the `expected` value, atomically. Returns the value that it had.

        If a reply is lost and the request is sent again, that may be the value which this call has written.
        """

    @abstractmethod
    def remove(self, space: str, names: Collection[str]) -> None:
        """Delete the keys with these names. Unlike `put`, it leaves the space's time to live as it is."""

    @abstractmethod
    def drop(self, space: str) -> None: ...

    @abstractmethod
    def spaces(self, prefix: str) -> list[str]:
        """The sorted names of the non-empty spaces that start with `prefix`. Too slow to call in a step."""

    def update(
        self, space: str, key: str, change: Callable[[bytes | None], bytes | None], ttl: float | None = None
    ) -> bytes | None:
        """Change one value atomically, and return the new one. `change` may be called more than once."""
        while True:
            old = self.get(space, key)
            new = change(old)
            if new == old or self.swap(space, key, old, new, ttl):
                return new

    # Ledgers of shared caps. A task's own ledger has the task's name.

    @abstractmethod
    def hold(
        self,
        ledger: str,
        hold_id: str,
        claims: Sequence[Claim],
        lease: float,
        spend: SpendEntry | None = None,
    ) -> LedgerReply:
        """Take all the claims or none. The reply has each claim's balance as it was found, in order.

        Repeating a granted hold changes nothing, even once it has ended. A refused one may be tried again.
        `spend` is added to today's rows if the lease ends before the hold is settled.
        """

    @abstractmethod
    def settle(
        self, ledger: str, hold_id: str, amounts: Mapping[str, int], totals: SpendTotals | None = None
    ) -> LedgerReply:
        """End a hold, charging `amounts` by claim key to the windows that it was taken in. `{}` releases it.

        `totals` are added to the rows of the hold's `spend`. The reply has the new balances, by key.
        It is not `ok`, and nothing is charged, if the hold has already ended or was never taken.
        Either way it has ended now, so a delayed `hold` request for it takes nothing.
        """

    @abstractmethod
    def renew(self, ledger: str, hold_ids: Sequence[str], lease: float) -> None:
        """Extend the leases of those holds that have not ended."""

    @abstractmethod
    def balances(self) -> dict[str, list[Balance]]:
        """By ledger, each spending cap that is overridden or was used in its current window.

        Its limit is the override, or else the one last claimed.
        """

    @abstractmethod
    def read_balances(self, ledger: str, ids: Sequence[BalanceId]) -> list[Balance]:
        """These balances in order, used or not, with limits as in `balances`."""

    @abstractmethod
    def set_override(self, ledger: str, cap: BalanceId, limit: int | None, record: bytes) -> None:
        """Replace the limit of all claims on a cap, in every window, or with `None` no longer do so.

        `record` is added to the audit records. It is unique, and repeating one changes nothing.
        """

    @abstractmethod
    def adjust(
        self, ledger: str, ids: Sequence[BalanceId], spend: SpendEntry, record: bytes, *, covered: bool
    ) -> LedgerReply:
        """Add `spend`, and add its `usd` to what these balances have spent. `record` is as in `set_override`.

        A balance stops at zero. If it must be `covered`, it is refused where the first would fall below that.
        """

    @abstractmethod
    def audit_records(self) -> list[bytes]:
        """Those of all ledgers, in no order."""

    @abstractmethod
    def add_spend(self, ledger: str, writer: str, sequence: int, entries: Sequence[SpendEntry]) -> None:
        """Add spending that had no hold, unless this writer has already added this `sequence` or a later one."""

    @abstractmethod
    def read_spend(self, series: str, first: date, last: date) -> list[StoredSpend]:
        """A series' rows in all ledgers, from the first day to the last, in no order."""

    # Rate limits

    @abstractmethod
    def reserve_rate_slot(
        self, task: str, key: str, slot_id: str, *, calls: int, period: float, max_wait: float
    ) -> float:
        """Reserve the next slot under a rate limit of `calls` per `period`, and return the seconds until it.

        Nothing is reserved if the wait exceeds `max_wait`. Repeating a `slot_id` reserves nothing more.
        """

    @abstractmethod
    def purge(self) -> None:
        """Leave no copy of what was deleted or has expired, as far as the backend allows. It may take long."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections. A later call reopens them."""
