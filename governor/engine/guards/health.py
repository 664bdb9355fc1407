"""Guards against tools that are down, have changed, or are failing or slow."""

from governor.adapter.calls import ModelCall
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard
from governor.engine.guards.breakers import Circuit, CircuitBreakerGuard
from governor.engine.policy import RECOVERING_ACTIONS, Policy
from governor.engine.run import Run
from governor.failures.classify import is_client_error
from governor.failures.fault import Fault
from governor.health.circuit_breaker import BreakerState
from governor.health.probes import PROBING
from governor.health.slo import SloWindow
from governor.stores.keys import make_key

TOOL_FAILURE_CODES = ("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED", "EXECUTION_ERROR", "OUTPUT_INVALID")
MAX_REASONS = 5


def is_hidden(run: Run, tool: str) -> bool:
    """Whether a model should not be offered a tool. One that is down but has a fallback is still of use."""
    policy = run.protocol.policy("tool", tool)
    if run.engine.health.outage(tool, has_breaker=policy.config.circuit_breaker is not None) is None:
        return False
    rule = policy.on_failure.get("TOOL_UNAVAILABLE")
    return rule is None or rule.fallback_action not in RECOVERING_ACTIONS


def _is_governed_tool(policy: Policy) -> bool:
    return policy.kind == "tool" and policy.protocol.exists


def _tool_failed(attempt: Attempt) -> bool | None:
    """`None` where the attempt says nothing about the tool: it did not run or end, or its caller was at fault."""
    if not attempt.executed or attempt.would_refuse or attempt.status not in ("ok", "failed"):
        return None
    if attempt.error is not None and (is_client_error(attempt.error) or attempt.call.schema_violation()):
        return None
    # In shadow mode a rule's fault is only a warning.
    faults = [attempt.fault] if attempt.fault else attempt.warnings if attempt.run.protocol.shadow else []
    if any(fault.code in TOOL_FAILURE_CODES and not fault.advisory for fault in faults):
        return True
    return False if attempt.succeeded else None


def _unavailable(tool: str, reason: str, retry_after: float | None = None) -> Fault:
    when = "later" if retry_after is None else f"in {retry_after:.3g} seconds"
    message = f"{tool} is unavailable: {reason}. Go on without it, or try it {when}"
    return Fault("TOOL_UNAVAILABLE", message, retry_after=retry_after)


class RequireHealthyProbe(Guard):
    id = "Probed"
    applies = staticmethod(_is_governed_tool)

    async def admit(self, attempt: Attempt) -> None:
        health = attempt.run.engine.health
        if not PROBING.get():
            # An observed call is admitted by a sync callback, perhaps on the loop that a probe needs.
            await health.refresh(lambda: () if attempt.call.observed else (self.name,), attempt.driver)
            if not health.is_idle and (reason := health.probe_failure(self.name)):
                raise _unavailable(self.name, reason)

    async def settle(self, attempt: Attempt) -> None:
        health = attempt.run.engine.health
        if not health.is_idle and (failed := _tool_failed(attempt)) is not None:
            await health.note_call(self.name, attempt.driver, failed=failed)


class RequirePinnedDefinition(Guard):
    id = "Pinned"
    applies = staticmethod(_is_governed_tool)

    async def admit(self, attempt: Attempt) -> None:
        call, run = attempt.call, attempt.run
        drift = await run.engine.health.drift(self.name, call.definition, attempt.driver, remote=call.remote)
        if drift is not None:
            reasons, fix = "; ".join(drift.reasons[:MAX_REASONS]), drift.hint(run.task, self.name)
            raise Fault("TOOL_DRIFTED", f"{self.name} has changed: {reasons}. Go on without it. {fix}")


class ToolBreaker(CircuitBreakerGuard):
    id, setting = "CircuitBreaker", "{entry}.circuit_breaker"

    def circuit(self, attempt: Attempt) -> Circuit:
        assert self.config.circuit_breaker is not None
        health = attempt.run.engine.health
        return Circuit(self.name, self.config.circuit_breaker, health.breakers, make_key("trial", self.name))

    def failed(self, attempt: Attempt) -> bool | None:
        return _tool_failed(attempt)

    def refusal(self, reason: str, retry_after: float | None = None) -> Fault:
        return _unavailable(self.name, reason, retry_after)

    def note_state(self, attempt: Attempt, state: BreakerState | None) -> None:
        attempt.run.engine.health.note_breaker(self.name, state)


class TrackServiceLevel(Guard):
    """It comes after the guards that wait, so that it times only the tool."""

    id, setting = "ServiceLevel", "{entry}.slo"

    async def admit(self, attempt: Attempt) -> None:
        attempt.guard_state[self] = attempt.run.engine.clock.now(), None

    def verify(self, attempt: Attempt) -> None:
        attempt.guard_state[self] = attempt.guard_state[self][0], attempt.run.engine.clock.now()

    async def settle(self, attempt: Attempt) -> None:
        engine, slo = attempt.run.engine, self.config.slo
        if slo is None or (failed := _tool_failed(attempt)) is None:
            return
        started, ended = attempt.guard_state[self]
        now = ended or engine.clock.now()
        elapsed_ms = (now - started) * 1000

        def add(old: SloWindow | None) -> SloWindow:
            return (old or SloWindow()).with_call(slo, now, milliseconds=elapsed_ms, failed=failed)

        updated = await engine.client.atry_call(attempt.driver, engine.health.windows.update, self.name, add)
        old, new = updated or (None, None)
        if old and new and new.told_at not in (None, old.told_at):
            message = f"{self.name} is outside its slo: {'; '.join(new.breaches.values())}"
            attempt.warnings.append(Fault("SLO_BREACHED", message))


class HideUnavailableTools(Guard):
    """Leaves the tools that are down out of a model's request."""

    id = "Withholding"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model" and policy.protocol.enforces

    async def admit(self, attempt: Attempt) -> None:
        call, run, health = attempt.call, attempt.run, attempt.run.engine.health
        if isinstance(call, ModelCall) and not PROBING.get():
            await health.refresh(call.optional_tools, attempt.driver)
            candidates = () if health.is_idle else call.optional_tools()
            call.hidden_tools = [name for name in candidates if is_hidden(run, name)]
