"""Runs one step of a plan, or one undo, and records in the checkpoint how it went."""

import json
from collections.abc import Collection
from typing import Any

from governor.adapter import StopSignal
from governor.engine.run import Run
from governor.errors import StepFailed, StoreError
from governor.planning.execution.call import PlanCall, StepContext, StepInput
from governor.planning.execution.checkpoint import Checkpoint, CheckpointEntry, dump_value
from governor.planning.execution.session import PlanSession
from governor.planning.host import PlanTool

_CANNOT_PAUSE = (
    "{name} paused inside its own code, which a plan cannot resume. "
    "To ask a person first, give the tool `constraints: {{approval: true}}` in the protocol."
)


async def run_step(
    session: PlanSession, checkpoint: Checkpoint, entry: CheckpointEntry, tool: PlanTool, step: StepInput
) -> tuple[CheckpointEntry, Any] | None:
    """The entry as it was stored and the step's value, or `None` if it did not finish."""
    earlier = checkpoint.entries.get(entry.mark)
    started: dict[PlanCall, CheckpointEntry] = {}

    def checkpoint_start(call: PlanCall) -> None:
        checkpoint.begin(stored := _entry_for(call, entry, ran=True))
        started[call] = stored

    namespace = f"plan:{checkpoint.name}{entry.mark}"
    call_id = f"{call_id_prefix(entry.step, entry.mark)}-{checkpoint.name}"
    context = StepContext(
        session.runtime, session.native_tools, session.inputs, namespace, call_id, checkpoint_start
    )
    call = session.host.plan_call(context, tool.tool, step)
    outcome = await session.runtime.step(call, session.driver)
    in_doubt = {each: stored for each, stored in started.copy().items() if each.in_doubt}
    if outcome.error is None and call.error_in(outcome.value) is None:
        done = _finished_entry(call.answering_call, entry, outcome.value, checkpoint.next_order())
        # A fallback has replaced these calls, but a rollback must still report them.
        replaced = [
            stored.model_copy(update={"mark": stored.by, "call": None})
            for each, stored in in_doubt.items()
            if each.undoable and not each.succeeded
        ]
        await session.save(checkpoint, done, *replaced)
        return done, outcome.value
    _note_unfinished(session, entry.step, call, outcome.error)
    if started:
        kept = next(iter(in_doubt.values()), earlier)
        await session.save(checkpoint, *([kept] if kept else []), without=started.popitem()[1])
    if not isinstance(outcome.error, Exception | None):
        raise outcome.error
    return None


def call_id_prefix(step: str, mark: str) -> str:
    """The start of a step's call id, which is the same in any run."""
    return f"{step}-{mark[:8]}"


def _entry_for(call: PlanCall, entry: CheckpointEntry, *, ran: bool) -> CheckpointEntry:
    attempt, undo = call.attempt, call.name if ran and call.undoable else None
    known = {"run": attempt.run.id, "by": attempt.id, "idempotent": attempt.policy.idempotent, "undo": undo}
    return entry.model_copy(update=known)


def _finished_entry(call: PlanCall, entry: CheckpointEntry, value: Any, order: int) -> CheckpointEntry:
    entry = _entry_for(call, entry, ran=call.succeeded)
    kept = {
        "value": dump_value(value) if entry.output or entry.undo else None,
        "args": dump_value(call.sent_args) if entry.undo else None,
    }
    return entry.model_copy(update={"finished": True, "order": order, **kept})


def _note_unfinished(session: PlanSession, step: str, call: PlanCall, error: BaseException | None) -> None:
    attempt, run = call.attempt, session.run
    if isinstance(error, StopSignal) and error.run is run:
        return
    if (questions := call.questions_in(error)) is not None:
        if not attempt.executed or _can_be_answered(run, questions):
            session.questions.update(questions)
        else:
            session.fail(step, attempt.id, _CANNOT_PAUSE.format(name=call.name))
    elif isinstance(error, StoreError):
        session.fail(step, attempt.id, str(error), error)
    elif isinstance(error, StepFailed):
        session.failures.append((step, error.failure, error.__cause__))
    elif attempt.failures:
        session.failures.append((step, attempt.failures[-1], error))
    else:
        detail = run.protocol.redact_detail(str(error), run.redactor)
        session.fail(step, attempt.id, f"{call.name} failed: {detail}", error)


def _can_be_answered(run: Run, ids: Collection[str]) -> bool:
    """An answer finds its call by namespace, and a graph inside a step gets a new namespace each time."""
    namespaces = {
        each["id"]: json.loads(key)[0] for key, each in list(run.stored.questions.items()) if "id" in each
    }
    return all(each in namespaces and "|" not in namespaces[each] for each in ids)
