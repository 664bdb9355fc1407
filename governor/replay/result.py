"""What a replay found."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from governor.records import Record, Step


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


def compare_runs(recorded: Sequence[Step], replayed: Sequence[Step]) -> tuple[Change, ...]:
    # Parallel steps may be numbered in another order, so an output is unchanged if any step of its name had it.
    outputs = {(step.name, step.output_hash) for step in recorded}
    counterparts = dict(_by_call_number(recorded))
    return tuple(
        Change(step=step, recorded=counterparts.get(key))
        for key, step in _by_call_number(replayed)
        if (step.name, step.output_hash) not in outputs and step.output_hash and "replayed" not in step.marks
    )


def _by_call_number(steps: Iterable[Step]) -> Iterator[tuple[tuple[str, int], Step]]:
    """Each finished step under its name and which call of that name it was, not counting retries."""
    counts: Counter[str] = Counter()
    for step in steps:
        if step.status != "interrupted":
            counts[step.name] += step.attempt == 1
            yield (step.name, counts[step.name]), step
