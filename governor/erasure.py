"""Finds and erases all that a store holds about one customer, apart from what is kept for accounting.

A record is theirs if it names their labels, or one of their runs or threads. Records that can outlast their run's
telemetry name the labels.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import NamedTuple

from governor.attribution.verdicts import run_key
from governor.engine import stop_requests
from governor.engine.run import PROGRESS_KEY, state_space
from governor.engine.state import stored_label_key, stored_label_names
from governor.engine.threads import erase_thread_state
from governor.live_protocol.amendments import requests
from governor.planning.execution.checkpoint import stored_labels
from governor.queries.filters import RunFilter
from governor.queries.finder import RunFinder
from governor.stores.base import Store
from governor.stores.keys import make_key

KINDS = (
    "runs",
    "recordings",
    "cached_results",
    "pending_approvals",
    "amendment_requests",
    "journals",
    "plan_checkpoints",
    "thread_states",
    "resume_markers",
    "baseline_samples",
    "stop_requests",
)
_RUNS_PER_DELETE = 200
_SAMPLE_SPACES = "baselines ", "baseline verdicts ", "marked evidence "
"""How the names start of the spaces whose keys end in a `run_key`."""


class Removal(NamedTuple):
    kind: str
    number: int
    apply: Callable[[], object]


class Erasure:
    """Creating one reads the store, to find what has all of `labels`. Raises `StoreError`."""

    def __init__(self, store: Store, labels: Mapping[str, str]) -> None:
        self._store, self._labels = store, labels
        finder = RunFinder(store)
        entries = list(finder.entries(RunFilter(labels=labels)))
        self.running = finder.count(RunFilter(labels=labels, status="running"))
        """How many of the runs are under way, and so may be written again."""
        self._stored_runs = [entry.id for entry in entries]
        self._runs = {*self._stored_runs, *self._runs_without_telemetry()}
        self._threads = {
            (task, thread)
            for each in entries
            for (task,) in each.values("task")
            for (thread,) in each.values("thread")
        }
        open_runs = list(self._open_runs())
        # Those that tell whose the others are come last, so that an erasure that fails half way can be repeated.
        self._removals = [
            *self._thread_records(),
            *self._cached_results(),
            *self._amendments(),
            *self._baseline_samples(),
            *self._stop_requests(),
            *open_runs,
            *self._run_records(),
            *self._run_graphs(),
        ]

    def counts(self) -> dict[str, int]:
        """How many records there are of each of `KINDS`."""
        counts: Counter[str] = Counter()
        for each in self._removals:
            counts[each.kind] += each.number
        return {kind: counts[kind] for kind in KINDS}

    def apply(self) -> None:
        for each in self._removals:
            each.apply()
        self._store.purge()

    # Whose a record is

    def _matches(self, labels: Mapping[str, str]) -> bool:
        return self._labels.items() <= labels.items()

    def _is_labelled(self, space: str) -> bool:
        """For the space of a `StoredState`."""
        return all(self._store.get(space, stored_label_key(*label)) for label in self._labels.items())

    def _spaces(self, kind: str) -> Iterator[tuple[str, list[str]]]:
        """Each space of this kind, with the other parts of its name."""
        return ((space, json.loads(space)[1:]) for space in self._store.spaces(make_key(kind)[:-1] + ","))

    def _runs_without_telemetry(self) -> Iterator[str]:
        for space, (run_id,) in self._spaces("run"):
            if self._matches(json.loads(self._store.get(space, PROGRESS_KEY) or "{}").get("labels", {})):
                yield run_id
        for space, (_, run_id, _) in self._spaces("plan"):
            if self._matches(stored_labels(self._store, space)):
                yield run_id
        yield from (run_id for space, (run_id,) in self._spaces("tape") if self._is_labelled(space))
        yield from (each.run for each in requests.amendments(self._store) if self._matches(each.labels))

    # What to remove

    def _drop(self, kind: str, space: str, number: int = 1) -> Removal:
        return Removal(kind, number, partial(self._store.drop, space))

    def _remove_keys(self, kind: str, space: str, keys: list[str]) -> Iterator[Removal]:
        if keys:
            yield Removal(kind, len(keys), partial(self._store.remove, space, keys))

    def _open_runs(self) -> Iterator[Removal]:
        """The records that point a thread at its run. It adds their threads to the customer's."""
        for space, (task, thread) in self._spaces("open"):
            if keys := [key for key, run in self._store.get_all(space).items() if run.decode() in self._runs]:
                self._threads.add((task, thread))
                yield from self._remove_keys("resume_markers", space, keys)

    def _thread_records(self) -> Iterator[Removal]:
        states = []
        for space, (task, thread) in self._spaces("thread"):
            if self._is_labelled(space):
                self._threads.add((task, thread))
                states.append(space)
            elif (task, thread) in self._threads:
                # Another customer may have the thread's id by now. The first release stored no labels.
                if self._labels.keys() & stored_label_names(self._store.get_all(space)):
                    self._threads.remove((task, thread))
                else:
                    states.append(space)
        for space, (task, thread, _) in self._spaces("resumed"):
            if (task, thread) in self._threads:
                yield self._drop("resume_markers", space)
        yield from (
            Removal("thread_states", 1, partial(erase_thread_state, self._store, each)) for each in states
        )

    def _cached_results(self) -> Iterator[Removal]:
        for space, (_, scope, owner, *_) in self._spaces("cache"):
            # The first release stored no labels but that of the scope.
            if self._matches({scope: owner} | json.loads(self._store.get(space, "labels") or "{}")):
                yield self._drop("cached_results", space)

    def _amendments(self) -> Iterator[Removal]:
        for each in requests.amendments(self._store, expired=True):
            if each.run in self._runs or self._matches(each.labels):
                yield Removal("amendment_requests", 1, partial(requests.remove, self._store, each))

    def _baseline_samples(self) -> Iterator[Removal]:
        hashes = set(map(run_key, self._runs))
        for space in chain.from_iterable(map(self._store.spaces, _SAMPLE_SPACES)):
            keys = [key for key in self._store.get_all(space) if key.rpartition(" ")[2] in hashes]
            yield from self._remove_keys("baseline_samples", space, keys)

    def _stop_requests(self) -> Iterator[Removal]:
        """None while a run may have yet to obey one."""
        stored = {} if self.running else self._store.get_all(stop_requests.SPACE)
        stops = {key: json.loads(value) for key, value in stored.items()}
        keys = [
            key for key, stop in stops.items() if stop["run"] in self._runs or self._matches(stop["labels"])
        ]
        return self._remove_keys("stop_requests", stop_requests.SPACE, keys)

    def _run_records(self) -> Iterator[Removal]:
        states = set(map(state_space, self._runs))
        for space, (state, *_) in self._spaces("takeover"):
            if state in states:
                yield self._drop("resume_markers", space)
        for space, (run_id,) in self._spaces("waiting"):
            if run_id in self._runs:
                yield self._drop(
                    "pending_approvals", space, len(json.loads(self._store.get(space, "questions") or "[]"))
                )
        for name, place, kind, number in [
            ("plans", 1, "plan_checkpoints", 0),
            ("plan", 1, "plan_checkpoints", 1),
            ("tape", 0, "recordings", 1),
            ("run", 0, "journals", 1),
        ]:
            yield from (
                self._drop(kind, space, number)
                for space, parts in self._spaces(name)
                if parts[place] in self._runs
            )

    def _run_graphs(self) -> Iterator[Removal]:
        for start in range(0, len(self._stored_runs), _RUNS_PER_DELETE):
            batch = self._stored_runs[start : start + _RUNS_PER_DELETE]
            yield Removal("runs", len(batch), partial(self._store.delete_runs, batch))
