"""Runs an application through the invocations of a recording, in order."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from governor.adapter import SANDBOX, SCOPES, registry
from governor.clock import Clock
from governor.engine.engine import Engine
from governor.engine.policy import CompiledProtocol
from governor.engine.policy_provider import PolicyProvider
from governor.engine.run_manager import RunManager
from governor.engine.runtime import EngineRuntime
from governor.errors import GovernorError
from governor.replay.answers import RecordedAnswers
from governor.replay.patches import patched_for
from governor.replay.plans import is_plan, replay_plans
from governor.replay.replayer import Live, Replayer
from governor.replay.result import Replay, compare_runs
from governor.replay.saved_run import SavedRun
from governor.util import typed_json
from governor.util.callbacks import call_sync
from governor.util.drivers import ASYNC, SYNC, Driver, run_sync


class _Turn(NamedTuple):
    invoke: Callable[[Driver], Coroutine[Any, Any, Any]]
    is_async: bool


class ReplayRunner:
    """One replay. Each invocation is sync or async as it was recorded, whichever the caller is."""

    def __init__(
        self,
        saved: SavedRun,
        load_app: Callable[[], Any],
        changes: Mapping[str, Any] | None = None,
        *,
        live: Live = False,
        runtime: EngineRuntime | None = None,
    ) -> None:
        """`load_app` is called once the recording has been found usable. For a plan, it returns the operations."""
        self._saved, self._replayer = saved, Replayer(saved, changes or {}, live=live)
        if kind := next((turn["unwritable"] for turn in saved.turns if "unwritable" in turn), None):
            raise GovernorError(
                f"The input of run {saved.report.id} held a {kind}, which cannot be recorded."
            )
        self._turns = self._turns_of(load_app(), runtime)

    def run(self) -> Replay:
        if not any(turn.is_async for turn in self._turns):
            return run_sync(self._replay(SYNC))
        if asyncio._get_running_loop() is None:
            return asyncio.run(self.arun())
        with ThreadPoolExecutor(1, "governor-replay") as pool:  # A thread cannot run a second loop.
            return pool.submit(contextvars.copy_context().run, asyncio.run, self.arun()).result()

    async def arun(self) -> Replay:
        return await self._replay(ASYNC)

    def _turns_of(self, app: Any, runtime: EngineRuntime | None) -> list[_Turn]:
        saved = self._saved
        is_own_loop = all("function" in turn for turn in saved.turns)
        if is_own_loop and not any(adapter.accepts(app) for adapter in registry.adapters_in_use()):
            return [_function_turn(app, runtime)]
        adapter = registry.primary()
        try:
            starts = [
                typed_json.load(turn)
                for turn in saved.turns
                if turn.keys().isdisjoint(("resume", "function"))
            ]
            answers = RecordedAnswers(saved, self._replayer)
        except (LookupError, TypeError, ValueError) as error:
            raise GovernorError(
                f"The input of run {saved.report.id} is damaged in its recording: {error!r}"
            ) from None
        plans, starts = list(filter(is_plan, starts)), [turn for turn in starts if not is_plan(turn)]
        if plans and not (starts and adapter.accepts(app)):
            if not isinstance(app, list | tuple | Mapping):
                raise GovernorError(
                    f"This run was a plan's, so give its list of operations, not a {type(app).__name__}."
                )
            invoke = functools.partial(replay_plans, runtime or self._runtime_for_plans(), app, plans)
            return [_Turn(invoke, any(turn["async"] for turn in plans))]
        if not adapter.accepts(app):
            raise GovernorError(
                f"The application must be the compiled graph or Runnable that was run, not {type(app).__name__}. "
                "A wrapped LlamaIndex object cannot be replayed."
            )
        return [
            _Turn(
                functools.partial(adapter.replay_turn, app, turn, saved.report.thread, answers), turn["async"]
            )
            for turn in starts
        ]

    def _runtime_for_plans(self) -> EngineRuntime:
        if self._replayer.allows("model"):
            raise GovernorError(
                "A plan's live calls need its protocol. Use gov.replay(run, operations, live=...)."
            )
        engine = Engine(PolicyProvider(CompiledProtocol(None)), self._replayer.client, Clock(), listeners=())
        return EngineRuntime(RunManager(engine))

    async def _replay(self, driver: Driver) -> Replay:
        output = None
        with _inside(self._replayer):
            try:
                for turn in self._turns:
                    if turn.is_async or driver is SYNC:
                        output = await turn.invoke(driver)
                    else:
                        output = await asyncio.to_thread(run_sync, turn.invoke(SYNC))
            except Exception as error:
                return self._result(None, error)
        return self._result(output, None)

    def _result(self, output: Any, error: Exception | None) -> Replay:
        replayer, report = self._replayer, self._saved.report
        if not replayer.runs and error is None:
            raise GovernorError(
                "Nothing in this application is governed. Give the one that gov.wrap returned, "
                "or a function that runs the agent inside gov.run()."
            )
        steps = [step for run in replayer.runs.values() for step in run.report().steps]
        refused = {step.id for step in steps if step.status == "refused"}
        return Replay(
            run_id=report.id,
            output=output,
            error=None if error is None or replayer.stop_reason else f"{type(error).__name__}: {error}",
            stopped=replayer.stop_reason,
            steps=tuple(steps),
            changes=compare_runs(report.steps, steps),
            live=tuple(name for name in replayer.live_calls if name not in refused),
            redacted=replayer.calls.redacted,
            unused=replayer.calls.unused(),
        )


def _function_turn(app: Any, runtime: EngineRuntime | None) -> _Turn:
    """For a run of functions and requests, which only the application's own code can repeat."""
    try:
        inspect.signature(app).bind()
    except (TypeError, ValueError):
        raise GovernorError(
            "This run was of an agent that is not wrapped, so the application must be a function that takes no "
            f"arguments and runs it on the same input, not this {type(app).__name__}."
        ) from None

    async def invoke(driver: Driver) -> Any:
        with nullcontext() if runtime is None else runtime.run_block():
            return call_sync(app, None) if driver is SYNC else await app()

    return _Turn(invoke, inspect.iscoroutinefunction(app))


@contextmanager
def _inside(replayer: Replayer) -> Iterator[None]:
    """The replay is no part of any run that its caller is in."""
    sandbox, scopes = SANDBOX.set(replayer), SCOPES.set({})
    try:
        with patched_for(replayer):
            yield
    finally:
        replayer.ended = True
        SCOPES.reset(scopes)
        SANDBOX.reset(sandbox)
