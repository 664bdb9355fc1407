"""One go at a plan, or at its undos: the run that it is part of, its checkpoints, and how it ends."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt
from langgraph.store.base import BaseStore

import governor_langchain.callbacks.observer  # noqa: F401  The calls inside a step are metered.
from governor.engine import approvals
from governor.engine.engine import Engine
from governor.engine.invocation import Invocation
from governor.engine.policy import CompiledProtocol
from governor.engine.run import Run
from governor.engine.scope import Inside
from governor.errors import PlanFailed, PlanPaused, ProtocolError, StoreError
from governor.planning.execution.checkpoint import Checkpoint, CheckpointEntry, CheckpointHeader, plans_of
from governor.records import Failure, Spent
from governor.replay.replayer import REHEARSAL, Rehearsal
from governor.stores import open_store
from governor.stores.client import StoreClient
from governor.util.drivers import SYNC, Driver, Outcome
from governor_langchain.callbacks import root_tracker
from governor_langchain.callbacks.base import scope_of
from governor_langchain.compat import private_api
from governor_langchain.config import ALONE, answers_in, first_step, opening_for
from governor_langchain.control_flow import Halt, interrupts_in
from governor_langchain.endings import conclude
from governor_langchain.plans.calls import is_async_only
from governor_langchain.plans.lanes import Gate, Lanes
from governor_langchain.replay.turns import GIVEN
from governor_langchain.toolbox import TOOLS
from governor_langchain.wrap.tool import call_to

T = TypeVar("T")

_scratch: WeakKeyDictionary[Rehearsal, StoreClient] = WeakKeyDictionary()
"""A replay leaves no trace, so it has a store of its own for checkpoints."""


class Sitting:
    invocation: Invocation
    run: Run

    def __init__(self, engine: Engine, driver: Driver, tools: Mapping[str, BaseTool]) -> None:
        self.engine, self.driver, self.tools = engine, driver, tools
        self.config = config = private_api.ambient_config()
        scope = scope_of(engine, config)
        self._block, self.outer, self.parent = scope.block, scope.invocation, scope.attempt
        if self.outer is None and (root := root_tracker.find(config, None)) is not None:
            self.outer = root.invocation(engine, scope.block, config)
        self.link = engine.link
        if (rehearsal := REHEARSAL.get()) is not None:
            self.link = _scratch.setdefault(rehearsal, StoreClient(open_store("memory://")))
        self.inputs: Mapping[str, Any] = {}
        self.failures: list[tuple[str, Failure, BaseException | None]] = []
        """Each with its step in the plan, and its cause."""
        self.questions: dict[str, Any] = {}
        self._held: list[Checkpoint] = []

    # Before

    @contextlib.asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        """Checkpoints are let go of only once the run has been stored, for whoever takes them up."""
        try:
            if self.outer is not None:
                await self.outer.open(self.driver)
            yield
        finally:
            await self.blocking(self._leave)

    def _leave(self) -> None:
        for checkpoint in self._held:
            checkpoint.leave()

    async def plans_of(self, run: str) -> tuple[str, dict[str, CheckpointHeader]]:
        run_id, plans = await self.blocking(plans_of, self.link.store, run)
        if self.rulebook.limits:
            return run_id, plans
        began_under = await self.blocking(Run.began_under, self.link.store, run_id)
        if began_under is not None:
            raise ProtocolError(
                f"The run {run_id} began under a protocol, whose limits and approvals would be skipped. "
                "Give the protocol again, to Governor or with --protocol."
            )
        return run_id, plans

    async def hold(self, run_id: str, name: str) -> Checkpoint:
        self._held.append(checkpoint := Checkpoint(self.link, run_id, name, self.rulebook.retention))
        await self.driver.blocking(checkpoint.take)  # It may wait, whatever the store.
        return checkpoint

    async def blocking(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return await (self.driver if self.link.store.blocking else SYNC).blocking(work, *args, **kwargs)

    @property
    def current(self) -> Run | None:
        """The run that is under way here already, if any."""
        return self.outer.run if self.outer else self._block._run if self._block else None

    @property
    def rulebook(self) -> CompiledProtocol:
        return (self.current or self.engine).rulebook

    async def limits(self, resumed: str | None) -> dict[str, Any]:
        """What a plan is checked against: the protocol and the spending of the run that it will be part of."""
        run, rulebook, follower = self.current, self.rulebook, self.engine.follower
        spent = run.ledger.spent() if run else Spent()
        if resumed is not None and self.outer is None and (run is None or run.id != resumed):
            summary = await self.blocking(self.link.store.summary, resumed)
            spent = summary.spent if summary else Spent()
            if follower is not None and summary is not None and summary.protocol_hash is not None:
                own = await self.blocking(follower.rulebook_of, resumed, summary.protocol_hash)
                rulebook = own or rulebook
        return {"protocol": rulebook.protocol, "spent": spent.usd} if rulebook.enforces else {}

    def refuse_what_cannot_work(self, tools: Iterable[BaseTool]) -> None:
        outer = self.outer
        # Under a protocol that may change at any moment, only the call itself is refused.
        cannot_pause = outer and not (outer.resumable or outer.rehearsal or self.engine.follower)
        for tool in tools:
            if cannot_pause and self.rulebook.policy("tool", tool.name).may_ask:
                raise ProtocolError(approvals.NO_CHECKPOINTER.format(what=f"The plan's {tool.name}"))
            if self.driver is SYNC and is_async_only(tool) and _loop_is_running():
                raise ProtocolError(
                    f"{tool.name} is async, and this call would block its event loop. Await aexecute instead."
                )

    async def open(
        self, run_id: str | None, answer: Any, given: Any = None, labels: Mapping[str, str] | None = None
    ) -> None:
        """Join the invocation around it, or else begin one: in the run `run_id`, or in a new one."""
        if self.outer is not None:
            self.invocation, self.run = self.outer, self.outer.run
            first_step(self.outer, private_api.Task(self.config), is_async=self.driver is not SYNC)
            return
        title = ("invoke_workflow", "plan")
        opening = opening_for(self.engine, self.config, title, durable=True, run_id=run_id, tidies_up=True)
        opening.labels = {**(labels or {}), **opening.labels}
        opening.answers = answers_in(answer, {})
        opening.notes.update({TOOLS: self.tools, GIVEN: given, ALONE: True})
        self.invocation = Invocation(self.engine, self._block, opening)
        await self.invocation.open(self.driver)
        self.run = self.invocation.run
        first_step(self.invocation, private_api.Task({}), is_async=self.driver is not SYNC)

    def join(self, checkpoint: Checkpoint) -> None:
        """The run is kept for a resume for as long as it has this mark."""
        self.run.memory.set("plan", checkpoint.name, True)
        if self.outer is not None and self.outer.rehearsal is None:
            self.run.memory.store = self.engine.store
        for entry in checkpoint.entries.values():
            if entry.run == self.run.id:
                self.run.reserve(entry.by)

    async def discard(self, checkpoint: Checkpoint) -> None:
        self.run.memory.remove("plan", checkpoint.name)
        await self.blocking(checkpoint.discard)

    # Steps

    async def run_steps(self, lanes: Lanes, memory: BaseStore | None = None) -> None:
        with Inside(self.invocation, self.parent):
            await lanes.run(memory)

    def gate_for(self, tool: BaseTool) -> Gate | None:
        """A plan's steps queue here, and not in the step path, where one that waits too long is refused."""
        rulebook = self.run.rulebook
        limits = rulebook.policy(
            "tool", tool.name, call_to(self.engine, tool, {}, {}).declared
        ).entry.constraints
        rate = limits.rate_limit
        turns = rate.calls * max(1, int(limits.max_wait_seconds // rate.period)) if rate else None
        room = min(filter(None, (limits.max_concurrent, turns)), default=None)
        return None if room is None or rulebook.shadow else Gate(room)

    def id_of(self, entry: CheckpointEntry) -> list[str]:
        """For an edge. A step of another run has none, and nor has one whose record died with its process."""
        known = entry.by in self.run.unrecorded or entry.by in self.run.steps
        return [entry.by] if entry.run == self.run.id and known else []

    async def save(
        self, checkpoint: Checkpoint, *entries: CheckpointEntry, without: CheckpointEntry | None = None
    ) -> None:
        """If the store cannot take it, the step fails."""
        try:
            await self.blocking(checkpoint.put, entries, without=[without.mark] if without else ())
        except StoreError as error:
            entry = without or entries[0]
            self.fail(entry.step, entry.by, str(error), "STORE_UNAVAILABLE", error)

    def fail(
        self,
        step: str,
        by: str,
        message: str,
        code: str = "EXECUTION_ERROR",
        cause: BaseException | None = None,
    ) -> None:
        failure = Failure(
            code=code, level=self.run.rulebook.level(code), message=message, step=by, action="raise"
        )
        self.failures.append((step, failure, cause))

    # After

    @property
    def is_over(self) -> bool:
        return bool(self.failures) or self.run.stop is not None

    def trouble(self, run_id: str, outputs: dict[str, Any]) -> BaseException | None:
        """Why the steps did not all finish."""
        if self.run.stop is not None:
            return Halt(self.run)
        if self.failures:
            step, failure, cause = self.failures[0]
            error = PlanFailed(failure, run_id, step, outputs)
            error.__cause__ = cause
            return error
        return GraphInterrupt(tuple(self.questions.values())) if self.questions else None

    async def close(self, error: BaseException | None, run_id: str, outputs: dict[str, Any]) -> Outcome:
        """End the invocation, if it is its own, and give what the caller is to get."""
        if self.outer is not None:
            if self.parent is not None and isinstance(error, PlanFailed):
                self.parent.passed_on = error  # Its step has recorded it.
            return Outcome(error=error)
        if isinstance(error, Halt) and self.run.stop is not None and self.run.stop.finish:
            error = None
        outcome = await conclude(self.invocation, Outcome(error=error), self.driver)
        if (questions := interrupts_in(outcome.error)) is not None:
            return Outcome(error=PlanPaused(run_id, questions, outputs))
        return outcome


def _loop_is_running() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
