"""`gov.abandon`: gives up a run's unfinished plans, and undoes their finished steps, the last one first."""

from __future__ import annotations

import asyncio
from typing import Any

from langchain_core.tools import BaseTool

from governor.adapter.calls import NOTHING
from governor.engine.engine import Engine
from governor.errors import PlanError
from governor.planning.execution.checkpoint import Checkpoint, CheckpointEntry, CheckpointHeader, nothing_left
from governor.planning.execution.progress import digest
from governor.records import RunReport
from governor.util.drivers import Driver
from governor.util.messages import quoted
from governor_langchain.operations import parts_of
from governor_langchain.plans.calls import Part
from governor_langchain.plans.catalog import catalog
from governor_langchain.plans.keeping import thaw
from governor_langchain.plans.lanes import Lanes
from governor_langchain.plans.sitting import Sitting
from governor_langchain.plans.steps import take

_BY_HAND = "See for yourself whether its effect stands."


async def abandon(
    engine: Engine, driver: Driver, run_id: str, operations: Any, *, answer: Any = None
) -> RunReport:
    sitting = Sitting(engine, driver, catalog(operations).tools)
    async with sitting.holding():
        run_id, plans = await sitting.plans_of(run_id)
        held = [await sitting.hold(run_id, name) for name in plans]
        if not (headers := {each: each.header for each in held if each.header is not None}):
            raise nothing_left(run_id)
        undoing = _Undoing(sitting, headers)
        await undoing.open(run_id, answer)
        try:
            error = await undoing.run(run_id)
        except BaseException as caught:
            error = caught
        # The run in which the plan was given up ends as cancelled.
        given_up = asyncio.CancelledError() if error is None and sitting.run.id == run_id else None
        outcome = await sitting.close(error or given_up, run_id, {})
        if outcome.error is not given_up:
            outcome.unwrap()
        return await driver.blocking(sitting.run.report)


class _Undoing:
    def __init__(self, sitting: Sitting, headers: dict[Checkpoint, CheckpointHeader]) -> None:
        self.sitting, self.headers = sitting, headers
        owed = [(each, entry) for each in headers for entry in each.entries.values() if entry.undo]
        self.owed = sorted(owed, key=lambda pair: -pair[1].order)
        self.undos = {entry.undo: self._undo_of(entry) for _, entry in owed}
        sitting.refuse_what_cannot_work(self.undos.values())
        self._last: list[str] = []

    def _undo_of(self, entry: CheckpointEntry) -> BaseTool:
        parts = (parts_of(tool) for tool in self.sitting.tools.values() if tool.name == entry.undo)
        if (undo := next((each.undo for each in parts if each is not None), None)) is None:
            raise PlanError(f"Nothing was undone. Give the operation {quoted(entry.undo)}, with its undo.")
        return undo

    async def open(self, run_id: str, answer: Any) -> None:
        """A run that is over takes no more steps, so then the undos are a run of their own."""
        sitting = self.sitting
        last = next((each.undone_in for each in self.headers.values() if each.undone_in), run_id)
        summary = await sitting.blocking(sitting.link.store.summary, last)
        if summary is not None and summary.status in ("stopped", "completed"):
            await sitting.open(None, answer, labels={**summary.labels, "undoes": run_id})
        else:
            await sitting.open(last, answer)

    async def run(self, run_id: str) -> BaseException | None:
        sitting = self.sitting
        for checkpoint, header in self.headers.items():
            await sitting.blocking(
                checkpoint.describe, header.model_copy(update={"undone_in": sitting.run.id})
            )
            sitting.join(checkpoint)
        in_turn = {str(at): [str(at - 1)] if at else [] for at in range(len(self.owed))}
        await sitting.run_steps(Lanes(in_turn, {}, self._take, sitting.driver))
        if (error := sitting.trouble(run_id, {})) is None:
            for checkpoint in self.headers:
                await sitting.discard(checkpoint)
        return error

    async def _take(self, at: str) -> bool:
        """One that fails does not keep the others from running."""
        sitting, (checkpoint, done) = self.sitting, self.owed[int(at)]
        mark, undo = digest("undo", done.mark), self.undos[done.undo]
        args = {"result": thaw(done.value), "args": thaw(done.args)}
        earlier = checkpoint.entries.get(mark)
        if earlier is not None and earlier.finished:
            self._last = sitting.id_of(earlier)
        elif earlier is not None or not done.finished:
            by = (earlier or done).by
            sitting.fail(
                done.step, by, f"The outcome of {by} is unknown, so {undo.name} was not run. {_BY_HAND}"
            )
        elif any(each is NOTHING for each in args.values()):
            message = f"What {done.by} took or gave could not be kept or read, so {undo.name} was not run."
            sitting.fail(done.step, done.by, f"{message} {_BY_HAND}")
        else:
            fed = sitting.id_of(done)
            part = Part(
                args, data=fed, control=self._last, origins=dict.fromkeys(args, (*fed,) or ("earlier",))
            )
            entry = CheckpointEntry(mark=mark, step=done.step, operation=undo.name)
            if taken := await take(sitting, checkpoint, entry, undo, part):
                self._last = sitting.id_of(taken[0])
        return not sitting.questions and sitting.run.stop is None
