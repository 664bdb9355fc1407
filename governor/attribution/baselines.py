"""Baselines: the measures of each step in its latest runs. A run is one sample, however often the step ran."""

import functools
import json
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from governor.attribution.profiles import Profile
from governor.attribution.verdicts import RunVerdict, drop_unmatched, load_verdicts, run_key
from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.telemetry.batch_queue import BatchQueue

WINDOW = 100
"""How many runs are kept for each step."""
MIN_RUNS = 10
"""A measure is compared only once this many runs have had it."""
RELIABLE_RUNS = 20
MAX_DEVIATION_STREAK = 10
"""After this many deviating runs in a row, the change counts as normal."""
MAX_STEPS = 200
MAX_MEASURES = 160
MAX_SHAPES_PER_MEASURE = 4
MAX_RESULT_HASHES = 8
REFRESH_SECONDS = 30.0
"""How often a process reads the samples that other processes stored."""
FIRST_READ_SECONDS = 0.4
"""How long a process's first steps wait for the stored baselines."""
_Changes = dict[str, bytes | None]


@dataclass(slots=True)
class BaselineSample:
    """The measures of one step in one run. The field names are stored."""

    at: float
    ranges: dict[str, tuple[float, float]]
    shapes: dict[str, list[str]]
    results: dict[str, str]
    """Output hash by input hash, both truncated."""
    deviated: bool = False

    def add(self, profile: Profile) -> None:
        ranges, shapes = self.ranges, self.shapes
        for measure, amount in profile.amounts.items():
            if (known := ranges.get(measure)) is None:
                if len(ranges) < MAX_MEASURES:
                    ranges[measure] = amount, amount
            elif not known[0] <= amount <= known[1]:
                ranges[measure] = min(known[0], amount), max(known[1], amount)
        for measure, shape in profile.shapes.items():
            if measure in shapes or len(shapes) < MAX_MEASURES:
                seen = shapes.setdefault(measure, [])
                if shape not in seen and len(seen) < MAX_SHAPES_PER_MEASURE:
                    seen.append(shape)


class UsualRange(NamedTuple):
    """The range of a measure over the baseline's runs, without the outliers."""

    low: float
    high: float


class UsualShape(NamedTuple):
    """The types or keys at one path: `known` ones occur regularly, `required` ones nearly always."""

    known: frozenset[str]
    required: frozenset[str]


def allowed_outliers(runs: int) -> int:
    """How many of `runs` may be extreme without changing what counts as usual."""
    return 1 + runs // 20


class Baseline:
    """What is usual for one step, computed lazily from its samples (oldest first)."""

    def __init__(self, samples: Sequence[BaselineSample]) -> None:
        # Leave out the latest deviating runs, so that a recurring fault is still reported.
        streak = sum(1 for _ in takewhile(lambda sample: sample.deviated, reversed(samples)))
        self.samples = samples if streak >= MAX_DEVIATION_STREAK else samples[: len(samples) - streak]
        self._ranges: dict[str, UsualRange | None] = {}
        self._shapes: dict[str, UsualShape | None] = {}
        self._nonzero_counts: dict[str, tuple[int, int]] = {}

    def count_nonzero(self, measure: str) -> tuple[int, int]:
        """How many runs had the measure, and in how many of them it was above zero."""
        if measure not in self._nonzero_counts:
            seen = self._ranges_of(measure)
            self._nonzero_counts[measure] = len(seen), sum(high > 0 for _, high in seen)
        return self._nonzero_counts[measure]

    def range(self, measure: str) -> UsualRange | None:
        if measure not in self._ranges:
            seen, usual = self._ranges_of(measure), None
            if (runs := len(seen)) >= MIN_RUNS:
                lows, highs = map(sorted, zip(*seen, strict=True))
                usual = UsualRange(lows[allowed_outliers(runs)], highs[-1 - allowed_outliers(runs)])
            self._ranges[measure] = usual
        return self._ranges[measure]

    def shapes(self, measure: str) -> UsualShape | None:
        if measure not in self._shapes:
            seen = Counter(tuple(each.shapes[measure]) for each in self.samples if measure in each.shapes)
            self._shapes[measure] = _usual_shape(seen) if seen.total() >= MIN_RUNS else None
        return self._shapes[measure]

    @functools.cached_property
    def results(self) -> dict[str, list[str]]:
        """The output hashes seen for each input hash."""
        found: dict[str, list[str]] = {}
        for sample in self.samples:
            for input_hash, output_hash in sample.results.items():
                found.setdefault(input_hash, []).append(output_hash)
        return found

    @functools.cached_property
    def outputs(self) -> set[str]:
        return {output_hash for sample in self.samples for output_hash in sample.results.values()}

    def _ranges_of(self, measure: str) -> list[tuple[float, float]]:
        return [sample.ranges[measure] for sample in self.samples if measure in sample.ranges]


def _usual_shape(seen: Counter[tuple[str, ...]]) -> UsualShape:
    ever: Counter[str] = Counter()
    always: Counter[str] = Counter()
    for shapes, count in seen.items():
        parts = [set(shape.split(",")) for shape in shapes]
        ever.update(dict.fromkeys(set().union(*parts), count))
        always.update(dict.fromkeys(set.intersection(*parts), count))
    runs, outliers = seen.total(), allowed_outliers(seen.total())
    known = frozenset(part for part, count in ever.items() if count > outliers)
    return UsualShape(known, frozenset(part for part, count in always.items() if count >= runs - outliers))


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
            used = [sample for key, sample in self._samples[step].items() if not self._is_wrong(key)]
            self._cache[step] = Baseline(used)
        return self._cache.get(step) or Baseline(())

    def refresh(self, now: float) -> None:
        """Request the stored samples if that is due, and merge those that have arrived."""
        first = self._requested_at is None
        if self._requested_at is None or abs(now - self._requested_at) >= REFRESH_SECONDS:
            self._requested_at = now
            self.queue.put(None)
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

    def _is_wrong(self, key: str) -> bool:
        verdict = self._verdicts.get(key.rpartition(" ")[2]) if self._verdicts else None
        return verdict is not None and not verdict.ok

    def _save(self, changes: _Changes, steps: list[str], now: float) -> None:
        """Store the changes, and evict the expired and surplus samples of `steps`."""
        for step in steps:
            ordered = sorted(self._samples.pop(step).items(), key=lambda item: item[1].at)
            wrong = {key: None for key, _ in ordered if self._is_wrong(key)}
            surplus = {*[key for key, _ in ordered if key not in wrong][:-WINDOW], *list(wrong)[:-WINDOW]}
            kept = {
                key: each for key, each in ordered if key not in surplus and now - each.at < self._retention
            }
            changes.update((key, None) for key, _ in ordered if key not in kept)
            self._cache.pop(step, None)
            if kept:
                self._samples[step] = kept
        if len(self._samples) > MAX_STEPS:
            by_age = sorted(self._samples, key=lambda step: next(reversed(self._samples[step].values())).at)
            for step in by_age[:-MAX_STEPS]:
                changes.update(dict.fromkeys(self._samples.pop(step)))
                self._cache.pop(step, None)
        if changes:
            self.queue.put(changes)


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
