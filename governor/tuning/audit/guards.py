"""The engine's own guards and conditions, wrapped so that they leave undecided what a recording cannot decide.

A new guard is audited with no change here. Add it to `_TIMED` if it reads the clock.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from governor.contracts.conditions import ACTION_VARIABLES, Condition
from governor.engine import approvals
from governor.engine.attempt import Attempt
from governor.engine.condition_context import ConditionContext
from governor.engine.guards import GUARDS
from governor.engine.guards.base import Guard
from governor.engine.policy import CompiledProtocol
from governor.failures.fault import Fault
from governor.protocol import Protocol
from governor.tuning.audit.calls import RecordedCall, RecordedModelCall
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.audit.unknown_facts import (
    GROUNDING,
    SPENT,
    STATE,
    Fact,
    keys_read,
    may_change_state,
    missing_data_in,
    written_by,
)
from governor.tuning.history.model import PastStep
from governor.util.serialization import maybe_parse_json
from governor.util.text_index import TextIndex, flatten_text, json_leaves

THREAD_STATE_GUARDS = ("Listening", "ReportedError", "Remembering", "Consequences")
"""The guards that update a thread's state."""
_TIMED = ("RateLimit", "Concurrency", "CircuitBreaker", "ServiceLevel")
_SETTING_BY_CODE = {
    "TIMEOUT": "{entry}.constraints.timeout_seconds",
    "RUN_TIMEOUT": "execution.timeout_seconds",
    "PRICE_UNKNOWN": "budget.prices",
    "BUDGET_LOW": "budget.warn_at",
    "SLO_BREACHED": "{entry}.slo",
}


def entry_path(call: RecordedCall) -> str:
    return "llm" if call.kind == "model" else f"{call.kind}s.{call.name}"


def setting_for(key: str, call: RecordedCall) -> str:
    """Where the protocol sets the rule of a guard's id or of a failure code."""
    setting = _setting_of_guard(key) or _SETTING_BY_CODE.get(key)
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    return (setting or f"{{entry}}.{snake_case}").format(entry=entry_path(call))


def _setting_of_guard(guard_id: str) -> str:
    return next((guard.setting for guard in GUARDS if guard.id == guard_id), "")


def setting_of_fault(fault: Fault, call: RecordedCall) -> str:
    policy = call.attempt.policy
    if fault.setting:
        return fault.setting
    if fault.guard == "AllowedInState":
        return _setting_of_guard(fault.guard).replace("*", call.began_in)
    if fault.code == "OUTPUT_CLAMPED" and isinstance(call, RecordedModelCall):
        longest = policy.protocol.config.budget.allocations.llm.max_output_tokens
        return "budget.allocations.llm.max_output_tokens" if call.clamp == longest else "budget"
    by_guard = _setting_of_guard(fault.guard) or fault.code not in _SETTING_BY_CODE
    return setting_for(fault.guard if by_guard else fault.code, call)


class AuditedProtocol(CompiledProtocol):
    def __init__(self, protocol: Protocol) -> None:
        super().__init__(protocol)
        self.conditions = {source: AuditedCondition(source, ACTION_VARIABLES) for source in self.conditions}

    def thread_facts(self) -> list[Fact]:
        """All that its rules can read of a thread's past."""
        facts = [GROUNDING, *(("succeeded", name) for name in self.prerequisites)]
        for source, condition in self.conditions.items():
            for variable in condition.names & {"results", "vars"}:
                facts += [(variable, key) for key in keys_read(source, variable) or [""]]
        return facts


class AuditedCondition(Condition):
    def value(self, context: Mapping[str, Any]) -> Any:
        call = cast(RecordedCall, cast(ConditionContext, context).attempt.call)
        if missing := missing_data_in(self.source, self.names, call.simulation.unknown_facts_for(call)):
            raise Undecidable(missing)
        if "labels" in self.names and not call.simulation.timed:
            keys = keys_read(self.source, "labels")
            if keys is None or not keys <= call.simulation.past_run.labels.keys():
                raise Undecidable(MissingData.LABELS)
        return super().value(context)


def audited_guards() -> list[type[Guard]]:
    return [type(guard.__name__, (AuditedGuard, guard), {}) for guard in GUARDS]


class AuditedGuard(Guard):
    """Comes before a guard in the bases of its subclass."""

    def __init_subclass__(cls) -> None:
        guard: Any = cls.__bases__[1]
        cls.admits, cls.verifies, cls.settles = guard.admits, guard.verifies, guard.settles

    def _is_active(self, attempt: Attempt, call: RecordedCall) -> bool:
        """Not if it could not decide whether to admit the call, since then it holds nothing."""
        return (call.only is None or self.id in call.only) and (self, "undecided") not in attempt.guard_state

    async def admit(self, attempt: Attempt) -> None:
        if not self._is_active(attempt, call := cast(RecordedCall, attempt.call)):
            return
        with self._catch_undecidable(attempt, call):
            if missing := _missing_before_admit(self.id, call):
                raise Undecidable(missing)
            try:
                await super().admit(attempt)
            except Fault as fault:
                if missing := _missing_behind_refusal(fault, self.id, call):
                    raise Undecidable(missing) from None
                raise
            simulation = call.simulation
            if self.id == "ModelSpending" and not cast(RecordedModelCall, call).exact:
                simulation.undecided(_budgets(attempt, held=True), MissingData.HOLD)
            elif self.id == "Repeats" and any(
                _is_same_call(call, each) for each in simulation.parallel_calls(call.step)
            ):
                simulation.undecided([setting_for(self.id, call)], MissingData.PARALLEL)

    def verify(self, attempt: Attempt) -> None:
        if self._is_active(attempt, call := cast(RecordedCall, attempt.call)):
            with self._catch_undecidable(attempt, call):
                super().verify(attempt)
            if self.id == "ReportedError" and _may_hide_an_error(call):
                call.simulation.undecided([setting_for(self.id, call)], MissingData.UNMARKED)

    async def settle(self, attempt: Attempt) -> None:
        if self._is_active(attempt, call := cast(RecordedCall, attempt.call)):
            with self._catch_undecidable(attempt, call):
                if self.id == "Remembering":
                    _update_unknown_facts(attempt, call)
                await super().settle(attempt)

    @contextmanager
    def _catch_undecidable(self, attempt: Attempt, call: RecordedCall) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            fault.guard = self.id
            raise
        except Undecidable as undecidable:
            if not attempt.executed:
                attempt.guard_state[self, "undecided"] = True
            _mark_undecided(self.id, attempt, call, undecidable.missing)


def _update_unknown_facts(attempt: Attempt, call: RecordedCall) -> None:
    thread, facts = call.simulation.thread, written_by(attempt.policy)
    if call.result_unknown is not None:
        thread.mark_unknown(facts, call.result_unknown)
    elif attempt.succeeded:
        for fact in facts:
            thread.unknown_facts.pop(fact, None)
        same_tool = (each for each in call.simulation.parallel_calls(call.step) if each.name == call.name)
        if any(each.output_hash != call.step.output_hash for each in same_tool):
            thread.mark_unknown(
                facts[1:], MissingData.PARALLEL
            )  # The result that stays is that of the last to end.


def _mark_undecided(guard: str, attempt: Attempt, call: RecordedCall, missing: MissingData) -> None:
    simulation, policy = call.simulation, attempt.policy
    if guard in ("Listening", "Remembering"):  # These decide nothing themselves.
        simulation.thread.mark_unknown([GROUNDING, ("results", call.name)], missing)
    elif guard == "ModelSpending":
        simulation.unknown_facts[SPENT] = missing
        simulation.undecided(_budgets(attempt), missing)
    elif missing is MissingData.SCHEMA:
        simulation.undecided(["each tool's own schema"], missing)
    elif guard == "Consequences":
        rules = [f"rules[{number}]" for number, _ in policy.rules]
        simulation.undecided([setting_for(guard, call), *rules] if policy.config.sets else rules, missing)
    else:
        simulation.undecided([setting_for(guard, call)], missing)
    if attempt.executed and guard != "Remembering":
        call.result_unknown = missing
        if may_change_state(policy):
            simulation.unknown_facts[STATE] = missing


def _missing_before_admit(guard: str, call: RecordedCall) -> MissingData | None:
    """What a guard would need, and would not notice the lack of."""
    if guard in _TIMED:
        return None if call.simulation.timed else MissingData.TIMES
    if guard == "ModelSpending" and isinstance(call, RecordedModelCall):
        return None if call.exact or call.usage else MissingData.USAGE
    if guard == "AllowedInState":
        return call.simulation.unknown_facts_for(call).get(STATE)
    if guard == "After":
        unknown_facts, known = call.simulation.unknown_facts_for(call), call.simulation.thread.state.succeeded
        missing_by_name = {
            name: unknown_facts.get(("succeeded", name)) for name in call.attempt.policy.constraints.after
        }
        if all(missing or name in known for name, missing in missing_by_name.items()):
            return next(filter(None, missing_by_name.values()), None)
    return None


def _missing_behind_refusal(fault: Fault, guard: str, call: RecordedCall) -> MissingData | None:
    """What a refusal may be due to, rather than to what the agent did."""
    if fault.code == approvals.APPROVAL_NEEDED:
        return MissingData.APPROVAL
    if fault.code == "PRICE_UNKNOWN" and not cast(RecordedModelCall, call).exact:
        return MissingData.PRICE
    if guard != "Grounded":
        return None
    parallel = TextIndex(
        flatten_text(maybe_parse_json(each.text)) for each in call.simulation.parallel_calls(call.step)
    )
    if any(parallel.find(value) for value in json_leaves(call.args)):
        return MissingData.PARALLEL
    return call.simulation.thread.unknown_facts.get(GROUNDING)


def _may_hide_an_error(call: RecordedCall) -> bool:
    """Whether a result could be an error that nothing marks, under a protocol to which that would matter."""
    policy, code = call.attempt.policy, "EXECUTION_ERROR"
    entry, protocol = policy.config, policy.protocol
    if not call.step.unmarked or entry.error_when is not None:
        return False
    judged = (
        policy.output or entry.constraints.ensures or entry.sets or policy.rules or may_change_state(policy)
    )
    awaited = call.name in protocol.prerequisites or protocol.reads_result_of(call.name)
    handled = code in policy.on_failure or protocol.handles(code, raised=False)
    return bool(judged or awaited or handled) and isinstance(maybe_parse_json(call.step.result), str)


def _is_same_call(call: RecordedCall, other: PastStep) -> bool:
    return (other.name, other.input_hash) == (call.name, call.step.input_hash)


def _budgets(attempt: Attempt, *, held: bool = False) -> list[str]:
    """The limits on what a model call spends, or only those that it is held against."""
    caps, pool = attempt.policy.caps, attempt.run.protocol.config.budget.allocations.llm
    keys = ("max_per_call",) if held else ("max_per_call", "max_output_tokens")
    own = [f"budget.allocations.llm.{key}" for key in keys if getattr(pool, key) is not None]
    return [*dict.fromkeys(cap.setting for cap in (*caps.per_run, *caps.shared)), *own]
