"""Wraps the engine's guards and conditions, so that a rule which needs unrecorded data is left undecided.

A new guard is audited with no change here. Add it to `_TIMED_GUARDS` if it reads the clock.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from governor.contracts.conditions import ACTION_VARIABLES, Condition, all_keys_read
from governor.engine import approvals, taint
from governor.engine.attempt import Attempt
from governor.engine.condition_context import ConditionContext
from governor.engine.guards import GUARDS, call_limits, conditions, contracts, permissions
from governor.engine.guards.base import Guard
from governor.engine.guards.breakers import CircuitBreakerGuard
from governor.engine.guards.content import DenyContent, TrackContentSources, describe
from governor.engine.guards.grounded import GroundedArguments
from governor.engine.guards.health import TrackServiceLevel
from governor.engine.guards.history import CallOrder, TrackMessages, TrackResults
from governor.engine.guards.model_budget import ModelBudget
from governor.engine.guards.rate_limits import ConcurrencyLimit, RateLimitGuard
from governor.engine.guards.taint import TrackTaint
from governor.engine.policy import CompiledProtocol
from governor.failures.fault import Fault
from governor.protocol import Protocol
from governor.protocol.scalars import CONTENT_KINDS
from governor.tuning.audit.calls import RecordedCall, RecordedModelCall
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.audit.unknown_facts import (
    GROUNDING,
    SPENT,
    STATE,
    TAINT,
    Fact,
    facts_set_by,
    may_change_state,
)
from governor.tuning.history.model import UNKNOWN
from governor.util.serialization import maybe_parse_json
from governor.util.text_index import TextIndex, flatten_text, json_leaves

_THREAD_STATE_GUARDS = (
    TrackTaint,
    TrackMessages,
    contracts.RejectErrorResult,
    TrackResults,
    conditions.ApplyEffects,
)
_TIMED_GUARDS = (RateLimitGuard, ConcurrencyLimit, CircuitBreakerGuard, TrackServiceLevel)


class AuditedProtocol(CompiledProtocol):
    def __init__(self, protocol: Protocol) -> None:
        super().__init__(protocol)
        self.conditions = {source: AuditedCondition(source, ACTION_VARIABLES) for source in self.conditions}

    def thread_facts(self) -> list[Fact]:
        """Every fact about a thread's history that its rules can read."""
        facts = [GROUNDING, *(("succeeded", name) for name in self.prerequisites)]
        facts += [TAINT] if self.tracks_taint else []
        for source, condition in self.conditions.items():
            for variable in condition.names & {"results", "vars"}:
                facts += [(variable, key) for key in all_keys_read(source, variable) or [""]]
        return facts


class AuditedCondition(Condition):
    def value(self, context: Mapping[str, Any]) -> Any:
        call = cast(RecordedCall, cast(ConditionContext, context).attempt.call)
        for (variable, key), missing in call.context.unknown_facts_at(call.step).items():
            # Nothing that is unknown can have cleared taint.
            if variable in self.names and not ((variable, key) == TAINT and taint.is_tainted(call.attempt)):
                keys = all_keys_read(self.source, variable)
                if not key or keys is None or key in keys:
                    raise Undecidable(missing)
        if "labels" in self.names and not call.context.timed:
            keys = all_keys_read(self.source, "labels")
            if keys is None or not keys <= call.context.past_run.labels.keys():
                raise Undecidable(MissingData.LABELS)
        return super().value(context)


def audited_guards() -> list[type[Guard]]:
    return [type(guard.__name__, (AuditedGuard, guard), {}) for guard in GUARDS]


class AuditedGuard(Guard):
    """A mixin that goes before a guard in the bases of a subclass."""

    def __init_subclass__(cls) -> None:
        guard: Any = cls.__bases__[1]
        cls.admits, cls.verifies, cls.settles = guard.admits, guard.verifies, guard.settles

    async def admit(self, attempt: Attempt) -> None:
        if not self._is_active(call := cast(RecordedCall, attempt.call)):
            return
        with self._catch_undecidable(call):
            if missing := _missing_before_admit(self, call):
                raise Undecidable(missing)
            if isinstance(self, DenyContent) and call.step.args is UNKNOWN:
                _refuse_from_record(self, call)
            try:
                await super().admit(attempt)
            except Fault as fault:
                if missing := _missing_behind_refusal(fault, self, call):
                    raise Undecidable(missing) from None
                raise
            if isinstance(self, ModelBudget) and not cast(RecordedModelCall, call).exact:
                call.context.mark_undecided(MissingData.HOLD, *_budget_settings(attempt, "max_per_call"))
            elif isinstance(self, call_limits.RepeatLimit):
                parallel = {(each.name, each.input_hash) for each in call.context.parallel_calls(call.step)}
                if (call.name, call.step.input_hash) in parallel:
                    call.context.mark_undecided(MissingData.PARALLEL, call.setting_of(self))

    def verify(self, attempt: Attempt) -> None:
        if self._is_active(call := cast(RecordedCall, attempt.call)):
            with self._catch_undecidable(call):
                super().verify(attempt)
            if isinstance(self, contracts.RejectErrorResult) and _may_hide_an_error(call):
                call.context.mark_undecided(MissingData.ERROR_STATUS, call.setting_of(self))

    async def settle(self, attempt: Attempt) -> None:
        if self._is_active(call := cast(RecordedCall, attempt.call)):
            with self._catch_undecidable(call):
                if isinstance(self, TrackResults):
                    _update_unknown_facts(call)
                await super().settle(attempt)

    def _is_active(self, call: RecordedCall) -> bool:
        """A guard that could not decide on admission holds nothing, so it skips the later stages."""
        applies = not call.state_only or isinstance(self, _THREAD_STATE_GUARDS)
        return applies and (self, "undecided") not in call.attempt.guard_state

    @contextmanager
    def _catch_undecidable(self, call: RecordedCall) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            fault.guard = self.id
            raise
        except Undecidable as undecidable:
            _mark_undecided(self, call, undecidable.missing)


def _refuse_from_record(guard: DenyContent, call: RecordedCall) -> None:
    """Where arguments were cut or masked, the part that was kept or the refusal at the time may still decide."""
    if (stored := call.step.stored) is None:
        return
    if (fault := guard.check(call.attempt, [stored.input or ""])) is not None:
        raise fault
    earlier = " ".join(each.message for each in stored.failures if "deny_content" in each.message)
    # A refusal does not say which pattern matched, so it counts only if the protocol is the same.
    summary, protocol = call.context.past_run.summary, call.context.protocol
    same = summary is not None and summary.protocol_hash in _hashes_in_each_mode(protocol.config)
    kinds = [each for each in guard.constraints.deny_content if same or each in CONTENT_KINDS]
    if found := [kind for kind in kinds if describe(kind) in earlier]:
        raise guard.refusal(dict.fromkeys(found))


def _hashes_in_each_mode(protocol: Protocol) -> set[str]:
    """An audit sets the mode and `capture` itself."""
    captures = [
        protocol.telemetry.model_copy(update={"capture": each}) for each in ("none", "preview", "full")
    ]
    updates = ({"mode": mode, "telemetry": each} for mode in ("enforce", "shadow") for each in captures)
    return {protocol.model_copy(update=update).hash for update in updates}


def _update_unknown_facts(call: RecordedCall) -> None:
    thread, facts = call.context.thread, facts_set_by(call.attempt.policy)
    if call.result_unknown is not None:
        thread.mark_unknown(facts, call.result_unknown)
    elif call.attempt.succeeded:
        for fact in facts:
            thread.unknown_facts.pop(fact, None)
        # Of parallel calls to one tool, the thread keeps the result of the last to end.
        same_tool = (each for each in call.context.parallel_calls(call.step) if each.name == call.name)
        if any(each.output_hash != call.step.output_hash for each in same_tool):
            thread.mark_unknown(facts[1:], MissingData.PARALLEL)


def _mark_undecided(guard: Guard, call: RecordedCall, missing: MissingData) -> None:
    context, attempt, policy = call.context, call.attempt, call.attempt.policy
    if isinstance(guard, TrackContentSources):  # A refusal only goes without the name of its source.
        return
    rules = [call.setting_of(guard)]
    if isinstance(guard, TrackMessages | TrackResults):  # These enforce no rule of their own.
        rules = []
        context.thread.mark_unknown([GROUNDING, ("results", call.name)], missing)
    elif isinstance(guard, ModelBudget):
        rules = _budget_settings(attempt, "max_per_call", "max_output_tokens")
        context.unknown_facts[SPENT] = missing
    elif missing is MissingData.SCHEMA:
        rules = ["each tool's own schema"]
    elif isinstance(guard, conditions.ApplyEffects):
        rules = (rules if policy.config.sets else []) + [f"rules[{number}]" for number, _ in policy.rules]
    context.mark_undecided(missing, *rules)
    if not attempt.executed:
        attempt.guard_state[guard, "undecided"] = True
    elif not isinstance(guard, TrackResults):
        call.result_unknown = missing
        if may_change_state(policy):
            context.unknown_facts[STATE] = missing


def _missing_before_admit(guard: Guard, call: RecordedCall) -> MissingData | None:
    """The missing data that a guard needs, and whose absence it would not detect itself."""
    if isinstance(guard, _TIMED_GUARDS):
        return None if call.context.timed else MissingData.TIMES
    if isinstance(guard, ModelBudget) and isinstance(call, RecordedModelCall):
        return None if call.exact or call.usage else MissingData.USAGE
    if isinstance(guard, permissions.AllowedInState):
        return call.context.unknown_facts_at(call.step).get(STATE)
    if isinstance(guard, CallOrder):
        unknown, succeeded = call.context.unknown_facts_at(call.step), call.context.thread.state.succeeded
        missing_by_name = {name: unknown.get(("succeeded", name)) for name in guard.constraints.after}
        if all(missing or name in succeeded for name, missing in missing_by_name.items()):
            return next(filter(None, missing_by_name.values()), None)
    return None


def _missing_behind_refusal(fault: Fault, guard: Guard, call: RecordedCall) -> MissingData | None:
    """The missing data that may have caused a refusal, in place of anything that the agent did."""
    if fault.code == approvals.APPROVAL_NEEDED:
        return MissingData.APPROVAL
    if fault.code == "PRICE_UNKNOWN" and not cast(RecordedModelCall, call).exact:
        return MissingData.PRICE
    if not isinstance(guard, GroundedArguments):
        return None
    parallel = call.context.parallel_calls(call.step)
    if isinstance(guard.constraints.grounded, Mapping):
        parallel = [each for each in parallel if each.name in guard.constraints.grounding_sources()]
    results = TextIndex(flatten_text(maybe_parse_json(each.text)) for each in parallel)
    if any(results.find(value) for value in json_leaves(call.args)):
        return MissingData.PARALLEL
    return call.context.thread.unknown_facts.get(GROUNDING)


def _may_hide_an_error(call: RecordedCall) -> bool:
    """Whether a result may be an error that has no error status, and a rule depends on that."""
    policy, code = call.attempt.policy, "EXECUTION_ERROR"
    entry, protocol = policy.config, policy.protocol
    if not call.step.unmarked or entry.error_when is not None:
        return False
    checked = policy.output or entry.constraints.ensures or policy.rules
    changes_state = entry.sets or may_change_state(policy)
    awaited = call.name in protocol.prerequisites or protocol.reads_result_of(call.name)
    handled = code in policy.on_failure or protocol.handles(code, raised=False)
    is_text = isinstance(maybe_parse_json(call.step.result), str)
    return is_text and bool(checked or changes_state or awaited or handled)


def _budget_settings(attempt: Attempt, *llm_keys: str) -> list[str]:
    """The settings of a model call's caps, plus those of `llm_keys` that are set in its allocation."""
    caps, pool = attempt.policy.caps, attempt.run.protocol.config.budget.allocations.llm
    own = [f"budget.allocations.llm.{key}" for key in llm_keys if getattr(pool, key) is not None]
    return [*dict.fromkeys(cap.setting for cap in (*caps.per_run, *caps.shared)), *own]
