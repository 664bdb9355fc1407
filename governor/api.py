"""`Governor`, the one object that an application needs. It puts the engine together, and delegates to the rest."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast, overload

from governor import events
from governor.adapter import ASYNC, SCOPES, SYNC, Driver, StepSpec, ToolDescription, registry, run_sync
from governor.adapter.late_import import load_primary_on_first_call
from governor.attribution.comparison.arguments import ArgumentHashListener
from governor.attribution.listener import AttributionListener
from governor.budget.balances import read_balances
from governor.clock import Clock
from governor.contracts import Contract
from governor.engine.engine import Engine
from governor.engine.policy import CompiledProtocol
from governor.engine.policy_provider import PolicyProvider
from governor.engine.run_block import RunBlock
from governor.engine.run_manager import RunManager
from governor.engine.runtime import EngineRuntime, parse_labels
from governor.errors import ProtocolError
from governor.health import ToolVerdict
from governor.health.check_tools import Probes, check_tools
from governor.health.probes import ProbeSchedule
from governor.live_protocol.sources import ProtocolSource, PushedVersions, WatchedFile
from governor.live_protocol.watcher import ProtocolWatcher
from governor.pickling import copies
from governor.pickling.snapshot import GovernorOrigin
from governor.protocol import Protocol, load
from governor.queries.filters import RunFilter, parse_time
from governor.queries.finder import list_runs
from governor.queries.terms import index_terms
from governor.records import CapBalance, Diagnosis, Feedback, RunOrder, RunReport, RunStatus, RunSummary
from governor.replay.recording import RecordingInterceptor
from governor.replay.result import Replay
from governor.stores import Store, open_store
from governor.stores.client import StoreClient
from governor.stores.lookup import find_run
from governor.stores.reference import configured_url
from governor.telemetry.metrics import MetricsListener
from governor.telemetry.span_listener import SpanListener
from governor.util.serialization import fix_surrogates

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.language_models import BaseChatModel
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool
    from langgraph.graph.state import CompiledStateGraph
    from langgraph.store.base import BaseStore
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider
    from redis import Redis, RedisCluster

    from governor.planning.planner import Planner
    from governor.replay.runner import ReplayRunner

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Governor:
    """Holds agents to a protocol, and records their runs. As a context manager, it closes itself.

    `protocol` is a file, its content as a dict, or a `Protocol`. Without it, runs are only recorded.
    `watch` reloads the file when it changes. Each run keeps the version that it started under.
    `store` is a URL or a redis-py client, by default `GOVERNOR_STORE` or else `.governor/governor.db`.
    `tracer_provider` and `meter_provider` default to OpenTelemetry's global ones.
    `labels` returns a run's labels from the config that it was invoked with.
    `http=False` leaves requests to model APIs alone, so that only LangChain's models are capped.
    `approver` is called, or awaited, with an `ApprovalRequest` where a person is needed and nothing can pause.
    It returns `True`, `False` or a decision.
    `clock` is for tests: see `governor.testing.FakeClock`.

    Raises `ProtocolError` for a bad protocol or argument.
    """

    def __init__(
        self,
        protocol: str | os.PathLike[str] | Mapping[str, Any] | Protocol | None = None,
        *,
        watch: bool = False,
        store: str | Redis | RedisCluster | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        labels: Callable[[RunnableConfig], Mapping[str, Any] | None] | None = None,
        http: bool = True,
        approver: Callable[[events.ApprovalRequest], Any] | None = None,
        clock: Clock | None = None,
    ) -> None:
        if approver is not None and not callable(approver):
            raise ProtocolError(
                "approver must be a function that takes an ApprovalRequest, and returns a decision."
            )
        if labels is not None and not callable(labels):
            raise ProtocolError(
                "labels must be a function of the config. For fixed labels, use gov.run(name=value)."
            )
        policies: Any = WatchedFile(protocol) if watch else protocol
        if not isinstance(policies, ProtocolSource):
            policies = PolicyProvider(CompiledProtocol(None if policies is None else load(policies)))
        local = {"tracer_provider": tracer_provider, "meter_provider": meter_provider, "clock": clock}
        self._origin = GovernorOrigin(
            policies if isinstance(policies, ProtocolSource) else None,
            configured_url() if store is None else store,
            [name for name, value in local.items() if value is not None],
        )
        clock = clock or Clock()
        client = StoreClient(open_store(store, clock=clock))
        if isinstance(policies, ProtocolSource):
            policies = ProtocolWatcher(policies, client.store, clock)
        self._attribution = AttributionListener(client, clock)
        listeners = [
            self._attribution,
            ArgumentHashListener(),
            MetricsListener(meter_provider),
            SpanListener(),
        ]
        self._engine = Engine(
            policies,
            client,
            clock,
            listeners=listeners,
            index_terms=index_terms,
            tracer_provider=tracer_provider,
            approver=approver,
        )
        self._runtime = EngineRuntime(
            RunManager(self._engine, RecordingInterceptor), labels=labels, http=http
        )
        self._runtime.owner = self
        copies.GOVERNORS.add(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return copies.reduce(self, Governor)

    @classmethod
    def from_store(
        cls,
        task: str,
        *,
        store: str | Redis | RedisCluster | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        labels: Callable[[RunnableConfig], Mapping[str, Any] | None] | None = None,
        http: bool = True,
        approver: Callable[[events.ApprovalRequest], Any] | None = None,
        clock: Clock | None = None,
    ) -> Self:
        """Return a Governor that follows the versions which `governor protocol push` stores for `task`.

        The other arguments are the constructor's. Raises `GovernorError` if no version can be loaded.
        """
        pushed: Any = PushedVersions(task)
        return cls(
            pushed,
            store=store,
            tracer_provider=tracer_provider,
            meter_provider=meter_provider,
            labels=labels,
            http=http,
            approver=approver,
            clock=clock,
        )

    def close(self) -> None:
        """Deliver what is still buffered, and close connections. This also happens when the interpreter exits."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await ASYNC.blocking(self.close)

    # Governing

    def wrap(self, target: T, /) -> T:
        """Return a governed copy of a graph, AgentExecutor, Runnable, chat model, tool or list of tools.

        Of LlamaIndex, it takes an agent, a workflow, a query engine, a retriever, an LLM or tools.
        The original is unchanged. Raises `ProtocolError` for anything else, or for an unsupported version.
        """
        return cast(T, registry.adapter_for(target).wrap(self._runtime, target))

    @overload
    def node(
        self, function: F, /, *, name: str | None = None, input: Any = None, output: Any = None
    ) -> F: ...
    @overload
    def node(
        self, /, *, name: str | None = None, input: Any = None, output: Any = None
    ) -> Callable[[F], F]: ...
    def node(
        self, function: Any = None, /, *, name: str | None = None, input: Any = None, output: Any = None
    ) -> Any:
        """A decorator that governs one node, under `name` or else the function's own.

        `input` and `output` are contracts on its state and on the update that it returns: JSON Schemas or types.
        Raises `ProtocolError` if one is not valid.
        """
        declared = _step_spec(input, output, False)
        decorate = functools.partial(registry.primary().node, self._runtime, name=name, declared=declared)
        return decorate if function is None else decorate(function)

    @overload
    def tool(
        self,
        function: Callable[..., Any] | BaseTool,
        /,
        *,
        input: Any = None,
        output: Any = None,
        idempotent: bool = False,
    ) -> BaseTool: ...
    @overload
    def tool(
        self, /, *, input: Any = None, output: Any = None, idempotent: bool = False
    ) -> Callable[[Callable[..., Any] | BaseTool], BaseTool]: ...
    def tool(
        self, function: Any = None, /, *, input: Any = None, output: Any = None, idempotent: bool = False
    ) -> Any:
        """A decorator that makes a governed tool of a function or a tool.

        `input` and `output` are contracts, as for `node`. Only an `idempotent` tool is retried under a glob's rule.
        """
        declared = _step_spec(input, output, idempotent)
        decorate = functools.partial(registry.primary().tool, self._runtime, declared=declared)
        return decorate if function is None else decorate(function)

    @overload
    def function(
        self, function: F, /, *, input: Any = None, output: Any = None, idempotent: bool = False
    ) -> F: ...
    @overload
    def function(
        self, /, *, input: Any = None, output: Any = None, idempotent: bool = False
    ) -> Callable[[F], F]: ...
    def function(
        self, function: Any = None, /, *, input: Any = None, output: Any = None, idempotent: bool = False
    ) -> Any:
        """A decorator that governs a function or a method, sync or async, as a tool for any framework.

        The result has the same name, signature and docstring. Call it inside `gov.run()`: it returns a refusal as
        JSON text for the model, and raises `RunStopped` on a stop. The options are those of `tool`.
        Raises `ProtocolError` for a generator or what is no function, and warns of each rule that cannot be enforced.
        """
        from governor.functions.wrapper import govern_function

        declared = _step_spec(input, output, idempotent)
        decorate = functools.partial(govern_function, self._runtime, declared=declared)
        return decorate if function is None else decorate(function, depth=2)

    def middleware(self) -> AgentMiddleware[Any, Any]:
        """Return middleware that governs the model and tool calls of a `create_agent` agent. List it last."""
        return cast("AgentMiddleware[Any, Any]", registry.primary().middleware(self._runtime))

    def agent(
        self, model: str | BaseChatModel, tools: Sequence[Any] = (), **options: Any
    ) -> CompiledStateGraph[Any, Any, Any, Any]:
        """Return a governed agent that tells its model what it has left. The arguments are those of `create_agent`."""
        graph = registry.primary().agent(self._runtime, model, tools, options)
        return cast("CompiledStateGraph[Any, Any, Any, Any]", graph)

    def amendment_tool(self) -> BaseTool:
        """Return a tool with which an agent can ask a person to change a limit. Asking changes nothing."""
        from governor.live_protocol.amendments.tool import amendment_tool

        return cast("BaseTool", amendment_tool(self._runtime))

    def run(self, /, *, id: str | None = None, **labels: Any) -> RunBlock:
        """Return a context manager that makes all that happens inside it one run. Keywords are its labels.

        An `id` that is in the store continues that run. Raises `ProtocolError` if `id` is blank or `last`.
        """
        registry.adapters_in_use()  # Loading an adapter installs its hooks.
        if registry.PRIMARY not in sys.modules:
            load_primary_on_first_call()
        run_id = None if id is None else fix_surrogates(str(id))
        if run_id is not None and run_id.strip() in ("", "last"):
            raise ProtocolError(f"A run cannot have the id {run_id!r}. Choose another, or leave id out.")
        return self._runtime.run_block(run_id, parse_labels(labels, "gov.run"))

    def check_tools(
        self,
        tools: Sequence[Any] | Callable[[], Any],
        *,
        probes: Probes | None = None,
        every: float = 30.0,
        timeout: float = 10.0,
    ) -> dict[str, ToolVerdict]:
        """Return, by name, how each tool compares with its pin and whether it is healthy. The first check pins it.

        `tools` may be a function that lists them. It and the `probes` run now, within `timeout` seconds, and again
        before a tool is used once their result is `every` seconds old. Raises `ProtocolError` or `StoreError`.
        """
        return run_sync(self._check_tools(tools, probes, ProbeSchedule(every, timeout), SYNC))

    async def acheck_tools(
        self,
        tools: Sequence[Any] | Callable[[], Any],
        *,
        probes: Probes | None = None,
        every: float = 30.0,
        timeout: float = 10.0,
    ) -> dict[str, ToolVerdict]:
        """`check_tools` for async code. Async probes run on the caller's event loop."""
        return await self._check_tools(tools, probes, ProbeSchedule(every, timeout), ASYNC)

    async def _check_tools(
        self, tools: Any, probes: Probes | None, schedule: ProbeSchedule, driver: Driver
    ) -> dict[str, ToolVerdict]:
        from governor.functions.wrapper import governed_by

        def describe(tool: Any) -> ToolDescription:
            function = governed_by(self._runtime, tool)
            return (
                function.describe(tool)
                if function
                else registry.adapter_for(tool).describe_tool(self._runtime, tool)
            )

        is_tool = any(adapter.is_tool(tools) for adapter in registry.adapters_in_use())
        tools = [tools] if is_tool or governed_by(self._runtime, tools) else tools
        return await check_tools(self._engine.health, tools, describe, probes, schedule, driver)

    # Events

    @overload
    def on(self, name: Literal["threshold"], fn: Callable[[events.ThresholdEvent], object]) -> None: ...
    @overload
    def on(self, name: Literal["run_stopped"], fn: Callable[[events.RunStoppedEvent], object]) -> None: ...
    @overload
    def on(
        self, name: Literal["approval_waiting"], fn: Callable[[events.ApprovalWaitingEvent], object]
    ) -> None: ...
    @overload
    def on(
        self, name: Literal["circuit_opened"], fn: Callable[[events.CircuitOpenedEvent], object]
    ) -> None: ...
    @overload
    def on(
        self, name: Literal["circuit_closed"], fn: Callable[[events.CircuitClosedEvent], object]
    ) -> None: ...
    @overload
    def on(self, name: Literal["store_down"], fn: Callable[[events.StoreDownEvent], object]) -> None: ...
    @overload
    def on(
        self, name: Literal["store_recovered"], fn: Callable[[events.StoreRecoveredEvent], object]
    ) -> None: ...
    @overload
    def on(self, name: str, fn: Callable[[events.Event], object]) -> None: ...
    def on(self, name: str, fn: Callable[[Any], object]) -> None:
        """Call `fn`, which may be async, with each event of this name. It runs on a thread of its own.

        What it raises is logged. Raises `ProtocolError` if there is no such event, or `fn` cannot take one.
        """
        self._engine.events.subscribe(name, fn)

    # Planning

    def planner(self, model: str | BaseChatModel, operations: Sequence[Any]) -> Planner:
        """Return a `Planner` that has `model` write plans over `operations`: operations, tools or functions."""
        from governor.planning.planner import Planner

        return Planner(self._runtime, model, operations)

    def execute(
        self,
        dot: str,
        operations: Sequence[Any],
        inputs: Mapping[str, Any] | None = None,
        *,
        memory: BaseStore | None = None,
        namespace: tuple[str, ...] = ("memory",),
        resume: str | None = None,
        answer: Any = None,
        rerun: Collection[str] = (),
    ) -> dict[str, Any]:
        """Check the plan `dot`, run it on `inputs`, and return its outputs by name.

        `{memory.key}` is read from `memory`, under `namespace`. `resume` is the id of a run to continue, `answer`
        a person's decision for it, and `rerun` the steps of unknown outcome that may run again.
        Raises `PlanError` before any step runs, and then `PlanFailed`, `PlanPaused` or `RunStopped`.
        """
        return run_sync(
            self._execute(SYNC, dot, operations, inputs, memory, namespace, resume, answer, rerun)
        )

    async def aexecute(
        self,
        dot: str,
        operations: Sequence[Any],
        inputs: Mapping[str, Any] | None = None,
        *,
        memory: BaseStore | None = None,
        namespace: tuple[str, ...] = ("memory",),
        resume: str | None = None,
        answer: Any = None,
        rerun: Collection[str] = (),
    ) -> dict[str, Any]:
        """`execute` for async code."""
        return await self._execute(ASYNC, dot, operations, inputs, memory, namespace, resume, answer, rerun)

    async def _execute(self, *args: Any) -> dict[str, Any]:
        from governor.planning.execution.executor import execute

        return (await execute(self._runtime, *args)).outputs

    def abandon(self, run_id: str, operations: Sequence[Any], *, answer: Any = None) -> RunReport:
        """Cancel a plan that did not complete: undo its finished steps, the last one first, and return the report.

        `answer` is a person's decision on an undo. It raises as `execute` does.
        """
        from governor.planning.execution.rollback import abandon

        return run_sync(abandon(self._runtime, SYNC, run_id, operations, answer))

    async def aabandon(self, run_id: str, operations: Sequence[Any], *, answer: Any = None) -> RunReport:
        """`abandon` for async code."""
        from governor.planning.execution.rollback import abandon

        return await abandon(self._runtime, ASYNC, run_id, operations, answer)

    # Reading. Each of these raises `StoreError` if the store cannot be read.

    def balances(self, /, **labels: Any) -> list[CapBalance]:
        """Return the state of each shared cap that a run with these labels draws on, in the protocol's order.

        A cap per thread needs `thread=`. Raises `ProtocolError` if no cap is per any of the labels.
        """
        protocol = self._engine.policies.current.config
        return read_balances(self._engine.store, protocol, parse_labels(labels, "gov.balances"))

    def runs(
        self,
        limit: int = 20,
        *,
        labels: Mapping[str, Any] | None = None,
        task: str | None = None,
        status: RunStatus | None = None,
        failure: str | None = None,
        tool: str | None = None,
        thread: str | None = None,
        feedback: Literal["good", "bad"] | None = None,
        suspect: bool | None = None,
        since: datetime | date | timedelta | str | None = None,
        until: datetime | date | timedelta | str | None = None,
        order: RunOrder = "newest",
        after: RunSummary | str | None = None,
    ) -> list[RunReport]:
        """Return up to `limit` of the stored runs that match every filter given, by default the newest first.

        `failure` is a code that the run has, `tool` one that it called, and `suspect` whether `why` names a step.
        `since` and `until` bound its start: each is a time, or how long ago, as in `"2026-03-01"` or `"12h"`.
        For the next page, pass the last run of this one, or its id, as `after`.
        Raises `GovernorError` for a bad filter.
        """
        wanted = RunFilter(
            labels=labels or {},
            task=task,
            status=status,
            failure=failure,
            tool=tool,
            thread=thread,
            feedback=feedback,
            suspect=suspect,
            since=parse_time("since", since),
            until=parse_time("until", until),
        )
        store = self._flushed_store()
        reports = (store.report(summary.id) for summary in list_runs(store, wanted, limit, order, after))
        return [report for report in reports if report is not None]

    def report(self, run_id: str) -> RunReport:
        """Return a run by its id, the start of that, a span's id or `last`. Raises `GovernorError` if there is none."""
        return find_run(self._flushed_store(), run_id)[0]

    def why(
        self,
        run_id: str | RunBlock | RunReport,
        step: str | None = None,
        *,
        against: str | RunBlock | RunReport | None = None,
        judge: str | BaseChatModel | None = None,
    ) -> Diagnosis:
        """Return where a run first went wrong, upstream of `step`. `run_id` is as for `report`, or the run itself.

        `against` is a good run of the same request, whose writes are compared with this one's.
        `judge` is a chat model, or its name, that reads the steps and adds an opinion.
        """
        from governor.attribution.explain import explain
        from governor.attribution.feedback import evidence_history

        store = self._flushed_store()
        report, span_step = find_run(store, _id_of(run_id))
        good = None if against is None else find_run(store, _id_of(against))[0]
        history, protocol = evidence_history(store, report), self._engine.policies.current.config
        return explain(report, step or span_step, history=history, good=good, protocol=protocol, judge=judge)

    def feedback(self, run_id: str | RunBlock | RunReport, *, ok: bool, note: str | None = None) -> Feedback:
        """Record whether a run was right, replacing any earlier feedback. `run_id` is as for `why`.

        A wrong run stays out of the baselines, and `why` ranks higher the evidence that wrong runs show.
        """
        from governor.attribution.feedback import parse_feedback, record_feedback

        given = parse_feedback(ok, note, self._engine.policies.current.redactor, self._engine.clock.now())
        store = self._flushed_store()
        report, _ = find_run(store, _id_of(run_id))
        self._attribution.apply_verdict(report.task, report.id, record_feedback(store, report, given))
        return given

    def replay(
        self,
        run_id: str | os.PathLike[str],
        app: Any,
        *,
        set: Mapping[str, Any] | None = None,
        live: bool | Literal["models"] = False,
    ) -> Replay:
        """Run `app` again on a run's recorded results, with those in `set` changed by step id, and return what differs.

        `run_id` is as for `report`, or the path of an exported recording. For a plan's run, `app` is its operations.
        For an agent that is not wrapped, it is a function that takes no arguments and runs the agent.
        With `live=True`, calls that were not recorded are really made. With `live="models"`, every model call
        is, and no tool runs. Raises `GovernorError` if the run was not recorded with `capture: full`.
        """
        return self._replay_runner(run_id, app, set, live).run()

    async def areplay(
        self,
        run_id: str | os.PathLike[str],
        app: Any,
        *,
        set: Mapping[str, Any] | None = None,
        live: bool | Literal["models"] = False,
    ) -> Replay:
        """`replay` for async code. An async run is replayed on the caller's event loop."""
        return await (await ASYNC.blocking(self._replay_runner, run_id, app, set, live)).arun()

    def _replay_runner(
        self, run_id: str | os.PathLike[str], app: Any, changes: Mapping[str, Any] | None, live: Any
    ) -> ReplayRunner:
        from governor.replay.runner import ReplayRunner
        from governor.replay.saved_run import find_saved_run

        saved = find_saved_run(run_id, lambda: nullcontext(self._flushed_store()))
        return ReplayRunner(saved, lambda: app, changes, live=live, runtime=self._runtime)

    def _flushed_store(self) -> Store:
        scope = SCOPES.get().get(self._runtime)
        if scope is not None and scope.block is not None and scope.block._named:
            scope.block._join()  # Whoever has named a run may ask for it before its first step.
        self._engine.recorder.flush_records(force=True)
        return self._engine.store


def _id_of(run: str | RunBlock | RunReport) -> str:
    return run.id if isinstance(run, RunBlock | RunReport) else run


def _step_spec(input: Any, output: Any, idempotent: bool) -> StepSpec:
    return StepSpec(
        None if input is None else Contract(input), None if output is None else Contract(output), idempotent
    )
