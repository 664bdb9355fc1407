"""A plan's checkpoint: working records of what has begun and what has finished. All here blocks on the store."""

import contextlib
import json
import time
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import Field

from governor.adapter.calls import NOTHING
from governor.errors import GovernorError, PlanError, StoreError
from governor.records import Failure, Record
from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.stores.common import translate_decode_errors
from governor.stores.keys import make_key
from governor.stores.lock import LOCK_KEY, DistributedLock
from governor.stores.lookup import find_run
from governor.util import typed_json
from governor.util.serialization import MAX_BYTES

FORMAT = "1"
_HEADER = "header"
"""It shares a space with the entries, since a plan that outlived them would be run from the start."""


class CheckpointEntry(Record):
    """A step that has finished, or that began and may have had its effect."""

    mark: str
    """A hash of the call and of all that fed it."""
    step: str
    operation: str
    key: str = ""
    output: str | None = None
    call: str | None = None
    """A hash of the operation and its arguments' values, whatever the step is named."""
    run: str = ""
    by: str = ""
    """Its step id in that run."""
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
    labels: dict[str, str] = Field(default_factory=dict)
    """Its run's, so that `governor forget` finds it."""
    at: float = 0.0
    failed: str | None = None
    failure: Failure | None = None
    undone_in: str | None = None
    """Once it has been abandoned: the run that its undos are steps of."""


class Checkpoint:
    def __init__(self, client: StoreClient, run_id: str, name: str, ttl: float | None) -> None:
        self.run_id, self.name = run_id, name
        self.header: CheckpointHeader | None = None
        self.entries: dict[str, CheckpointEntry] = {}
        self._client, self._store, self._ttl = client, client.store, ttl
        self._space = _entries_space(run_id, name)
        self._lock = DistributedLock(client, self._space, ttl)
        self._stored: dict[str, bytes] = {}
        self._unsaved: dict[str, bytes | None] = {}
        self._order = 0

    def keep_for(self, ttl: float | None) -> None:
        """It applies from the next write on."""
        self._ttl = self._lock.ttl = ttl

    def lock(self) -> None:
        """Become the one caller that may continue the plan, and read its progress."""
        if not self._lock.acquire():
            raise PlanError(f"The plan of the run {self.run_id} is running now. Wait until that has ended.")
        self._stored = self._client.call(self._store.get_all, self._space)
        self.header = _header(self._store, self._stored.get(_HEADER))
        self.entries = _entries(self._store, self._stored)
        self._order = max((entry.order for entry in self.entries.values()), default=0)

    def save_header(self, header: CheckpointHeader) -> None:
        self._require_lock()
        self.header = header.model_copy(update={"at": time.time()})
        self._put(_names_space(self.run_id), {self.name: b""})
        self._put(self._space, {_HEADER: _encode(self.header)})

    def begin(self, entry: CheckpointEntry) -> None:
        """Before a call that must not be made twice. Whoever takes over later is sure to see this."""
        old, new = self._stored.get(entry.mark), _encode(entry)
        if not self._client.call(self._store.swap, self._space, entry.mark, old, new, self._ttl):
            raise _lock_lost_error()
        if not self._lock.is_held():
            self._client.call(self._store.swap, self._space, entry.mark, new, old, self._ttl)
            raise _lock_lost_error()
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
            values[entry.mark] = self._stored[entry.mark] = _encode(entry)
        try:
            # That a step has finished is true whoever stores it, but a removal could hide another's call.
            if without:
                self._require_lock()
            self._put(self._space, values)
        except StoreError:
            self._unsaved.update(values)
            raise

    def discard(self) -> None:
        self._unsaved = {}
        with contextlib.suppress(StoreError):
            self._require_lock()
            self._client.call(self._store.drop, self._space)
            self._put(_names_space(self.run_id), {self.name: None})

    def unlock(self) -> None:
        with contextlib.suppress(StoreError):
            try:
                if self._unsaved and self._lock.is_held():
                    self._put(self._space, self._unsaved)
            finally:
                self._lock.release()

    def _put(self, name: str, values: Mapping[str, bytes | None]) -> None:
        self._client.call(self._store.put, name, values, self._ttl)

    def _require_lock(self) -> None:
        if not self._lock.is_held():
            raise _lock_lost_error()


def last_unfinished_plan(store: Store, run_id: str) -> tuple[str, CheckpointHeader, list[CheckpointEntry]]:
    """A run's whole id, and the header and finished steps of the plan that it last left unfinished."""
    run_id, plans = unfinished_plans(store, run_id)
    name, header = next(iter(plans.items()))
    if header.undone_in is not None:
        raise abandoned_error(run_id)
    entries = _entries(store, store.get_all(_entries_space(run_id, name))).values()
    return run_id, header, [entry for entry in entries if entry.finished]


def unfinished_plans(store: Store, run: str) -> tuple[str, dict[str, CheckpointHeader]]:
    """A run's whole id, and its unfinished plans by name, the latest first."""
    if isinstance(run, str) and (plans := _headers(store, run)):
        return run, plans
    report = find_run(store, run)[0]
    if not (plans := _headers(store, report.id)):
        raise no_plan_error(report.id)
    return report.id, plans


def stored_labels(store: Store, space: str) -> dict[str, str]:
    """The labels of the checkpoint in this space."""
    header = _header(store, store.get(space, _HEADER))
    return header.labels if header else {}


def dump_value(value: Any) -> str | None:
    """As JSON with its types, or `None` if it cannot be stored."""
    try:
        text = json.dumps(typed_json.dump(value), separators=(",", ":"))
    except (typed_json.Unserializable, RecursionError, ValueError):
        return None
    return text if len(text) <= MAX_BYTES else None


def load_value(text: str | None) -> Any:
    """`NOTHING` if it was not stored, or this process does not have its class."""
    try:
        return NOTHING if text is None else typed_json.load(json.loads(text))
    except (GovernorError, KeyError):
        return NOTHING


def no_plan_error(run_id: str) -> PlanError:
    return PlanError(f"The run {run_id} has no unfinished plan: it completed, was given up, or had none.")


def abandoned_error(run_id: str) -> PlanError:
    return PlanError(
        f"The plan of the run {run_id} was given up. Call abandon again for what is left to undo."
    )


def _lock_lost_error() -> StoreError:
    return StoreError("Another process has taken the plan over, since this one gave no sign of life.")


def _headers(store: Store, run_id: str) -> dict[str, CheckpointHeader]:
    found = {
        name: header
        for name in store.get_all(_names_space(run_id))
        if (header := _header(store, store.get(_entries_space(run_id, name), _HEADER)))
    }
    return dict(sorted(found.items(), key=lambda item: -item[1].at))


def _header(store: Store, data: bytes | None) -> CheckpointHeader | None:
    with translate_decode_errors(store):
        return None if data is None else CheckpointHeader.model_validate_json(data)


def _entries(store: Store, stored: dict[str, bytes]) -> dict[str, CheckpointEntry]:
    """In the order in which they finished."""
    encoded = [data for key, data in stored.items() if key not in (LOCK_KEY, _HEADER)]
    with translate_decode_errors(store):
        found = list(map(CheckpointEntry.model_validate_json, encoded))
    return {entry.mark: entry for entry in sorted(found, key=lambda entry: entry.order)}


def _encode(record: CheckpointEntry | CheckpointHeader) -> bytes:
    return record.model_dump_json(exclude_defaults=True).encode()


def _names_space(run_id: str) -> str:
    return make_key("plans", FORMAT, run_id)


def _entries_space(run_id: str, name: str) -> str:
    return make_key("plan", FORMAT, run_id, name)
