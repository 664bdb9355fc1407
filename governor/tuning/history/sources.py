"""Where past runs come from: a store, or files of conversations. Both are read one run at a time."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from governor.errors import GovernorError
from governor.stores.base import Store
from governor.tuning.history import conversations, json_files, stored_runs
from governor.tuning.history.messages import BadMessage
from governor.tuning.history.model import PastRun

Progress = Callable[[float], None]
"""Told the share of the work that is done, from 0 to 1. For a pipe, which has no size, it stays at 0."""

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_CONDITION = re.compile(rf"\s*([^!<>=]*[^!<>=\s])\s*({'|'.join(_COMPARISONS)})\s*(.*?)\s*", re.DOTALL)
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


@dataclass(frozen=True, slots=True)
class Where:
    """A condition on a label, such as `reward=1`. A run without the label does not meet it."""

    key: str
    sign: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Where":
        if (found := _CONDITION.fullmatch(text)) is None:
            raise GovernorError(f"--where {text!r} is no condition. Write it like reward=1 or 'score>=0.8'.")
        return cls(*found.groups())

    def holds(self, labels: Mapping[str, str]) -> bool:
        if (label := labels.get(self.key)) is None:
            return False
        if _NUMBER.fullmatch(label) and _NUMBER.fullmatch(self.value):
            return _COMPARISONS[self.sign](Decimal(label), Decimal(self.value))
        if _NUMBER.fullmatch(self.value):  # Such as `n/a`, which is neither more nor less.
            return self.sign == "!="
        if {label.lower(), self.value.lower()} <= {"true", "false"}:
            return _COMPARISONS[self.sign](label.lower(), self.value.lower())
        return _COMPARISONS[self.sign](label, self.value)


def _quietly(done: float) -> None:
    pass


def from_store(
    store: Store,
    task: str | None = None,
    *,
    last: int | None = None,
    where: Sequence[Where] = (),
    progress: Progress = _quietly,
) -> Iterator[PastRun]:
    """The runs of a task, or of all, oldest first. `last` keeps to so many of the newest."""
    ids = stored_runs.run_ids(store, task, last)
    gaps: set[str | None] = set()
    for number, run_id in enumerate(ids, 1):
        report = store.report(run_id)  # It may have expired since.
        if report is not None and all(condition.holds(report.labels) for condition in where):
            yield replace(stored_runs.recording_of(store, report), after_a_gap=report.thread in gaps)
            gaps.discard(report.thread)
        elif report is not None and report.thread is not None:
            gaps.add(report.thread)
        progress(number / len(ids))


def from_files(
    paths: Sequence[Path],
    messages_key: str = "messages",
    *,
    per_turn: bool = False,
    where: Sequence[Where] = (),
    progress: Progress = _quietly,
) -> Iterator[PastRun]:
    """Each conversation is one run. With `per_turn` it is a thread, and each turn of the user's is a run."""
    sizes = [json_files.size_of(path) for path in paths]
    total, before = max(sum(sizes), 1), 0

    def reached(read: float) -> None:
        progress(min((before + read) / total, 1.0))

    for path, size in zip(paths, sizes, strict=True):
        for found in json_files.conversations_in(path, messages_key, reached):
            if all(condition.holds(found.labels) for condition in where):
                try:
                    yield from conversations.recordings_of(
                        found.messages, found.place, str(path), found.labels, per_turn=per_turn
                    )
                except BadMessage as error:
                    raise GovernorError(f"{found.place}: {error}.") from None
        before += size
