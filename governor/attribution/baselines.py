"""Keeps each step's samples, and shares them through the store. A run is one sample, however often the step ran."""

import functools
import json
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from governor.attribution.baseline import MAX_SHAPES_PER_MEASURE, Baseline, BaselineSample
from governor.attribution.columns import are_similar
from governor.attribution.verdicts import RunVerdict, drop_unmatched, load_verdicts, run_key
from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.telemetry.batch_queue import BatchQueue

WINDOW = 100
"""How many runs are kept for each step."""
MAX_STEPS = 200
MIN_SHARED_KEYS = 4
REFRESH_SECONDS = 30.0
"""How often a process reads the samples that other processes stored."""
FIRST_READ_SECONDS = 0.4
"""How long a process's first steps wait for the stored baselines."""
_Changes = dict[str, bytes | None]


class Baselines:
    """A task's baselines. One thread uses them, and another reads and writes the store.

    Each sample is a separate record, so processes add to a baseline without a lock.
    The samples of a run that was marked wrong are kept but not used, since it may yet be marked right.
    """

    def __init__(self, client: StoreClient, task: str, space: str, retention: float) -> None:
        self._retention = retention
        self._samples: dict[str, dict[str, BaselineSample]] = {}
        """By step, then by store key; oldest first."""
        self._verdicts: dict[str, RunVerdict] = {}
        self.new_verdicts: deque[tuple[str, RunVerdict]] = deque(maxlen=10_000)
        """By run key. Any thread may add to it."""
        self._cache: dict[str, Baseline] = {}
        self._requested_at: float | None = None
        self._fetched = fetched = list[tuple[dict[str, bytes], dict[str, RunVerdict]]]()
        self.loaded = False

        def sync(batch: list[_Changes | None]) -> None:
            """Runs on the queue's thread, and must not keep `self` alive. `None` requests all samples."""
            if changes := {key: value for each in batch if each for key, value in each.items()}:
                client.call(client.store.put, space, changes, retention)
            if None in batch:
                stored = client.call(client.store.get_all, space)
                verdicts = client.call(load_verdicts, client.store, task, _runs_of(stored), retention)
                fetched[:] = [(stored, verdicts)]

        self.queue: BatchQueue[_Changes | None] = BatchQueue("baselines", sync, FIRST_READ_SECONDS)
        self.queue.limit = 1_000

    def for_step(self, step: str) -> Baseline:
        if step in self._samples and step not in self._cache:
            samples = self._samples[step]
            used, right = list(samples.values()), []
            if self._verdicts:
                used = [sample for key, sample in samples.items() if not self._is_wrong(key)]
                right = [sample for key, sample in samples.items() if self._verdict_of(key)]
            self._cache[step] = Baseline(used, right)
        return self._cache.get(step) or Baseline(())

    def with_similar(self, step: str, keys: Collection[str]) -> Baseline:
        """A step's baseline, with the runs of the best known tool that returns records with about these `keys`."""
        own, donor = self.for_step(step), None
        for other, samples in self._samples.items() if len(keys) >= MIN_SHARED_KEYS else ():
            if len(samples) > len(self._samples.get(donor or step, ())):
                latest = next((each for each in reversed(samples.values()) if "keys " in each.shapes), None)
                if latest and latest.checks and are_similar(keys, latest.shapes["keys "][0].split(",")):
                    donor = other
        if donor is None:
            return own
        own_runs = _runs_of(self._samples.get(step, ()))
        borrowed = [
            sample
            for key, sample in self._samples[donor].items()
            if key.rpartition(" ")[2] not in own_runs and not self._is_wrong(key)
        ]
        return Baseline([*borrowed, *own.samples], own.samples)

    def refresh(self, now: float) -> None:
        """Request the stored samples if that is due, and merge those that have arrived."""
        first = self._requested_at is None
        if self._requested_at is None or abs(now - self._requested_at) >= REFRESH_SECONDS:
            self._requested_at = now
            self.queue.put(None, 0)
            if first:
                self.queue.flush()
            self._save({}, list(self._samples), now)
        while self.new_verdicts:
            self._add_verdict(*self.new_verdicts.popleft())
        while self._fetched:
            self._merge(*self._fetched.pop())
            self.loaded = True
            self._save({}, list(self._samples), now)

    def sample_of_run(self, step: str, run: str) -> BaselineSample | None:
        """The sample that a resumed run stored before it paused."""
        return self._samples.get(step, {}).get(f"{step} {run}")

    def add_run(self, run: str, samples: dict[str, BaselineSample], now: float) -> None:
        changes: _Changes = {}
        for step, sample in samples.items():
            self._samples.setdefault(step, {})[f"{step} {run}"] = sample
            changes[f"{step} {run}"] = _sample_adapter().dump_json(sample)
        self._save(changes, list(samples), now)

    def _merge(self, stored: dict[str, bytes], verdicts: dict[str, RunVerdict]) -> None:
        known = {key for samples in self._samples.values() for key in samples}
        for key in stored.keys() - known:
            with suppress(ValidationError):
                sample = _sample_adapter().validate_json(stored[key])
                self._samples.setdefault(key.rpartition(" ")[0], {})[key] = sample
        for run, verdict in verdicts.items():
            self._add_verdict(run, verdict)
        drop_unmatched(self._verdicts, _runs_of((*known, *stored)))

    def _add_verdict(self, run: str, verdict: RunVerdict) -> None:
        if run not in self._verdicts or verdict.at >= self._verdicts[run].at:
            self._verdicts[run] = verdict
            self._cache.clear()

    def _verdict_of(self, key: str) -> bool | None:
        verdict = self._verdicts.get(key.rpartition(" ")[2]) if self._verdicts else None
        return None if verdict is None else verdict.ok

    def _is_wrong(self, key: str) -> bool:
        return self._verdict_of(key) is False

    def _save(self, changes: _Changes, steps: list[str], now: float) -> None:
        """Store the changes, and evict the expired and surplus samples of `steps`."""
        for step in steps:
            kept = dict(sorted(self._samples.pop(step).items(), key=lambda item: item[1].at))
            wrong = dict.fromkeys(filter(self._is_wrong, kept)) if self._verdicts else {}
            used = [key for key in kept if key not in wrong] if wrong else list(kept)
            expired = [key for key, each in kept.items() if now - each.at >= self._retention]
            for key in {*used[:-WINDOW], *list(wrong)[:-WINDOW], *expired}:
                del kept[key]
                changes[key] = None
            self._cache.pop(step, None)
            if kept:
                self._samples[step] = kept
        if len(self._samples) > MAX_STEPS:
            by_age = sorted(self._samples, key=lambda step: next(reversed(self._samples[step].values())).at)
            for step in by_age[:-MAX_STEPS]:
                changes.update(dict.fromkeys(self._samples.pop(step)))
                self._cache.pop(step, None)
        if changes:
            self.queue.put(changes, sum(len(each) for each in changes.values() if each))


def baseline_space(task: str, *, private: bool) -> str:
    """The store space that holds a task's baselines. `private` is for `capture: none`."""
    return f"baselines 1 {'hashed' if private else 'named'} {task}"


def _runs_of(sample_keys: Iterable[str]) -> set[str]:
    return {key.rpartition(" ")[2] for key in sample_keys}


def stored_output_shape(store: Store, task: str, run_id: str, step: str) -> tuple[list[str], set[str]]:
    """The types of a step's outputs in one run, and the top-level keys that all of them are known to have."""
    data = store.get(baseline_space(task, private=False), f"{step} {run_key(run_id)}")
    shapes = json.loads(data or b"{}").get("shapes", {})
    keys = [set(shape.split(",")) for shape in shapes.get("keys ", ())]
    is_complete = 0 < len(keys) < MAX_SHAPES_PER_MEASURE  # A full list may have dropped some.
    return shapes.get("type ", []), set.intersection(*keys) if is_complete else set()


@functools.cache
def _sample_adapter() -> TypeAdapter[BaselineSample]:
    return TypeAdapter(BaselineSample)
