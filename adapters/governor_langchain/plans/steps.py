"""One step of a plan, or one undo: its call, and what the checkpoint and the sitting learn from it."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt

from governor.engine.run import Run
from governor.errors import StepFailed, StoreError
from governor.planning.execution.checkpoint import Checkpoint, CheckpointEntry
from governor_langchain.compat import private_api
from governor_langchain.control_flow import Halt, interrupts_in
from governor_langchain.entry import step
from governor_langchain.plans.calls import Part, PlanCall, Stage
from governor_langchain.plans.keeping import freeze
from governor_langchain.plans.sitting import Sitting

_CANNOT_PAUSE = (
    "{name} paused inside its own code, which a plan cannot resume. "
    "To ask a person first, give the tool `constraints: {{approval: true}}` in the protocol."
)


async def take(
    sitting: Sitting, checkpoint: Checkpoint, entry: CheckpointEntry, tool: BaseTool, part: Part
) -> tuple[CheckpointEntry, Any] | None:
    """The entry as it was stored and the step's value, or `None` if it did not finish."""
    earlier = checkpoint.entries.get(entry.mark)
    begun: dict[PlanCall, CheckpointEntry] = {}

    def begin(call: PlanCall) -> None:
        checkpoint.begin(noted := _made_by(call, entry, ran=True))
        begun[call] = noted

    config = _config_at(f"plan:{checkpoint.name}{entry.mark}", sitting.config)
    call_id = f"{cue(entry.step, entry.mark)}-{checkpoint.name}"
    call = PlanCall(Stage(sitting.engine, sitting.tools, sitting.inputs, config, call_id, begin), tool, part)
    outcome = await step(sitting.engine, call, config, sitting.driver)
    doubts = {each: noted for each, noted in begun.copy().items() if each.in_doubt}
    if outcome.error is None and call.error_in(outcome.value) is None:
        done = _finished(call.giver, entry, outcome.value, checkpoint.next_order())
        # A fallback has taken their place, but whoever gives the plan up must hear of them.
        apart = [
            noted.model_copy(update={"mark": noted.by, "call": None})
            for each, noted in doubts.items()
            if each.undoable and not each.succeeded
        ]
        await sitting.save(checkpoint, done, *apart)
        return done, outcome.value
    _note(sitting, entry.step, call, outcome.error)
    if begun:
        kept = next(iter(doubts.values()), earlier)
        await sitting.save(checkpoint, *([kept] if kept else []), without=begun.popitem()[1])
    if not isinstance(outcome.error, Exception | None):
        raise outcome.error
    return None


def cue(step: str, mark: str) -> str:
    """The start of a step's call id, which is the same in any run."""
    return f"{step}-{mark[:8]}"


def _config_at(place: str, around: RunnableConfig) -> RunnableConfig:
    """The lane's, with a place that is the same after a resume."""
    lane = private_api.ambient_config()
    return {
        **lane,
        "max_concurrency": around.get("max_concurrency"),
        "configurable": {**lane["configurable"], "checkpoint_ns": place},
    }


def _made_by(call: PlanCall, entry: CheckpointEntry, *, ran: bool) -> CheckpointEntry:
    attempt, undo = call.attempt, call.name if ran and call.undoable else None
    known = {"run": attempt.run.id, "by": attempt.id, "idempotent": attempt.idempotent, "undo": undo}
    return entry.model_copy(update=known)


def _finished(call: PlanCall, entry: CheckpointEntry, value: Any, order: int) -> CheckpointEntry:
    entry = _made_by(call, entry, ran=call.succeeded)
    kept = {
        "value": freeze(value) if entry.output or entry.undo else None,
        "args": freeze(call.args) if entry.undo else None,
    }
    return entry.model_copy(update={"finished": True, "order": order, **kept})


def _note(sitting: Sitting, step: str, call: PlanCall, error: BaseException | None) -> None:
    attempt, run = call.attempt, sitting.run
    if isinstance(error, Halt) and error.run is run:
        return
    if isinstance(error, GraphInterrupt):
        if not attempt.executed or _can_be_answered(run, interrupts_in(error) or {}):
            sitting.questions.update({each.id: each for each in error.args[0]})
        else:
            sitting.fail(step, attempt.id, _CANNOT_PAUSE.format(name=call.name))
    elif isinstance(error, StoreError):
        sitting.fail(step, attempt.id, str(error), "STORE_UNAVAILABLE", error)
    elif isinstance(error, StepFailed):
        sitting.failures.append((step, error.failure, error.__cause__))
    elif attempt.failures:
        sitting.failures.append((step, attempt.failures[-1], error))
    else:
        detail = run.rulebook.recordable(str(error))
        sitting.fail(step, attempt.id, f"{call.name} failed: {detail}", cause=error)


def _can_be_answered(run: Run, ids: Collection[str]) -> bool:
    """An answer finds its call by its place, and a graph inside a step has a new one each time."""
    places = {each["id"]: json.loads(key)[0] for key, each in run.memory.all("question") if "id" in each}
    return all(each in places and "|" not in places[each] for each in ids)
