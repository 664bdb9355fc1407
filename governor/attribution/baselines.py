"""What a step has given in its last runs. Each run has one say, however often the step ran in it."""

import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from governor.attribution.profiles import Profile
from governor.stores.client import StoreClient
from governor.telemetry.batch_queue import BatchQueue

WINDOW = 100
"""The runs that are kept for each step."""
FEWEST = 10
"""With fewer runs than this, a measure is not judged."""
ENOUGH = 20
LASTING = 10
"""A step that has deviated in this many runs in a row has changed, and no longer deviates."""
MOST_STEPS = 200
MOST_MEASURES = 160
MOST_SHAPES = 4
MOST_RESULTS = 8
REFRESH_SECONDS = 30.0
"""How often a process takes up what the others have learned."""
FIRST_READ_SECONDS = 0.4
"""The longest that a process's first steps wait for the stored baselines."""


@dataclass(slots=True)
class Entry:
    """One step in one run."""

    at: float
    ranges: dict[str, tuple[float, float]]
    shapes: dict[str, list[str]]
    results: dict[str, str]
    """The end of an output's hash, by that of its input's."""
    deviated: bool = False

    def add(self, profile: Profile) -> None:
        ranges, shapes = self.ranges, self.shapes
        for measure, amount in profile.amounts.items():
            if (known := ranges.get(measure)) is None:
                if len(ranges) < MOST_MEASURES:
                    ranges[measure] = amount, amount
            elif not known[0] <= amount <= known[1]:
                ranges[measure] = min(known[0], amount), max(known[1], amount)
        for measure, shape in profile.shapes.items():
            if measure in shapes or len(shapes) < MOST_MEASURES:
                seen = shapes.setdefault(measure, [])
                if shape not in seen and len(seen) < MOST_SHAPES:
                    seen.append(shape)


class Range(NamedTuple):
    runs: int
    low: float
    high: float


class Shapes(NamedTuple):
    """Of the types, or the keys, at one path."""

    runs: int
    known: frozenset[str]
    required: frozenset[str]


def flukes(runs: int) -> int:
    """How many of so many runs may be odd without making the oddity usual."""
    return 1 + runs // 20


class Baseline:
    def __init__(self, entries: Sequence[Entry]) -> None:
        """`entries` are oldest first. A fault that is being chased, run after run, must go on standing out."""
        streak = sum(1 for _ in takewhile(lambda entry: entry.deviated, reversed(entries)))
        self.entries = entries if streak >= LASTING else entries[: len(entries) - streak]
        self._ranges: dict[str, Range | None] = {}
        self._shapes: dict[str, Shapes | None] = {}
        self._tallies: dict[str, tuple[int, int]] = {}

    def tally(self, measure: str) -> tuple[int, int]:
        """How many runs had the measure, and in how many of them it was above zero."""
        if measure not in self._tallies:
            seen = self._seen(measure)
            self._tallies[measure] = len(seen), sum(high > 0 for _, high in seen)
        return self._tallies[measure]

    def range(self, measure: str) -> Range | None:
        if measure not in self._ranges:
            seen, usual = self._seen(measure), None
            if (runs := len(seen)) >= FEWEST:
                lows, highs = map(sorted, zip(*seen, strict=True))
                usual = Range(runs, lows[flukes(runs)], highs[-1 - flukes(runs)])
            self._ranges[measure] = usual
        return self._ranges[measure]

    def shapes(self, measure: str) -> Shapes | None:
        if measure not in self._shapes:
            seen = Counter(tuple(entry.shapes[measure]) for entry in self.entries if measure in entry.shapes)
            self._shapes[measure] = _usual_shapes(seen) if seen.total() >= FEWEST else None
        return self._shapes[measure]

    @functools.cached_property
    def results(self) -> dict[str, list[str]]:
        """The outputs that each input has had."""
        found: dict[str, list[str]] = {}
        for entry in self.entries:
            for given, gave in entry.results.items():
                found.setdefault(given, []).append(gave)
        return found

    @functools.cached_property
    def outputs(self) -> set[str]:
        return {gave for entry in self.entries for gave in entry.results.values()}

    def _seen(self, measure: str) -> list[tuple[float, float]]:
        return [entry.ranges[measure] for entry in self.entries if measure in entry.ranges]


def _usual_shapes(seen: Counter[tuple[str, ...]]) -> Shapes:
    ever: Counter[str] = Counter()
    always: Counter[str] = Counter()
    for shapes, count in seen.items():
        parts = [set(shape.split(",")) for shape in shapes]
        ever.update(dict.fromkeys(set().union(*parts), count))
        always.update(dict.fromkeys(set.intersection(*parts), count))
    runs = seen.total()
    return Shapes(
        runs,
        frozenset(part for part, count in ever.items() if count > flukes(runs)),
        frozenset(part for part, count in always.items() if count >= runs - flukes(runs)),
    )


class Baselines:
    """A task's baselines. One thread uses them, and another talks to the store.

    Each entry is a record of its own, so processes add to a baseline without a lock and lose nothing.
    """

    def __init__(self, link: StoreClient, space: str, retention: float) -> None:
        self._retention = retention
        self._entries: dict[str, dict[str, Entry]] = {}
        """By step, and then by key in the store; oldest first."""
        self._made: dict[str, Baseline] = {}
        self._asked_at: float | None = None
        self._fetched: list[dict[str, bytes]] = []
        self.loaded = False
        exchange = functools.partial(_exchange, link, space, retention, self._fetched)
        self.outbox: BatchQueue[dict[str, bytes | None] | None] = BatchQueue(
            "baselines", exchange, FIRST_READ_SECONDS
        )
        self.outbox.limit = 1_000

    def of(self, step: str) -> Baseline:
        if (made := self._made.get(step)) is None:
            made = Baseline(list(self._entries.get(step, {}).values()))
            if made.entries:
                self._made[step] = made
        return made

    def refresh(self, now: float) -> None:
        """Ask the store for its entries if that is due, and take up those that have come."""
        first = self._asked_at is None
        if self._asked_at is None or abs(now - self._asked_at) >= REFRESH_SECONDS:
            self._asked_at = now
            self.outbox.put(None)
            if first:
                self.outbox.flush()
            self._save({}, list(self._entries), now)
        while self._fetched:
            known = {key for entries in self._entries.values() for key in entries}
            for key, value in self._fetched.pop().items():
                if key not in known:
                    with suppress(ValidationError):
                        entry = _entry_type().validate_json(value)
                        self._entries.setdefault(key.rpartition(" ")[0], {})[key] = entry
            self.loaded = True
            self._save({}, list(self._entries), now)

    def earlier(self, step: str, run: str) -> Entry | None:
        """What a run that has been resumed left here before."""
        return self._entries.get(step, {}).get(f"{step} {run}")

    def learn(self, run: str, entries: dict[str, Entry], now: float) -> None:
        changes: dict[str, bytes | None] = {}
        for step, entry in entries.items():
            self._entries.setdefault(step, {})[f"{step} {run}"] = entry
            changes[f"{step} {run}"] = _entry_type().dump_json(entry)
        self._save(changes, list(entries), now)

    def _save(self, changes: dict[str, bytes | None], steps: list[str], now: float) -> None:
        """Store the changes, and drop what has grown too old or too many among `steps`."""
        for step in steps:
            ordered = sorted(self._entries.pop(step).items(), key=lambda item: item[1].at)
            kept = {key: entry for key, entry in ordered[-WINDOW:] if now - entry.at < self._retention}
            changes.update((key, None) for key, _ in ordered if key not in kept)
            self._made.pop(step, None)
            if kept:
                self._entries[step] = kept
        if len(self._entries) > MOST_STEPS:
            by_age = sorted(self._entries, key=lambda step: next(reversed(self._entries[step].values())).at)
            for step in by_age[:-MOST_STEPS]:
                changes.update(dict.fromkeys(self._entries.pop(step)))
                self._made.pop(step, None)
        if changes:
            self.outbox.put(changes)


def _exchange(
    link: StoreClient,
    space: str,
    retention: float,
    fetched: list[dict[str, bytes]],
    batch: list[dict[str, bytes | None] | None],
) -> None:
    """`None` in the batch asks for all the entries."""
    if changes := {key: value for each in batch if each for key, value in each.items()}:
        link.call(link.store.put, space, changes, retention)
    if None in batch:
        fetched[:] = [link.call(link.store.get_all, space)]


@functools.cache
def _entry_type() -> TypeAdapter[Entry]:
    return TypeAdapter(Entry)
