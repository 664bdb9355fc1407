"""One try at a call: all that the step path learns about it, until it is recorded as a `Step`."""

from __future__ import annotations

import copy
import time
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING, ModelCall, Reply
from governor.failures.fault import Fault
from governor.records import Cost, Failure, StepStatus
from governor.telemetry.spans import StepSpan
from governor.util.drivers import SYNC

if TYPE_CHECKING:
    from governor.adapter.calls import Call
    from governor.engine.guards.base import Guard
    from governor.engine.invocation import Invocation
    from governor.engine.run import Run
    from governor.util.drivers import Driver
    from governor.util.serialization import Payload

NODE_GRACE = 0.25
"""Seconds past the run's deadline, so that the call inside a node is the one that is cut and named."""


class Attempt:
    id: str
    call: Call
    run: Run
    invocation: Invocation
    span: StepSpan
    status: StepStatus = "cancelled"
    """Stays so if the path itself is cancelled."""
    executed = False
    concluded = False
    """It is the call's last."""
    parents_reads = memory_bytes = 0
    result: Any = NOTHING
    output: Payload | None = None
    error: BaseException | None = None
    fault: Fault | None = None
    reply: Reply | None = None
    cost = Cost()
    waived: tuple[str, ...] = ()
    """The guards that a person has lifted for this call."""
    last_child: str | None = None
    passed_on: BaseException | None = None
    """The latest error that a step inside this one raised, and so has recorded."""
    unrepeatable = False
    """Something inside it had an effect that a retry would have again."""
    would_refuse = False
    stood_in = False
    """Its stand-in paused the run, or left it."""
    duration = cpu = 0.0
    _allowed: float | None = None

    def __init__(
        self,
        call: Call,
        invocation: Invocation,
        parent: Attempt | None,
        driver: Driver,
        key: str | None,
        previous: Attempt | None,
    ) -> None:
        self.call, self.invocation, self.parent, self.driver = call, invocation, parent, driver
        self.key = key
        """Names the call across resumes, where there can be any."""
        self.run = run = invocation.run
        self.engine = invocation.engine
        self.rulebook = run.rulebook
        self.policy = run.rulebook.policy(call.kind, call.name, call.declared)
        self.ancestors: tuple[Attempt, ...] = (parent, *parent.ancestors) if parent else ()
        self.may_be_retried: bool = self.policy.retries or (parent is not None and parent.may_be_retried)
        """It, or a step around it, has a retry policy."""
        self.count: int = previous.count + 1 if previous else 1
        self.effects: dict[str, dict[str, str]] = previous.effects if previous else {}
        """By tool and journal key, the steps inside this call's attempts that must not run again."""
        self.effects_before = copy.deepcopy(self.effects) if previous else {}
        """Those of earlier attempts that this one has not yet come to."""
        led_by = previous or call.stands_for
        self.after = led_by.id if led_by else parent.last_child if parent else run.lineage.last
        """The step that it follows, which is its edge where it has no other."""
        self.follows_failure = led_by is not None
        self.input: Payload = call.input_payload(run)
        self.id, self.number = run.enter(call.name)
        self.guards: list[Guard] = []
        self.notices: list[Fault] = []
        """Failures that leave the result standing."""
        self.failures: list[Failure] = []
        self.marks: list[str] = []
        self.children: list[str] = []
        self.span = StepSpan(invocation.starter, call.kind, call.name, (parent or run).span)  # type: ignore[abstract]
        call.begun(self)
        self.started = time.time()
        self._began, self._cpu_began = time.perf_counter(), time.process_time()

    @property
    def idempotent(self) -> bool:
        entry = self.policy.entry
        return entry.idempotent if "idempotent" in entry.model_fields_set else self.call.declared.idempotent

    @property
    def took_effect(self) -> bool:
        """Whether the call counts. One that paused will run again, and count then."""
        return self.executed and self.status != "interrupted"

    @property
    def max_wait(self) -> float:
        if self.rulebook.shadow:
            return 0.0
        return max(0.0, min(self.policy.entry.constraints.max_wait_seconds, self.run.seconds_left()))

    async def sleep(self, seconds: float) -> None:
        await self.driver.sleep(self.engine.clock, max(0.0, min(seconds, self.run.seconds_left())))

    def begin(self) -> float | None:
        """Start the clock on the call itself, and return the seconds after which to give it up."""
        self.executed = True
        self._executing = time.perf_counter()
        if self.rulebook.shadow:
            return None
        own, left = self.policy.entry.constraints.timeout_seconds, self.run.seconds_left()
        left += NODE_GRACE if self.call.kind == "node" else 0
        # A sync node stays on its caller's thread unless it has a timeout of its own.
        if left == float("inf") or (own is None and self.call.kind == "node" and self.driver is SYNC):
            self._allowed = own
        else:
            self._allowed = left if own is None else min(own, left)
        return self._allowed

    @property
    def seconds_admitting(self) -> float:
        return self._executing - self._began if self.executed else 0.0

    @property
    def seconds_executing(self) -> float:
        return time.perf_counter() - self._executing

    @property
    def seconds_allowed(self) -> float | None:
        """What is left of the time that `begin` gave."""
        return None if self._allowed is None else self._allowed - self.seconds_executing

    def overdue(self) -> Fault:
        own = self.policy.entry.constraints.timeout_seconds
        if own is not None and (self.rulebook.shadow or self._allowed in (own, None)):
            return Fault("TIMEOUT", f"{self.call.name} gave no result within its timeout_seconds of {own:g}")
        return self.run.overdue()

    def returned(self, result: Any) -> None:
        self.status, self.result = "ok", result
        self.output = self.call.output_payload(self.run, result)
        if isinstance(self.call, ModelCall) and self.executed:
            self.reply = self.call.reply(result)

    def breach(self, fault: Fault) -> bool:
        """Make `fault` the step's failure and return true; in shadow mode, only note one of the protocol's."""
        if self.rulebook.shadow and not fault.native:
            # Under enforcement the first refusal would have been the only one.
            if not self.would_refuse:
                self.notices.append(fault)
            self.would_refuse = self.would_refuse or not self.executed
            return False
        self.fault, self.status = fault, "failed"
        return True

    def stop_watch(self) -> None:
        self.duration = time.perf_counter() - self._began
        self.cpu = time.process_time() - self._cpu_began
