"""Reads past runs one at a time, from a store or from conversation files."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from governor.errors import GovernorError
from governor.stores.base import Store
from governor.tuning.history import json_files, stored_runs
from governor.tuning.history.conversations import conversation_to_runs
from governor.tuning.history.model import PastRun

ProgressCallback = Callable[[float], None]
"""Called with the fraction that is done. For a pipe, which has no size, it stays at 0."""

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


class LabelFilter:
    """A `--where` condition, such as `reward=1`. A run without the label does not match."""

    def __init__(self, text: str) -> None:
        if (found := _CONDITION.fullmatch(text)) is None:
            raise GovernorError(f"--where {text!r} is not a condition. Write it like reward=1 or 'n>=3'.")
        self.key, self.comparison, self.value = found.groups()

    def matches(self, labels: Mapping[str, str]) -> bool:
        if (label := labels.get(self.key)) is None:
            return False
        if _NUMBER.fullmatch(label) and _NUMBER.fullmatch(self.value):
            return _COMPARISONS[self.comparison](Decimal(label), Decimal(self.value))
        if _NUMBER.fullmatch(self.value):  # A label such as `n/a` has no order against a number.
            return self.comparison == "!="
        if {label.lower(), self.value.lower()} <= {"true", "false"}:
            return _COMPARISONS[self.comparison](label.lower(), self.value.lower())
        return _COMPARISONS[self.comparison](label, self.value)


def from_store(
    store: Store,
    task: str | None = None,
    *,
    last: int | None = None,
    where: Sequence[LabelFilter] = (),
    progress: ProgressCallback = lambda done: None,
) -> Iterator[PastRun]:
    """The runs of a task, or of all tasks, oldest first. `last` limits them to the newest N."""
    ids = stored_runs.run_ids(store, task, last)
    skipped_threads: set[str | None] = set()
    for number, run_id in enumerate(ids, 1):
        report = store.report(run_id)  # It may have expired since.
        if report is not None and all(condition.matches(report.labels) for condition in where):
            run = stored_runs.report_to_run(store, report)
            yield replace(run, follows_skipped_run=report.thread in skipped_threads)
            skipped_threads.discard(report.thread)
        elif report is not None and report.thread is not None:
            skipped_threads.add(report.thread)
        progress(number / len(ids))


def from_files(
    paths: Sequence[Path],
    messages_key: str = "messages",
    *,
    per_turn: bool = False,
    where: Sequence[LabelFilter] = (),
    progress: ProgressCallback = lambda done: None,
) -> Iterator[PastRun]:
    """One run for each conversation. With `per_turn`, a conversation is a thread and each user turn a run."""
    sizes = [json_files.file_size(path) for path in paths]
    total, bytes_done = max(sum(sizes), 1), 0

    def on_progress(read: float) -> None:
        progress(min((bytes_done + read) / total, 1.0))

    for path, size in zip(paths, sizes, strict=True):
        for place, transcript, labels in json_files.ConversationFile(path, messages_key, on_progress):
            if all(condition.matches(labels) for condition in where):
                yield from conversation_to_runs(transcript, place, str(path), labels, per_turn=per_turn)
        bytes_done += size
