"""A plan's checkpoint: working records of what has begun and what has finished. All here blocks on the store."""

import contextlib
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from governor.errors import PlanError, StoreError
from governor.records import Failure, Record
from governor.stores import lock
from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.stores.common import decoding
from governor.stores.keys import make_key
from governor.stores.lookup import find_run

FORMAT = "1"
_HEADER = "header"
"""It shares a space with the entries, since a plan that outlived them would be run from the start."""


class CheckpointEntry(Record):
    """A step that has finished, or that began and may have had its effect."""

    mark: str
    """Stands for the call and for all that fed it."""
    step: str
    operation: str
    key: str = ""
    output: str | None = None
    call: str | None = None
    """Stands for the operation and its arguments' values, under whatever name."""
    run: str = ""
    by: str = ""
    """The id that the run's record knows it by."""
    idempotent: bool = False
    finished: bool = False
    order: int = 0
    value: str | None = None
    """JSON with types; `None` if it could not be kept, or nothing needs it."""
    undo: str | None = None
    """The operation that really ran, if it has an undo."""
    args: str | None = None
    """For the undo."""


class CheckpointHeader(Record):
    """The plan that was last tried, and how that ended."""

    dot: str
    inputs: dict[str, str]
    """Their hashes, by name."""
    namespace: tuple[str, ...]
    versions: tuple[tuple[str, ...], ...]
    """The marks of each version of the plan that has been tried."""
    after: str | None = None
    """The step that came before the plan."""
    at: float = 0.0
    failed: str | None = None
    failure: Failure | None = None
    undone_in: str | None = None
    """Once it has been given up: the run that its undos are steps of."""


class Checkpoint:
    def __init__(self, link: StoreClient, run_id: str, name: str, ttl: float) -> None:
        self.run_id, self.name = run_id, name
        self.header: CheckpointHeader | None = None
        self.entries: dict[str, CheckpointEntry] = {}
        self._link, self._store, self._ttl = link, link.store, ttl
        self._space = _entries_space(run_id, name)
        self._holder = lock.DistributedLock(link, self._space, ttl)
        self._stored: dict[str, bytes] = {}
        self._unsaved: dict[str, bytes | None] = {}
        self._order = 0

    def take(self) -> None:
        """Become the one caller that may go on with the plan, and read how far it has come."""
        if not self._holder.take():
            raise PlanError(f"The plan of the run {self.run_id} is running now. Wait until that has ended.")
        self._stored = self._link.call(self._store.get_all, self._space)
        self.header = _header(self._store, self._stored.get(_HEADER))
        self.entries = _entries(self._store, self._stored)
        self._order = max((entry.order for entry in self.entries.values()), default=0)

    def describe(self, header: CheckpointHeader) -> None:
        self._must_hold()
        self.header = header.model_copy(update={"at": time.time()})
        self._put(_names_space(self.run_id), {self.name: b""})
        self._put(self._space, {_HEADER: _encoded(self.header)})

    def begin(self, entry: CheckpointEntry) -> None:
        """Before a call that must not be made twice. Whoever takes over later is sure to see this."""
        old, new = self._stored.get(entry.mark), _encoded(entry)
        if not self._link.call(self._store.swap, self._space, entry.mark, old, new, self._ttl):
            raise _taken_over()
        if not self._holder.holds():
            self._link.call(self._store.swap, self._space, entry.mark, new, old, self._ttl)
            raise _taken_over()
        self._stored[entry.mark], self.entries[entry.mark] = new, entry

    def next_order(self) -> int:
        """By the clock, so that the steps of several plans compare, but never backwards."""
        self._order = order = max(time.time_ns() // 1000, self._order + 1)
        return order

    def put(self, entries: Collection[CheckpointEntry] = (), *, without: Collection[str] = ()) -> None:
        values: dict[str, bytes | None] = dict.fromkeys(without)
        for mark in values:
            self.entries.pop(mark, None)
            self._stored.pop(mark, None)
        for entry in entries:
            self.entries[entry.mark] = entry
            values[entry.mark] = self._stored[entry.mark] = _encoded(entry)
        try:
            # That a step has finished is true whoever says it, but a removal could hide another's call.
            if without:
                self._must_hold()
            self._put(self._space, values)
        except StoreError:
            self._unsaved.update(values)
            raise

    def discard(self) -> None:
        self._unsaved = {}
        with contextlib.suppress(StoreError):
            self._must_hold()
            self._link.call(self._store.drop, self._space)
            self._put(_names_space(self.run_id), {self.name: None})

    def leave(self) -> None:
        with contextlib.suppress(StoreError):
            try:
                if self._unsaved and self._holder.holds():
                    self._put(self._space, self._unsaved)
            finally:
                self._holder.leave()

    def _put(self, name: str, values: Mapping[str, bytes | None]) -> None:
        self._link.call(self._store.put, name, values, self._ttl)

    def _must_hold(self) -> None:
        if not self._holder.holds():
            raise _taken_over()


@dataclass(frozen=True, slots=True)
class Unfinished:
    """What planning again starts from."""

    run_id: str
    dot: str
    inputs: tuple[str, ...]
    finished: list[CheckpointEntry]
    failed: str | None
    failure: Failure | None


def unfinished(store: Store, run_id: str) -> Unfinished:
    """The run's plan that was last left unfinished."""
    run_id, plans = plans_of(store, run_id)
    name, header = next(iter(plans.items()))
    if header.undone_in is not None:
        raise given_up(run_id)
    entries = _entries(store, store.get_all(_entries_space(run_id, name))).values()
    finished = [entry for entry in entries if entry.finished]
    return Unfinished(run_id, header.dot, tuple(header.inputs), finished, header.failed, header.failure)


def plans_of(store: Store, run: str) -> tuple[str, dict[str, CheckpointHeader]]:
    """A run's whole id, and its unfinished plans by name, the latest first."""
    if isinstance(run, str) and (plans := _headers(store, run)):
        return run, plans
    report = find_run(store, run)[0]
    if not (plans := _headers(store, report.id)):
        raise nothing_left(report.id)
    return report.id, plans


def nothing_left(run_id: str) -> PlanError:
    return PlanError(f"The run {run_id} has no unfinished plan: it completed, was given up, or had none.")


def given_up(run_id: str) -> PlanError:
    return PlanError(
        f"The plan of the run {run_id} was given up. Call abandon again for what is left to undo."
    )


def _taken_over() -> StoreError:
    return StoreError("Another process has taken the plan over, since this one gave no sign of life.")


def _headers(store: Store, run_id: str) -> dict[str, CheckpointHeader]:
    found = {
        name: header
        for name in store.get_all(_names_space(run_id))
        if (header := _header(store, store.get(_entries_space(run_id, name), _HEADER)))
    }
    return dict(sorted(found.items(), key=lambda item: -item[1].at))


def _header(store: Store, data: bytes | None) -> CheckpointHeader | None:
    with decoding(store):
        return None if data is None else CheckpointHeader.model_validate_json(data)


def _entries(store: Store, stored: dict[str, bytes]) -> dict[str, CheckpointEntry]:
    """In the order in which they finished."""
    with decoding(store):
        found = [
            CheckpointEntry.model_validate_json(stored[key])
            for key in stored
            if key not in (lock.KEY, _HEADER)
        ]
    return {entry.mark: entry for entry in sorted(found, key=lambda entry: entry.order)}


def _encoded(record: CheckpointEntry | CheckpointHeader) -> bytes:
    return record.model_dump_json(exclude_defaults=True).encode()


def _names_space(run_id: str) -> str:
    return make_key("plans", FORMAT, run_id)


def _entries_space(run_id: str, name: str) -> str:
    return make_key("plan", FORMAT, run_id, name)
