"""What Governor needs from a store: run graphs, working records, a ledger and turns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from governor.records import RunReport, RunSummary, Step

Window = Literal["minute", "hour", "day", "week", "month"]


@dataclass(frozen=True, slots=True)
class RunWrite:
    """A run's latest summary, and the steps that ended since its last write."""

    summary: RunSummary
    steps: Sequence[Step]
    retention: float


@dataclass(frozen=True, slots=True)
class Claim:
    """An amount to hold against one cap."""

    key: str
    amount: int
    limit: int
    window: Window | None = None
    """The cap starts again with each such period of the UTC calendar."""
    spends: bool = True
    """Whether an expired hold is charged. Money may have been billed; a concurrency slot is only freed."""


@dataclass(frozen=True, slots=True)
class Balance:
    """A cap in its current window."""

    key: str
    limit: int
    spent: int
    held: int
    resets_at: datetime | None = None


class Store(ABC):
    """Safe across threads and forks. Any method may raise `StoreError`, and never raises a driver's error.

    Times are in seconds, by the store's own clock.
    """

    blocking = True
    """Whether a call can wait on a disk or a network, and so must be kept off an event loop."""

    # Run graphs

    @abstractmethod
    def write(self, runs: Sequence[RunWrite]) -> None:
        """Replace each run's summary and add its steps. Writing the same again changes nothing."""

    @abstractmethod
    def summary(self, run_id: str) -> RunSummary | None: ...

    @abstractmethod
    def report(self, run_id: str) -> RunReport | None: ...

    @abstractmethod
    def summaries(self, limit: int, *, task: str | None = None, offset: int = 0) -> list[RunSummary]:
        """The newest runs first, by when they started."""

    @abstractmethod
    def run_of_span(self, span_id: str) -> str | None:
        """The id of the run that has this span, as its own or as a step's."""

    # Working records: bytes by key, in spaces that expire as a whole

    @abstractmethod
    def get(self, space: str, key: str) -> bytes | None: ...

    @abstractmethod
    def get_all(self, space: str) -> dict[str, bytes]: ...

    @abstractmethod
    def put(self, space: str, values: Mapping[str, bytes | None], ttl: float | None = None) -> None:
        """Set all the values at once, where `None` removes its key, and restart the space's time to live."""

    @abstractmethod
    def swap(
        self, space: str, key: str, old: bytes | None, new: bytes | None, ttl: float | None = None
    ) -> bool:
        """Like `put` of one key, but only if that key still has the value `old`."""

    @abstractmethod
    def drop(self, space: str) -> None: ...

    @abstractmethod
    def spaces(self, prefix: str) -> list[str]:
        """The names that start so, sorted, of the spaces that hold a value. Too slow for a step."""

    def update(
        self, space: str, key: str, change: Callable[[bytes | None], bytes | None], ttl: float | None = None
    ) -> bytes | None:
        """Change one value atomically, and return the new one. `change` may be called more than once."""
        while True:
            old = self.get(space, key)
            new = change(old)
            if new == old or self.swap(space, key, old, new, ttl):
                return new

    # The ledger of a task's shared caps

    @abstractmethod
    def hold(self, task: str, hold_id: str, claims: Sequence[Claim], lease: float) -> list[Balance] | None:
        """Take all the claims or none. Returns `None` if they are taken, else each claim's balance, in order.

        Repeating a granted hold changes nothing, even once it has ended. A refused one may be tried again.
        """

    @abstractmethod
    def settle(self, task: str, hold_id: str, amounts: Mapping[str, int]) -> bool:
        """End a hold, charging `amounts` by claim key to the windows that it was taken in. `{}` releases it.

        Returns false, and changes no balance, if the hold has already ended or was never taken.
        Either way it has ended now, so a request for it that is still on its way takes nothing.
        """

    @abstractmethod
    def renew(self, task: str, hold_ids: Sequence[str], lease: float) -> None:
        """Extend the leases of those holds that have not ended."""

    @abstractmethod
    def balances(self) -> dict[str, list[Balance]]:
        """By task, each spending cap that was used in its current window, with the limit last claimed."""

    # Rate limits

    @abstractmethod
    def take_turn(
        self, task: str, key: str, turn_id: str, *, calls: int, period: float, max_wait: float
    ) -> float:
        """Seconds until the first moment at which one more call keeps to `calls` in any `period`.

        That moment is reserved unless it is more than `max_wait` away. Repeating a turn reserves nothing more.
        """

    @abstractmethod
    def close(self) -> None:
        """Give up connections. A later call opens them again."""
