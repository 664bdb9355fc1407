"""What a replay found."""

from collections import Counter
from typing import Any

from governor.records import Record, Step
from governor.replay.replayer import Rehearsal


class Change(Record):
    """A step whose output is not what the recorded run had."""

    step: Step
    recorded: Step | None
    """`None` where the recorded run had no such step."""


class Replay(Record):
    run_id: str
    output: Any
    """What the application returned; `None` if it did not."""
    error: str | None
    """What the application raised, which may be what it raised when it was recorded."""
    stopped: str | None
    """Why the replay could not go on."""
    steps: tuple[Step, ...]
    changes: tuple[Change, ...]
    live: tuple[str, ...]
    """The calls that were really made."""
    redacted: bool
    """Some results had a secret taken out, so the application saw `[redacted]` there."""


def result_of(rehearsal: Rehearsal, output: Any, error: BaseException | None) -> Replay:
    steps = [step for run in rehearsal.runs.values() for step in run.report().steps]
    # Parallel steps may be numbered in another order, so an output counts as seen wherever its name had it.
    seen = {(step.name, step.output_hash) for step in rehearsal.recorded.steps}
    finished = [step for step in rehearsal.recorded.steps if step.status != "interrupted"]
    by_turn, turns = (
        dict(_by_turn(finished)),
        _by_turn([step for step in steps if step.status != "interrupted"]),
    )
    changes = [
        Change(step=step, recorded=by_turn.get(turn))
        for turn, step in turns
        if (step.name, step.output_hash) not in seen and step.output_hash and "replayed" not in step.marks
    ]
    return Replay(
        run_id=rehearsal.recorded.id,
        output=output,
        error=None if error is None or rehearsal.unanswered else f"{type(error).__name__}: {error}",
        stopped=rehearsal.unanswered,
        steps=tuple(steps),
        changes=tuple(changes),
        live=tuple(rehearsal.made_live),
        redacted=rehearsal.redacted,
    )


def _by_turn(steps: list[Step]) -> list[tuple[tuple[str, int], Step]]:
    """Each step under its name and which call of that name it was, retries apart."""
    count: Counter[str] = Counter()
    turns = []
    for step in steps:
        count[step.name] += step.attempt == 1
        turns.append(((step.name, count[step.name]), step))
    return turns
