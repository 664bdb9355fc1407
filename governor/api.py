"""`Governor`, the one object that an application needs. Adapters are imported only when they are used."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from governor.adapter.calls import Declared
from governor.attribution.diagnosis import diagnose
from governor.clock import Clock
from governor.contracts import Contract
from governor.engine.engine import Engine
from governor.engine.labels import as_labels
from governor.engine.run_block import RunBlock
from governor.engine.scope import SCOPES
from governor.errors import ProtocolError
from governor.health import ToolVerdict
from governor.protocol import Protocol, load
from governor.records import Diagnosis, RunReport
from governor.registry.sources import PushedVersions, WatchedFile
from governor.replay.result import Replay
from governor.stores import Store, open_store
from governor.stores.lookup import find_run
from governor.util.drivers import ASYNC, SYNC, run_sync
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

    from governor.health.check_tools import Probes
    from governor_langchain.plans.planner import Planner

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Governor:
    """Holds agents to a protocol, and records their runs.

    `protocol` is a file, its content as a dict, or a `Protocol`. Without it, runs are only recorded.
    `watch` follows the file: each run is held to what it said when that run began.
    `store` is a URL or a redis-py client, by default `GOVERNOR_STORE` or else `.governor/governor.db`.
    `labels` gives a run's labels from the config that it was invoked with.
    `clock` is for tests: see `governor.testing.FakeClock`.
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
        clock: Clock | None = None,
    ) -> None:
        if labels is not None and not callable(labels):
            raise ProtocolError(
                "labels must be a function of the config. For fixed labels, use gov.run(name=value)."
            )
        clock = clock or Clock()
        self._engine = Engine(
            WatchedFile(protocol) if watch else _fixed_or_pushed(protocol),
            open_store(store, clock=clock),
            clock=clock,
            tracer_provider=tracer_provider,
            meter_provider=meter_provider,
            labels=labels,
        )

    @classmethod
    def from_store(
        cls,
        task: str,
        *,
        store: str | Redis | RedisCluster | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        labels: Callable[[RunnableConfig], Mapping[str, Any] | None] | None = None,
        clock: Clock | None = None,
    ) -> Self:
        """A Governor that follows the versions which `governor protocol push` keeps for `task`."""
        pushed: Any = PushedVersions(task)
        return cls(
            pushed,
            store=store,
            tracer_provider=tracer_provider,
            meter_provider=meter_provider,
            labels=labels,
            clock=clock,
        )

    # Governing

    def wrap(self, target: T, /) -> T:
        """A governed graph, AgentExecutor, Runnable, chat model, tool or list of tools. The original is untouched."""
        from governor_langchain.wrap.dispatch import wrap

        governed: T = wrap(self._engine, target)
        return governed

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
        """Govern one node. `input` and `output` are contracts on its state and on the update that it returns."""
        from governor_langchain.wrap.dispatch import node

        declared = _declared(input, output, False)

        def decorate(function: Any) -> Any:
            return node(self._engine, function, name, declared)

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
        """Make a governed tool of a function or a tool. Only an `idempotent` one is retried under a glob."""
        from governor_langchain.wrap.dispatch import tool

        declared = _declared(input, output, idempotent)

        def decorate(function: Any) -> BaseTool:
            return tool(self._engine, function, declared)

        return decorate if function is None else decorate(function)

    def middleware(self) -> AgentMiddleware[Any, Any]:
        """Governs the model and tool calls of a `create_agent` agent. List it last."""
        from governor_langchain.middleware import GovernorMiddleware

        return GovernorMiddleware(self._engine)

    def agent(
        self, model: str | BaseChatModel, tools: Sequence[Any] = (), **options: Any
    ) -> CompiledStateGraph[Any, Any, Any, Any]:
        """A governed agent that tells its model what it has left. `options` are those of `create_agent`."""
        from governor_langchain.agent import agent

        graph: CompiledStateGraph[Any, Any, Any, Any] = agent(self._engine, model, tools, options)
        return graph

    def amendment_tool(self) -> BaseTool:
        """A tool with which an agent can ask a person to change a limit. Asking changes nothing."""
        from governor_langchain.amendment_tool import amendment_tool

        return amendment_tool(self._engine)

    def run(self, /, *, id: str | None = None, **labels: Any) -> RunBlock:
        """One run around all that happens in a `with` or `async with` block. Keywords are its labels."""
        import governor_langchain.callbacks.observer  # noqa: F401  Calls made straight from the block are metered too.

        run_id = None if id is None else fix_surrogates(str(id))
        if run_id is not None and run_id.strip() in ("", "last"):
            raise ProtocolError(f"A run cannot have the id {run_id!r}. Choose another, or leave id out.")
        return RunBlock(self._engine, run_id, as_labels(labels, "gov.run"))

    def check_tools(
        self,
        tools: Sequence[Any] | Callable[[], Any],
        *,
        probes: Probes | None = None,
        every: float = 30.0,
        timeout: float = 10.0,
    ) -> dict[str, ToolVerdict]:
        """By name, how each tool compares with its pin and whether it is healthy. The first sight pins it.

        `tools` may be a function that lists them. It and the `probes` (by name, a function or sample arguments)
        run now, and again before a tool is used once their result is `every` seconds old.
        """
        from governor_langchain.tool_checks import check_tools

        return run_sync(check_tools(self._engine, tools, probes, every, timeout, SYNC))

    async def acheck_tools(
        self,
        tools: Sequence[Any] | Callable[[], Any],
        *,
        probes: Probes | None = None,
        every: float = 30.0,
        timeout: float = 10.0,
    ) -> dict[str, ToolVerdict]:
        """`check_tools` for async code. Async probes run on the caller's event loop."""
        from governor_langchain.tool_checks import check_tools

        return await check_tools(self._engine, tools, probes, every, timeout, ASYNC)

    # Planning

    def planner(self, model: str | BaseChatModel, operations: Sequence[Any]) -> Planner:
        """Has `model` write plans over `operations`, which are `AtomicOperation`s or tools."""
        from governor_langchain.plans.planner import Planner

        return Planner(self._engine, model, operations)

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
        """Check a plan and run it, and give its outputs by name.

        `{memory.key}` is read from `memory`, under `namespace`. `resume` is the id of a run to go on with,
        `answer` a person's decision for it, and `rerun` the steps of unknown outcome that may run again.
        """
        from governor_langchain.plans.execution import execute

        return run_sync(
            execute(
                self._engine,
                SYNC,
                dot,
                operations,
                inputs,
                memory=memory,
                namespace=namespace,
                resume=resume,
                answer=answer,
                rerun=rerun,
            )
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
        from governor_langchain.plans.execution import execute

        return await execute(
            self._engine,
            ASYNC,
            dot,
            operations,
            inputs,
            memory=memory,
            namespace=namespace,
            resume=resume,
            answer=answer,
            rerun=rerun,
        )

    def abandon(self, run_id: str, operations: Sequence[Any], *, answer: Any = None) -> RunReport:
        """Give up a plan that did not complete: undo its finished steps, the last one first."""
        from governor_langchain.plans.undoing import abandon

        return run_sync(abandon(self._engine, SYNC, run_id, operations, answer=answer))

    async def aabandon(self, run_id: str, operations: Sequence[Any], *, answer: Any = None) -> RunReport:
        from governor_langchain.plans.undoing import abandon

        return await abandon(self._engine, ASYNC, run_id, operations, answer=answer)

    # Reading

    def runs(self, limit: int = 20) -> list[RunReport]:
        """The newest runs in the store, newest first."""
        store = self._flushed()
        reports = (store.report(summary.id) for summary in store.summaries(limit))
        return [report for report in reports if report is not None]

    def report(self, run_id: str) -> RunReport:
        return find_run(self._flushed(), run_id)[0]

    def why(
        self, run_id: str, step: str | None = None, *, judge: str | BaseChatModel | None = None
    ) -> Diagnosis:
        """Where a run first went wrong, upstream of `step`. `run_id` may also be a span's id.

        `judge` is a chat model, or its name, that reads the steps and adds an opinion.
        """
        report, span_step = find_run(self._flushed(), run_id)
        diagnosis = diagnose(report, step or span_step)
        if judge is None:
            return diagnosis
        from governor_langchain.llm import judged

        return judged(diagnosis, report, step or span_step, judge)

    def replay(
        self, run_id: str, app: Any, *, set: Mapping[str, Any] | None = None, live: bool = False
    ) -> Replay:
        """Run `app` again on a run's recorded results, with those in `set` changed, by step id.

        For a plan's run, `app` is its operations.
        While it lasts it intercepts every LangChain call in the process, so keep it out of a live server.
        """
        from governor_langchain.replay.player import replay

        store = self._flushed()
        return replay(
            store, find_run(store, run_id)[0], lambda: app, set or {}, live=live, engine=self._engine
        )

    def close(self) -> None:
        """Deliver what is still buffered. This also happens when the interpreter exits."""
        self._engine.close()

    def _flushed(self) -> Store:
        if (scope := SCOPES.get().get(self._engine)) is not None and scope.block is not None:
            scope.block._begin_if_named()
        self._engine.recorder.flush_records(insist=True)
        return self._engine.store


def _fixed_or_pushed(protocol: Any) -> Protocol | PushedVersions | None:
    return protocol if protocol is None or isinstance(protocol, PushedVersions) else load(protocol)


def _declared(input: Any, output: Any, idempotent: bool) -> Declared:
    return Declared(
        None if input is None else Contract(input), None if output is None else Contract(output), idempotent
    )
