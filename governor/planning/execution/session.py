"""What executing a plan and rolling one back share: the run that it is part of, its checkpoints, and how it ends."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from governor.adapter import SYNC, Driver, Outcome, StopSignal, registry
from governor.engine.attempt import Attempt
from governor.engine.invocation import Invocation
from governor.engine.policy import CompiledProtocol
from governor.engine.run import Run, stored_protocol_hash
from governor.engine.run_manager import SANDBOX
from governor.engine.runtime import EngineRuntime
from governor.errors import PlanFailed, PlanPaused, ProtocolError, StoreError
from governor.planning.execution.checkpoint import (
    Checkpoint,
    CheckpointEntry,
    CheckpointHeader,
    unfinished_plans,
)
from governor.planning.execution.scheduler import Scheduler, StepQueue
from governor.planning.host import PlanHost, PlanTool
from governor.records import Failure, Spent

T = TypeVar("T")


class PlanSession:
    invocation: Invocation
    run: Run

    def __init__(self, runtime: EngineRuntime, driver: Driver, tools: Mapping[str, PlanTool]) -> None:
        self.runtime, self.engine, self.driver, self.tools = runtime, runtime.engine, driver, tools
        self.native_tools = {name: each.tool for name, each in tools.items()}
        self.host: PlanHost = registry.primary().plan_host()
        self._scope, self.namespace = self.host.find_scope(runtime)
        self.outer = cast(Invocation | None, self._scope.invocation)
        """The invocation that the plan is executed inside, if any."""
        self.parent = cast(Attempt | None, self._scope.step)
        self.client = (SANDBOX.get() or self.engine).client
        self.inputs: Mapping[str, Any] = {}
        self.failures: list[tuple[str, Failure, BaseException | None]] = []
        """Each with its step in the plan, and its cause."""
        self.questions: dict[str, Any] = {}
        self._locks = contextlib.ExitStack()

    # Before the steps

    @contextlib.asynccontextmanager
    async def releasing_locks(self) -> AsyncIterator[None]:
        """Checkpoints are unlocked only once the run has been stored, for whoever resumes them."""
        try:
            if self.outer is not None:
                await self.outer.open(self.driver)
            yield
        finally:
            await self.blocking(self._locks.close)

    async def unfinished_plans(self, run: str) -> tuple[str, dict[str, CheckpointHeader]]:
        run_id, plans = await self.blocking(unfinished_plans, self.client.store, run)
        if self.protocol.exists:
            return run_id, plans
        if await self.blocking(stored_protocol_hash, self.client.store, run_id) is not None:
            raise ProtocolError(
                f"The run {run_id} began under a protocol, whose limits and approvals would be skipped. "
                "Give the protocol again, to Governor or with --protocol."
            )
        return run_id, plans

    async def lock_checkpoint(self, run_id: str, name: str) -> Checkpoint:
        # On a thread, a plan whose checkpoint had expired would be run again from its start.
        on_a_thread = self.outer is not None and self.outer.resumable
        ttl = self.protocol.state_retention if on_a_thread else self.protocol.retention
        checkpoint = Checkpoint(self.client, run_id, name, ttl)
        self._locks.callback(checkpoint.unlock)
        await self.driver.blocking(checkpoint.lock)  # It may wait, whatever the store.
        return checkpoint

    async def blocking(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return await (self.driver if self.client.store.blocking else SYNC).blocking(work, *args, **kwargs)

    @property
    def enclosing_run(self) -> Run | None:
        block = self._scope.block
        return self.outer.run if self.outer else block._run if block else None

    @property
    def protocol(self) -> CompiledProtocol:
        return run.protocol if (run := self.enclosing_run) else self.engine.policies.current

    async def limits(self, resumed: str | None) -> dict[str, Any]:
        """What a plan is checked against: the protocol and the spending of the run that it will be part of."""
        run, protocol, policies = self.enclosing_run, self.protocol, self.engine.policies
        spent = run.ledger.spent() if run else Spent()
        if resumed is not None and self.outer is None and (run is None or run.id != resumed):
            summary = await self.blocking(self.client.store.summary, resumed)
            spent = summary.spent if summary else Spent()
            if summary is not None and summary.protocol_hash is not None:
                original = await self.blocking(policies.load_version, resumed, summary.protocol_hash)
                protocol = original or protocol
        return {"protocol": protocol.config, "spent": spent.usd} if protocol.enforces else {}

    def check_can_run(self, tools: Iterable[PlanTool]) -> None:
        outer, policies = self.outer, self.engine.policies
        # Under a protocol that may change at any moment, only the call itself is refused.
        cannot_pause = outer and not (outer.resumable or outer.sandbox or policies.live)
        for tool in tools:
            if cannot_pause and self.protocol.policy("tool", tool.name).may_ask:
                policies.report_cannot_pause(f"The plan's {tool.name}")
            if self.driver is SYNC and tool.async_only and _loop_is_running():
                raise ProtocolError(
                    f"{tool.name} is async, and this call would block its event loop. Await aexecute instead."
                )

    async def open(
        self, run_id: str | None, answer: Any, input: Any = None, labels: Mapping[str, str] | None = None
    ) -> None:
        """Join the enclosing invocation, or else start one: in the run `run_id`, or in a new run."""
        if (invocation := self.outer) is None:
            known = {"run_id": run_id, "answer": answer, "input": input, "tools": self.native_tools}
            info = self.host.invocation_info(durable=True, repairs_history=True, **known)
            scope = self._scope._replace(labels={**(labels or {}), **self._scope.labels})
            invocation = self.runtime.invocation(info, scope)
            await invocation.open(self.driver)
        self.invocation, self.run = invocation, invocation.run
        invocation.before_first_step(None, is_async=self.driver is not SYNC)

    def register(self, checkpoint: Checkpoint) -> None:
        """The run is kept for a resume for as long as it has an unfinished plan."""
        self.run.stored.unfinished_plans[checkpoint.name] = True
        if self.outer is not None and not self.run.sandboxed:
            self.run.persist()
        for entry in checkpoint.entries.values():
            if entry.run == self.run.id:
                self.run.reserve_step_id(entry.by)

    async def discard(self, checkpoint: Checkpoint) -> None:
        self.run.stored.unfinished_plans.remove(checkpoint.name)
        await self.blocking(checkpoint.discard)

    # The steps

    async def run_steps(self, scheduler: Scheduler, memory: Any = None) -> None:
        with self.invocation.activate(self.parent):
            await self.host.run_workers(scheduler, memory, self.driver)
        Outcome(error=scheduler.error).unwrap()

    def queue_for(self, tool: PlanTool) -> StepQueue | None:
        """A plan's steps queue here, and not in the pipeline, where one that waits too long is refused."""
        limits = self.run.protocol.policy("tool", tool.name, tool.declared).constraints
        rate = limits.rate_limit
        turns = rate.calls * max(1, int(limits.max_wait_seconds // rate.period)) if rate else None
        slots = min(filter(None, (limits.max_concurrent, turns)), default=None)
        return None if slots is None or self.run.protocol.shadow else StepQueue(slots)

    def edges_from(self, entry: CheckpointEntry) -> list[str]:
        """A step of another run gives no edge, and nor does one whose record was lost with its process."""
        recorded = entry.by in self.run.pending_steps or entry.by in self.run.steps
        return [entry.by] if entry.run == self.run.id and recorded else []

    async def save(
        self, checkpoint: Checkpoint, *entries: CheckpointEntry, without: CheckpointEntry | None = None
    ) -> None:
        """If the store cannot take it, the step fails."""
        try:
            await self.blocking(checkpoint.put, entries, without=[without.mark] if without else ())
        except StoreError as error:
            entry = without or entries[0]
            self.fail(entry.step, entry.by, str(error), error)

    def fail(self, step: str, step_id: str, message: str, cause: BaseException | None = None) -> None:
        """`step` is its id in the plan, and `step_id` its id in the run."""
        code = "STORE_UNAVAILABLE" if isinstance(cause, StoreError) else "EXECUTION_ERROR"
        level = self.run.protocol.level(code)
        failure = Failure(code=code, level=level, message=message, step=step_id, action="raise")
        self.failures.append((step, failure, cause))

    # After the steps

    def unfinished_error(self, run_id: str, outputs: dict[str, Any]) -> BaseException | None:
        """Why the steps did not all finish."""
        if self.run.stop is not None:
            return self.host.stop_error(self.run)
        if self.failures:
            step, failure, cause = self.failures[0]
            error = PlanFailed(failure, run_id, step, outputs)
            error.__cause__ = cause
            return error
        return self.host.pause_error(self.questions) if self.questions else None

    async def close(self, error: BaseException | None, run_id: str, outputs: dict[str, Any]) -> Outcome:
        """End the invocation, if it is the plan's own, and return what the caller should get."""
        if self.outer is not None:
            if self.parent is not None and isinstance(error, PlanFailed):
                self.parent.note_child_error(error)
            return Outcome(error=error)
        if isinstance(error, StopSignal) and self.run.stop is not None and self.run.stop.finish:
            error = None
        outcome = await self.runtime.finish(self.invocation, Outcome(error=error), self.driver)
        questions = None if outcome.error is None else self.invocation.info.questions_in(outcome.error)
        return outcome if questions is None else Outcome(error=PlanPaused(run_id, dict(questions), outputs))


def _loop_is_running() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
