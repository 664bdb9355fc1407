"""One try at a call. Other modules read it, and change it only through its methods."""

from __future__ import annotations

import copy
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from governor.adapter.calls import NOTHING, Call, ModelCall, Reply, RequestCall, StateCall, Upstream
from governor.adapter.context import StepHandle
from governor.adapter.mcp import McpResult
from governor.budget.estimates import Prompt
from governor.engine.interceptor import Interception
from governor.engine.invocation import Invocation
from governor.engine.lineage import EdgeQuery
from governor.engine.model_costs import cost_inputs
from governor.failures.classify import retry_after
from governor.failures.error_details import wrapped_by_library
from governor.failures.fault import Fault
from governor.records import Failure, StepStatus
from governor.telemetry.spans import StepSpan
from governor.telemetry.step_record import NO_CHARGE, Charge, StepRecord
from governor.util.drivers import SYNC, Driver
from governor.util.fingerprints import fingerprint
from governor.util.hashing import StateHasher
from governor.util.large_texts import LARGE_CHARACTERS
from governor.util.serialization import Payload

NODE_GRACE_SECONDS = 0.25
"""A node runs this far past the run's deadline, so that the call inside it is the one that times out."""
MIN_RECORDED_WAIT_MS = 5


@dataclass(slots=True)
class RetryState:
    """What decides whether an attempt can be made again without repeating an effect."""

    possible: bool
    """It, or a step around it, has a retry policy."""
    effects: dict[str, dict[str, str]] = field(default_factory=dict)
    """By tool and journal key, the steps inside this call's attempts that must not run again."""
    earlier_effects: dict[str, dict[str, str]] = field(default_factory=dict)
    """Those of earlier attempts that this one has not reached yet."""
    forbidden: bool = False


@dataclass(slots=True)
class SentRequest:
    """The request that a model call has made. Its facts replace those that the call gives of itself."""

    call: RequestCall
    prompt: Prompt
    admitted: bool = False
    reply: Reply | None = None
    error: BaseException | None = None


class Timer:
    __slots__ = (
        "_cpu_start",
        "_execute_start",
        "_start",
        "allowed",
        "cpu",
        "duration",
        "started",
        "stopped",
        "waited",
    )

    def __init__(self, started: float) -> None:
        self.started = started
        self._start, self._cpu_start = time.perf_counter(), time.process_time()
        self.duration = self.cpu = self.waited = 0.0
        self.stopped = False
        self.allowed: float | None = None
        """The timeout of the call itself."""

    def start_executing(self, allowed: float | None) -> None:
        self._execute_start, self.allowed = time.perf_counter(), allowed
        self.waited = self._execute_start - self._start

    @property
    def executing(self) -> float:
        return time.perf_counter() - self._execute_start

    @property
    def remaining(self) -> float | None:
        return None if self.allowed is None else self.allowed - self.executing

    def stop(self) -> None:
        self.stopped = True
        self.duration, self.cpu = time.perf_counter() - self._start, time.process_time() - self._cpu_start


class GuardChain:
    """`Guard`s in their order, listed by stage."""

    def __init__(self, guards: Iterable[Any]) -> None:
        self.all = list(guards)
        self.admitting = [each for each in self.all if each.admits]
        self.verifying = [each for each in self.all if each.verifies]
        self.settling = [each for each in self.all if each.settles]

    def without(self, skipped: Collection[str]) -> GuardChain:
        return GuardChain(
            each for each in self.all if not (each.id in skipped or each.waived_with in skipped)
        )

    def up_to(self, last: Any) -> GuardChain:
        return GuardChain(self.all[: self.all.index(last) + 1])


_NO_GUARDS = GuardChain(())


class Attempt(StepHandle):
    call: Call
    invocation: Invocation
    parent: Attempt | None
    span: StepSpan
    retry: RetryState
    guards = _NO_GUARDS
    """Those that it has reached."""
    skipped_guards: tuple[str, ...] = ()
    status: StepStatus = "cancelled"
    """It stays so if the pipeline itself is cancelled."""
    executed = embeds = False
    prompt: Prompt | None = None
    result: Any = NOTHING
    mcp_result: McpResult | None = None
    output: Payload | None = None
    reply: Reply | None = None
    request: SentRequest | None = None
    error: BaseException | None = None
    fault: Fault | None = None
    charge = NO_CHARGE
    would_refuse = False
    """In shadow mode: enforcement would have refused it."""
    last_child: str | None = None
    child_error: BaseException | None = None
    """The latest error that a step inside this one raised, and so has already recorded."""
    _cut_reply: tuple[str, Fault] | None = None

    def __init__(
        self,
        call: Call,
        invocation: Invocation,
        parent: Attempt | None,
        driver: Driver,
        previous: Attempt | None = None,
        replaces: Attempt | None = None,
    ) -> None:
        """`previous` is the last attempt at this call, and `replaces` the failed one that this is a fallback for."""
        self.call, self.invocation, self.parent, self.driver = call, invocation, parent, driver
        self.run = run = invocation.run
        self.policy = run.protocol.policy(call.kind, call.name, call.declared)
        self.replaces = replaces
        self.ancestors: tuple[Attempt, ...] = (parent, *parent.ancestors) if parent else ()
        self.retry = RetryState(self.policy.has_retries or (parent is not None and parent.retry.possible))
        if previous is not None:
            self.retry.effects = previous.retry.effects
            self.retry.earlier_effects = copy.deepcopy(previous.retry.effects)
        if isinstance(call, ModelCall):
            self.embeds = call.embeds
            self.prompt = previous.prompt if previous else call.measure_prompt(run.estimator)
        self.input = self._hash_input()
        self._start(previous)
        own, cause = call.on_start(self), previous or replaces
        self._in_conversation = own is None
        inherited = cause._sources if cause and (previous or call.kind == "tool") else None
        self._sources: Upstream = own or inherited or run.lineage.sources_of(call, self.prompt)

    def _start(self, previous: Attempt | None) -> None:
        call, parent, run, cause = self.call, self.parent, self.run, previous or self.replaces
        self.count: int = previous.count + 1 if previous else 1
        self.id, self._number = run.new_step_id(call.name)
        self.guard_state: dict[object, Any] = {}
        """What each guard keeps between its stages, such as a hold."""
        self.warnings: list[Fault] = []
        """Faults that leave the result standing."""
        self.failures: list[Failure] = []
        self.marks: list[str] = []
        self.children: list[str] = []
        starter = self.invocation.span_starter
        self.span = StepSpan(starter, call.kind, call.name, (parent or run).span, embeds=self.embeds)  # type: ignore[abstract]
        self._previous_id: str | None = (
            cause.id if cause else parent.last_child if parent else run.lineage.last_step
        )
        self.timer = Timer(run.engine.timestamp())

    def _hash_input(self) -> Payload:
        if self.prompt is not None:
            return self.prompt.payload
        call = self.call
        if isinstance(call, StateCall):
            return call.hash_input(self._hasher)
        return self._hasher.payload(call.args if call.arguments is None else call.arguments.sent)

    @property
    def _hasher(self) -> StateHasher:
        run = self.run  # A replay finds calls by their hashes too.
        return run.hasher.exact if run.interceptors or self.policy.compares_hashes else run.hasher

    # Reading

    @property
    def took_effect(self) -> bool:
        """Whether the call counts. One that paused will run again, and count then."""
        return self.executed and self.status != "interrupted"

    @property
    def succeeded(self) -> bool:
        return self.executed and self.status == "ok" and self.error is None

    def input_key(self) -> str:
        """The same for calls to one name with equal arguments, even ones that are recorded by type and size."""
        more = fingerprint(self.call.sent_args, self.input) if self.call.kind == "tool" else ""
        return f"{self.call.name} {self.input.hash}{more}"

    def value(self, expected_types: Collection[str] = ()) -> Any:
        """The data in its result, for a rule that expects one of these JSON types."""
        if self.result is NOTHING:
            return None
        return self.mcp_result.value(expected_types) if self.mcp_result else self.call.value(self.result)

    def values(self) -> list[Any]:
        """The data in its result, in each form that it has."""
        mcp = self.mcp_result
        return [mcp.unwrapped, mcp.content] if mcp and mcp.differs else [self.value()]

    def text(self) -> str:
        """Its result as a model would read it."""
        if self.result is NOTHING:
            return ""
        content = self.mcp_result and self.mcp_result.content
        return content if isinstance(content, str) else self.call.text(self.result)

    @property
    def max_wait(self) -> float:
        if self.run.protocol.shadow:
            return 0.0
        return max(0.0, min(self.policy.constraints.max_wait_seconds, self.run.seconds_left()))

    async def sleep(self, seconds: float) -> None:
        await self.driver.sleep(self.run.engine.clock, max(0.0, min(seconds, self.run.seconds_left())))

    def timeout_fault(self) -> Fault:
        own = self.policy.constraints.timeout_seconds
        if own is not None and (self.run.protocol.shadow or self.timer.allowed in (own, None)):
            return Fault("TIMEOUT", f"{self.call.name} gave no result within its timeout_seconds of {own:g}")
        return self.run.timeout_fault()

    # Changing

    def set_args(self, args: dict[str, Any]) -> None:
        self.call.set_args(args)
        self.input = self._hash_input()
        if "edited" not in self.marks:
            self.marks.append("edited")

    def skip_guards(self, ids: Iterable[str]) -> None:
        self.skipped_guards += tuple(ids)

    def set_guards(self, guards: GuardChain) -> None:
        self.guards = guards

    def start_executing(self) -> float | None:
        """Returns the call's timeout."""
        own, left = self.policy.constraints.timeout_seconds, self.run.seconds_left()
        is_node = self.call.kind == "node"
        if self.run.protocol.shadow:
            allowed = None
        # A sync node stays on its caller's thread unless it has a timeout of its own.
        elif left == float("inf") or (own is None and is_node and self.driver is SYNC):
            allowed = own
        else:
            left += NODE_GRACE_SECONDS if is_node else 0
            allowed = left if own is None else min(own, left)
        self.executed = True
        self.timer.start_executing(allowed)
        return allowed

    def split_off(self) -> Attempt:
        """Returns a copy that is the try so far. This object, which the running call refers to, is the next."""
        earlier = copy.copy(self)
        self._start(earlier)
        self.executed, self.request, self.charge, self.guards = False, None, NO_CHARGE, _NO_GUARDS
        return earlier

    def set_request(self, request: SentRequest) -> None:
        self.request = request

    def refuse_request(self, fault: Fault) -> bool:
        """As `fail`, for a call that has started, but has sent nothing."""
        self.executed = False
        self.executed = not self.fail(fault, "refused")
        return not self.executed

    def reject_result(self, fault: Fault) -> None:
        """As `fail`, for a result that no action may deliver."""
        if self.fail(fault):
            self.result = NOTHING

    def set_result(self, result: Any, mark: str | None = None, *, keep_status: bool = False) -> None:
        call, self.result = self.call, result
        self.mcp_result = call.mcp_result(result) if call.kind == "tool" else None
        if isinstance(call, StateCall):
            self.output = call.hash_output(self._hasher, result)
        else:
            self.output = self._hasher.payload(self.value())
            # Under `capture: full`, each record has all of its content.
            if self.output.size >= LARGE_CHARACTERS and not self.run.interceptors:
                self.run.hasher.texts.add_result(call.message_text(result) or "")
        if mark is not None:
            self.marks.append(mark)
        if not keep_status:
            self.status, self.fault = "ok", None
            if self.executed and isinstance(call, ModelCall):
                self.reply = call.parse_reply(result)

    def set_error(self, error: BaseException) -> None:
        if (inner := self.child_error) is not None and self.call.control_flow_status(inner) is not None:
            error = inner if inner in wrapped_by_library(error) else error
        call, self.error = self.call, error
        self.reply = call.reply_in(error) if isinstance(call, ModelCall) else None
        if (status := call.control_flow_status(error)) is not None:
            self.status = status
            return
        if self._cut_reply is not None and self._cut_reply[0] == self.last_child:
            self.fail(self._cut_reply[1])  # Some frameworks raise on a reply that is incomplete.
            return
        message = f"{call.name} raised {type(error).__name__}"
        self.fail(Fault(call.failure_code(error), message, str(error), True, retry_after=retry_after(error)))

    def set_status(self, status: StepStatus, fault: Fault | None = None) -> None:
        self.status, self.fault = status, fault or self.fault

    def set_intercepted(self, interception: Interception) -> None:
        if interception.outcome is not None and interception.outcome.error is None:
            self.set_result(interception.outcome.value)
        self.status, self.output = interception.status, self.output if interception.has_output else None
        self.marks.append(interception.mark)

    def use_driver(self, driver: Driver) -> None:
        """An observed call may be reported to have ended from sync or from async code."""
        self.driver = driver

    def set_charge(self, charge: Charge) -> None:
        self.charge = charge

    def fail(self, fault: Fault, status: StepStatus = "failed") -> bool:
        """Make `fault` the step's failure and return true. In shadow mode, a rule's fault is only a warning."""
        if self.run.protocol.shadow and not fault.native:
            # Under enforcement the first refusal would have been the only one.
            if not self.would_refuse:
                self.warnings.append(fault)
            self.would_refuse = self.would_refuse or not self.executed
            return False
        self.fault, self.status = fault, status
        if fault.native and self.call.unknown_tool_result is not None:
            self.result = self.call.unknown_tool_result
        return True

    def note_child_error(self, error: BaseException) -> None:
        self.child_error = error

    def note_cut_reply(self, step_id: str, fault: Fault) -> None:
        """The budget ran out during a reply inside it. `fault` is the cause of an error that comes next."""
        self._cut_reply = step_id, fault

    def forbid_enclosing_retries(self) -> None:
        """It has an effect that a retry of a step around it would repeat."""
        for outer in self.ancestors:
            outer.retry.forbidden = True

    def conclude(self, error: BaseException | None) -> None:
        """It is the call's last attempt, and `error` is what the caller gets."""
        call, lineage, self.concluded = self.call, self.run.lineage, True
        if error is not None and self.parent is not None:
            self.parent.note_child_error(error)
        if isinstance(call, ModelCall):
            if (requests := call.requests_in(self.result)) is not None:
                lineage.add_reply(self.id, *requests)
            sent = self.request.call.requested_calls() if self.request else ()
            if requested := sent or (() if call.has_reply_ids else call.requested_calls()):
                lineage.add_requested_calls(self.id, requested)
        elif self._in_conversation and self._sources.data and self.status != "interrupted":
            raised = error is not None or call.rejection is not None
            lineage.add_tool_result(
                self.id, call.call_id, self._sources.data[0], executed=self.executed, raised=raised
            )

    # Recording

    def to_record(self) -> StepRecord:
        """Ends the attempt."""
        call, parent, run, timer = self.call, self.parent, self.run, self.timer
        reply = (self.request and self.request.reply) or self.reply
        if parent is not None:
            parent.children.append(self.id)
            parent.last_child = self.id
        else:
            run.lineage.last_step = self.id
        edges = EdgeQuery(
            self.id,
            self._sources,
            [each._sources for each in self.ancestors],
            len(parent._sources.reads or ()) if parent else 0,
            tuple(self.children),
            self._previous_id,
            self.count > 1 or self.replaces is not None,
            self.concluded and self.status != "interrupted",
        )
        return StepRecord(
            run=run,
            id=self.id,
            name=call.name,
            kind=call.kind,
            status=self.status,
            number=self._number,
            attempt=self.count,
            parent=parent.id if parent else None,
            call_id=call.call_id,
            provider=call.provider if isinstance(call, ModelCall) else None,
            model=reply.model if reply else None,
            input=self.input,
            output=self.output,
            started=timer.started,
            duration=timer.duration,
            cpu=timer.cpu,
            memory_bytes=run.engine.recorder.memory_bytes(),
            charge=self.charge,
            failures=tuple(self.failures),
            marks=tuple(self.marks),
            metered=self._metered(),
            edges=edges.resolve,
            span=self.span,
            replaces=(self.replaces.id, self.replaces.span) if self.replaces else None,
            role=call.role or (parent.call.name if parent else ""),
            has_children=bool(self.children),
            origins=call.origins,
            definition=call.definition,
            read_only=self._read_only(),
            invocation_input=None if self.invocation.has_records else self._invocation_input(),
        )

    def _read_only(self) -> bool | None:
        hint = self.call.mcp_tool.hints.get("readOnlyHint") if self.call.mcp_tool else None
        if hint is None:
            return self.policy.read_only
        return self.run.protocol.config.is_read_only(self.call.name, hint)

    def _invocation_input(self) -> Payload | None:
        self.invocation.has_records = True
        outermost = (self, *self.ancestors)[-1]
        # What a resumed node is given may have been written by a model.
        is_new_input = outermost.call.kind == "node" and not self.invocation.info.resuming
        return outermost.input if is_new_input else None

    def _metered(self) -> dict[str, Any]:
        """What `audit` and `suggest` need beside the step's own fields. The keys are stored data."""
        source, waited = self.request or self, round(1000 * self.timer.waited)
        facts = {"waited_ms": waited} if waited >= MIN_RECORDED_WAIT_MS else {}
        if (tool := self.call.mcp_tool) is not None:
            facts |= tool.hints
        if (result := self.mcp_result) is not None:
            facts |= {"structured": result.differs, "wrapped": result.is_wrapped}
        if source.prompt is None or not isinstance(source.call, ModelCall):
            return facts
        return facts | cost_inputs(
            source.call, source.prompt, source.reply, source.error, joined=source is not self
        )
