"""`gov.abandon`: cancels a run's unfinished plans, and undoes their finished steps, the last one first."""

import asyncio
from typing import Any

from governor.adapter import NOTHING, Driver
from governor.engine.runtime import EngineRuntime
from governor.errors import PlanError
from governor.planning.catalog import catalog
from governor.planning.execution.call import StepInput
from governor.planning.execution.checkpoint import (
    Checkpoint,
    CheckpointEntry,
    CheckpointHeader,
    load_value,
    no_plan_error,
)
from governor.planning.execution.progress import digest
from governor.planning.execution.scheduler import Scheduler
from governor.planning.execution.session import PlanSession
from governor.planning.execution.step import run_step
from governor.planning.host import PlanTool
from governor.records import RunReport
from governor.util.error_text import quoted

_CHECK_BY_HAND = "See for yourself whether its effect stands."


async def abandon(
    runtime: EngineRuntime, driver: Driver, run_id: str, operations: Any, answer: Any
) -> RunReport:
    session = PlanSession(runtime, driver, catalog(operations).tools)
    async with session.releasing_locks():
        run_id, plans = await session.unfinished_plans(run_id)
        locked = [await session.lock_checkpoint(run_id, name) for name in plans]
        if not (headers := {each: each.header for each in locked if each.header is not None}):
            raise no_plan_error(run_id)
        rollback = Rollback(session, headers)
        await rollback.open(run_id, answer)
        try:
            error = await rollback.run(run_id)
        except BaseException as caught:
            error = caught
        # The run whose plan is abandoned ends as cancelled.
        cancelled = asyncio.CancelledError() if error is None and session.run.id == run_id else None
        outcome = await session.close(error or cancelled, run_id, {})
        if outcome.error is not cancelled:
            outcome.unwrap()
        return await driver.blocking(session.run.report)


class Rollback:
    def __init__(self, session: PlanSession, headers: dict[Checkpoint, CheckpointHeader]) -> None:
        self._session, self._headers = session, headers
        undoable = [(each, entry) for each in headers for entry in each.entries.values() if entry.undo]
        self._to_undo = sorted(undoable, key=lambda pair: -pair[1].order)
        self._undo_tools = {entry.undo: self._undo_tool(entry) for _, entry in undoable}
        session.check_can_run(self._undo_tools.values())
        self._previous: list[str] = []

    def _undo_tool(self, entry: CheckpointEntry) -> PlanTool:
        if (tool := self._session.tools.get(entry.undo or "")) is None or tool.undo is None:
            raise PlanError(f"Nothing was undone. Give the operation {quoted(entry.undo)}, with its undo.")
        return tool.undo

    async def open(self, run_id: str, answer: Any) -> None:
        """A run that is over takes no more steps, so then the undos are a run of their own."""
        session = self._session
        last = next((each.undone_in for each in self._headers.values() if each.undone_in), run_id)
        summary = await session.blocking(session.client.store.summary, last)
        if summary is not None and summary.status in ("stopped", "completed"):
            await session.open(None, answer, labels={**summary.labels, "undoes": run_id})
        else:
            await session.open(last, answer)

    async def run(self, run_id: str) -> BaseException | None:
        session = self._session
        for checkpoint, header in self._headers.items():
            abandoned = header.model_copy(update={"undone_in": session.run.id})
            await session.blocking(checkpoint.save_header, abandoned)
            session.register(checkpoint)
        in_sequence = {str(at): [str(at - 1)] if at else [] for at in range(len(self._to_undo))}
        await session.run_steps(Scheduler(in_sequence, {}, self._undo, session.driver))
        if (error := session.unfinished_error(run_id, {})) is None:
            for checkpoint in self._headers:
                await session.discard(checkpoint)
        return error

    async def _undo(self, index: str) -> bool:
        """One that fails does not keep the others from running."""
        session, (checkpoint, done) = self._session, self._to_undo[int(index)]
        mark, undo = digest("undo", done.mark), self._undo_tools[done.undo]
        args = {"result": load_value(done.value), "args": load_value(done.args)}
        earlier = checkpoint.entries.get(mark)
        if earlier is not None and earlier.finished:
            self._previous = session.edges_from(earlier)
        elif earlier is not None or not done.finished:
            by = (earlier or done).by
            message = f"The outcome of {by} is unknown, so {undo.name} was not run."
            session.fail(done.step, by, f"{message} {_CHECK_BY_HAND}")
        elif any(each is NOTHING for each in args.values()):
            message = f"What {done.by} took or gave could not be kept or read, so {undo.name} was not run."
            session.fail(done.step, done.by, f"{message} {_CHECK_BY_HAND}")
        else:
            data = session.edges_from(done)
            origins = dict.fromkeys(args, (*data,) or ("earlier",))
            step = StepInput(args, data=data, control=self._previous, origins=origins)
            entry = CheckpointEntry(mark=mark, step=done.step, operation=undo.name)
            if finished := await run_step(session, checkpoint, entry, undo, step):
                self._previous = session.edges_from(finished[0])
        return not session.questions and session.run.stop is None
