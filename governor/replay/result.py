"""What a replay found."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from governor.detectors.regions import REDACTED
from governor.records import Record, Step

_MAX_PREVIEW_LENGTH = 160


class Change(Record):
    """A step whose output differs from the recorded run's."""

    step: Step
    recorded: Step | None
    """`None` where the recorded run had no such step."""


class Replay(Record):
    """The result of `Governor.replay`."""

    run_id: str
    output: Any
    """What the application returned; `None` if it did not."""
    error: str | None
    """What the application raised, which may be what it raised when it was recorded."""
    stopped: str | None
    """Why the replay could not continue."""
    steps: tuple[Step, ...]
    changes: tuple[Change, ...]
    live: tuple[str, ...]
    """The calls that were really made."""
    redacted: bool
    """Some results had a secret taken out, so the application saw `[redacted]` there."""
    unused: tuple[Step, ...] = ()
    """The recorded calls that the application did not make this time."""


def compare_runs(recorded: Sequence[Step], replayed: Sequence[Step]) -> tuple[Change, ...]:
    # Parallel steps may be numbered in another order, so an output is unchanged if any step of its name had it.
    outputs = {(step.name, step.output_hash) for step in recorded}
    # Where the application saw `[redacted]`, only the redacted text can be the same.
    texts = {(step.name, step.output) for step in recorded if REDACTED in (step.output or "")}
    counterparts = dict(_by_call_number(recorded))
    return tuple(
        Change(step=step, recorded=counterparts.get(key))
        for key, step in _by_call_number(replayed)
        if (step.name, step.output_hash) not in outputs and step.output_hash and "replayed" not in step.marks
        if (step.name, step.output) not in texts
    )


def _by_call_number(steps: Iterable[Step]) -> Iterator[tuple[tuple[str, int], Step]]:
    """Each finished step under its name and which call of that name it was, not counting retries."""
    counts: Counter[str] = Counter()
    for step in steps:
        if step.status != "interrupted":
            counts[step.name] += step.attempt == 1
            yield (step.name, counts[step.name]), step


def describe_changes(replay: Replay) -> Iterator[tuple[str, str]]:
    """Lines that show each change, each with its mark: `-` and `+` before the outputs, and none before a step."""
    for change in replay.changes:
        step, recorded = change.step, change.recorded
        yield "", f"{step.id} {'was set' if 'set' in step.marks else 'changed' if recorded else 'is new'}"
        if recorded is not None:
            yield "-", _preview(recorded.output)
        yield "+", _preview(step.output)
    for step in () if replay.stopped else replay.unused:
        yield "", f"{step.id} was not called"


def _preview(output: str | None) -> str:
    if output is None:
        return "(no output)"
    return output if len(output) <= _MAX_PREVIEW_LENGTH else output[:_MAX_PREVIEW_LENGTH] + "…"
