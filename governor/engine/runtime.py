"""The engine's implementation of the interface that adapters use."""

from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

from governor.adapter import registry
from governor.adapter.calls import Call, RequestCall, StepSpec, StreamingCall
from governor.adapter.context import InvocationHandle, InvocationInfo, Scope, StopSignal
from governor.adapter.runtime import SCOPES, Continuation, Runtime
from governor.engine import requests, streaming
from governor.engine.attempt import Attempt
from governor.engine.budget_notice import budget_notice
from governor.engine.guards import GUARDS
from governor.engine.guards.base import Guard
from governor.engine.invocation import Invocation, follow_threads
from governor.engine.open_calls import OpenCall
from governor.engine.pipeline import Pipeline
from governor.engine.policy import CompiledProtocol
from governor.engine.policy_provider import unmatched_names
from governor.engine.recovery.forced_calls import run_forced_calls
from governor.engine.run import Run
from governor.engine.run_block import RunBlock
from governor.engine.run_manager import SANDBOX, RunManager
from governor.engine.streaming import SuspendedStep
from governor.errors import ProtocolError, ResumeConflict, RunStopped
from governor.records import Kind
from governor.util.drivers import ASYNC, SYNC, Driver, Outcome
from governor.util.serialization import fix_surrogates

NO_SCOPE = Scope()
FUNCTION_ATTRIBUTE = "__governed_function__"
"""On what `gov.function` returns, its `ToolFunction`."""


class ToolFunction(Protocol):
    """A function that `gov.function` has wrapped."""

    name: str
    runtime: Runtime
    declared: StepSpec

    def call_with(self, args: Mapping[str, Any]) -> Call: ...

    def rejected_call(self, request: OpenCall) -> Call | None: ...


class EngineRuntime(Runtime):
    tools: dict[str, Any]
    owner: object = None
    """Its `Governor`, through which it is pickled."""
    functions: dict[str, ToolFunction]

    def __init__(
        self,
        runs: RunManager,
        *,
        labels: Callable[[Any], Mapping[str, Any] | None] | None = None,
        guards: Sequence[type[Guard]] = GUARDS,
        http: bool = False,
    ) -> None:
        self.engine, self.runs, self.pipeline = runs.engine, runs, Pipeline(guards)
        self.labels_of, self.models, self.load_hooks = labels, {}, set()
        self.reads_config = labels is not None
        policies = self.engine.policies
        self.has_protocol = policies.current.exists
        self.may_pause = policies.live or (policies.current.asks_human and policies.current.enforces)
        self.may_get_answers = policies.live or policies.current.asks_human
        self.may_replace_model_calls = policies.live or policies.current.replaces_model_calls
        self.tools, self.functions, self.adapter_cache, self.sees_requests = {}, {}, {}, http
        if http:
            registry.install_request_hooks()
            follow_threads()

    def __deepcopy__(self, memo: object) -> "EngineRuntime":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.owner is None:
            raise TypeError("cannot pickle a runtime that belongs to no Governor")
        return getattr, (self.owner, "_runtime")

    def current_run(self) -> Run | None:
        invocation = SCOPES.get().get(self, NO_SCOPE).invocation
        return cast(Run, invocation.run) if invocation else None

    def is_in_run(self, scope: Scope) -> bool:
        return bool(scope.invocation or (scope.block and not scope.block._ended) or SANDBOX.get())

    def open_run(self, scope: Scope) -> Run | None:
        """The run that a step in this scope will be in, if that has started."""
        if sandbox := SANDBOX.get():
            return sandbox.run_for(self.engine)
        if scope.invocation is not None:
            return cast(Run, scope.invocation.run) if scope.invocation.is_open else None
        return cast(Run | None, scope.block._run) if self.is_in_run(scope) else None

    # Steps

    async def step(self, call: Call, driver: Driver) -> Outcome:
        scope = call.find_scope() or SCOPES.get().get(self, NO_SCOPE)
        if scope.invocation is not None:
            return await self._step_in(cast(Invocation, scope.invocation), call, scope, driver)
        invocation = self.invocation(call.invocation_info(), scope)
        await invocation.open(driver)
        try:
            outcome = await self._step_in(invocation, call, scope, driver)
        except BaseException as error:
            outcome = Outcome(error=error)
        return await self.finish(invocation, outcome, driver)

    async def _step_in(self, invocation: Invocation, call: Call, scope: Scope, driver: Driver) -> Outcome:
        if not invocation.is_open:
            try:
                await invocation.open(driver)
            except ResumeConflict as duplicate:
                return Outcome(error=call.conflict_error(duplicate))
        if (conflict := invocation.conflict) is not None:
            return Outcome(error=call.conflict_error(conflict))
        if invocation.is_too_late(scope.step):
            # A framework may not wait for its other calls once one has paused. This one is made on the resume.
            return Outcome(error=call.pause_error({}))
        nodes = invocation.run.protocol.config.nodes
        if call.alias is not None and call.alias in nodes and call.name not in nodes:
            call.name = call.alias
        if call.kind == "tool" and (function := self.functions.get(call.name)) is not None:
            call.declared = _with_function_spec(call, function.declared)
        parent = cast(Attempt | None, scope.step)
        if isinstance(call, RequestCall):
            for rejected in self._rejected_before(call, invocation.run):
                await self.pipeline.take_step(rejected, invocation, parent, driver)
            previous = requests.retried_by(call, invocation.run)
            outcome = await self.pipeline.take_step(call, invocation, parent, driver, previous=previous)
            requests.warn_of_ungoverned_tools(invocation.run, self.functions)
            return outcome
        if not invocation.has_steps:
            invocation.before_first_step(call, is_async=driver is ASYNC)
        return await self.pipeline.take_step(call, invocation, parent, driver)

    def _rejected_before(self, request: RequestCall, run: Run) -> Iterator[Call]:
        """The calls that `request` answers, and whose arguments kept them from their governed functions."""
        open_calls = run.lineage.open_calls
        for each in open_calls.to_functions(self.functions):
            if (rejected := self.functions[each.call.name].rejected_call(each)) is not None:
                answers = request.answered_calls(None)
                is_answered = any(
                    one.id == each.call.id if each.call.id else one[1:] == each.call[1:] for one in answers
                )
                if is_answered and open_calls.remove(each):
                    yield rejected

    def stream(self, call: StreamingCall) -> Iterator[Any]:
        call.streamed = True
        return streaming.stream(call, SuspendedStep(self.step(call, SYNC)))

    def astream(self, call: StreamingCall) -> AsyncGenerator[Any, None]:
        call.streamed = True
        return streaming.astream(call, SuspendedStep(self.step(call, ASYNC)))

    async def observe(self, call: Call, driver: Driver) -> SuspendedStep:
        await (suspended := SuspendedStep(self.step(call, driver))).resume(driver)
        if suspended.step is not None and call.kind == "model":
            requests.note_started(suspended.step)
        return suspended

    async def request(self, call: RequestCall, driver: Driver) -> Continuation | None:
        scope = SCOPES.get().get(self, NO_SCOPE)
        if scope.invocation is None and scope.block is not None and scope.block._ended:
            return None
        owner = await requests.find_owner(call, self, cast(Attempt | None, scope.step), driver)
        return await (
            requests.join(self.pipeline, owner, call, driver) if owner else self.observe(call, driver)
        )

    # Invocations

    def invocation(self, info: InvocationInfo, scope: Scope) -> Invocation:
        labels = {**scope.labels, **parse_labels(info.labels, "governor_labels")}
        if self.labels_of is not None and info.config is not None:
            # The application's own function overrides what a client may have put in the config.
            labels |= parse_labels(self.labels_of(info.config), "The result of Governor(labels=...)")
        invocation = Invocation(self, self.runs, info, scope._replace(labels=labels))
        if info.nodes and not (invocation.resumable or invocation.sandbox):
            self._check_nobody_is_asked(self.engine.policies.current, info.tools, info.nodes)
        return invocation

    async def drain(self, invocation: InvocationHandle, outcome: Outcome, driver: Driver) -> Outcome:
        assert isinstance(invocation, Invocation)
        # The agent may have ended before a model call could make the tool call that `call_tool` queued.
        if invocation.run.stored.forced_calls and outcome.error is None and invocation.interrupts is None:
            try:
                await run_forced_calls(invocation, None, driver, self.pipeline.take_step)
            except BaseException as error:
                outcome = Outcome(error=error)
        await invocation.drain(driver)
        return outcome

    async def finish(self, invocation: InvocationHandle, outcome: Outcome, driver: Driver) -> Outcome:
        assert isinstance(invocation, Invocation)
        outcome = await self.drain(invocation, outcome, driver)
        run, error = invocation.run, outcome.error
        if (questions := None if error is None else invocation.info.questions_in(error)) is not None:
            invocation.interrupts = questions
        await invocation.close(driver, error if questions is None else None)
        if (conflict := invocation.conflict) is not None and isinstance(error, Exception):
            return Outcome(error=conflict)
        signalled = isinstance(error, StopSignal) and error.run is run
        if run.stop is not None and (
            signalled or (not run.stop.finish and isinstance(error, Exception | None))
        ):
            # A plain error, which a graph around this one may handle like any other.
            stopped = RunStopped(StopSignal(run).failure, run.report())
            stopped.__cause__ = None if signalled else error
            if self.functions and invocation.block is not None:
                invocation.block._stops.append(stopped)
            return Outcome(error=stopped)
        return outcome

    async def cancel_waiting(self, info: InvocationInfo, driver: Driver) -> None:
        thread, runs = info.thread or "", self.runs
        open_runs = await driver.blocking(runs.open_runs, thread, resuming=False)
        if (run_id := open_runs.get(info.namespace)) is not None:
            await self.engine.client.atry_call(driver, runs.cancel_superseded, run_id, thread, info.namespace)

    def run_block(self, run_id: str | None = None, labels: Mapping[str, str] | None = None) -> RunBlock:
        return RunBlock(self, self.runs, run_id, labels or {})

    # What has been wrapped

    def add_tool(self, name: str, tool: Any) -> None:
        self.tools[name] = tool
        self.engine.policies.tools.add(name)

    def add_retriever(self, name: str) -> None:
        self.engine.policies.retrievers.add(name)

    def tool_call(self, info: InvocationInfo, name: str, args: Mapping[str, Any]) -> Call | None:
        calls = (adapter.tool_call(self, info, name, args) for adapter in registry.adapters_in_use())
        function = self.functions.get(name)
        return next(filter(None, calls), None) or (function.call_with(args) if function else None)

    def add_function(self, function: ToolFunction) -> None:
        self.functions[function.name] = function
        self.engine.policies.tools.add(function.name)

    def governs_function(self, function: Any, name: str) -> bool:
        found: ToolFunction | None = getattr(function, FUNCTION_ATTRIBUTE, None)
        return found is not None and (found.runtime, found.name) == (self, name)

    def add_graph(self, tools: Collection[str], nodes: Collection[str]) -> list[str]:
        policies = self.engine.policies
        policies.tools.update(tools)
        policies.nodes.update(nodes)
        known = {*tools, *self.tools, *self.functions}
        return list(unmatched_names(policies.current, known, nodes, policies.retrievers, "this graph"))

    def actions_for(self, kind: Kind, name: str) -> list[tuple[str, Any]]:
        protocol = self.engine.policies.current
        policy = protocol.policy(kind, name)
        specs = [policy.first_action(code) for code in (*policy.on_failure, *protocol.definitions)]
        found = [(each.action, each.target) for each in specs if each.action != "ask_human"]
        if kind == "model":
            found += [
                ("use_model", at.use_model) for cap in protocol.shared_caps for at in cap.at if at.use_model
            ]
        if policy.may_ask and self.engine.approver is None:
            found.append(("ask_human", None))
        return found if protocol.enforces else []

    def forbid_pause(self, scope: Scope, tools: Collection[str], nodes: Collection[str]) -> None:
        run = cast(Invocation, scope.invocation).run
        if not run.sandboxed:
            self._check_nobody_is_asked(run.protocol, tools, nodes)
            run.unpausable_steps.update([scope.step.id] if scope.step else ())

    def _check_nobody_is_asked(
        self, protocol: CompiledProtocol, tools: Collection[str], nodes: Collection[str]
    ) -> None:
        if protocol.asks_human and self.engine.approver is None:
            named = [*(("tool", name) for name in tools), *(("node", name) for name in sorted(nodes))]
            for kind, name in [*named, ("model", "A model call")]:
                if protocol.policy(kind, name).may_ask:
                    self.engine.policies.report_cannot_pause(name)
                    return

    def budget_notice(self, tools: Sequence[str]) -> str | None:
        return None if (run := self.current_run()) is None else budget_notice(run, tools)

    def warn_once(self, message: str) -> None:
        self.engine.warn_once(message)


def _with_function_spec(call: Call, declared: StepSpec) -> StepSpec:
    """A framework's tool with the name of a governed function takes that function's step, and so its options."""
    own = call.declared
    if call.is_function:
        return own
    return replace(
        own,
        input=own.input or declared.input,
        output=own.output or declared.output,
        idempotent=own.idempotent or declared.idempotent,
    )


def parse_labels(given: object, origin: str) -> dict[str, str]:
    """Values become text, so that the tenant 7 and the tenant "7" share one cap. `None` is no label."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ProtocolError(
            f'{origin} must be a mapping such as {{"tenant": "acme"}}, not {type(given).__name__}.'
        )
    present = ((str(name), str(value)) for name, value in given.items() if value is not None)
    return {fix_surrogates(name): fix_surrogates(value) for name, value in present}
