"""The engine's own guards and conditions, made to stand aside where a recording cannot decide them.

A guard that is not named here is audited all the same, and its rule goes by the guard's name.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from governor.contracts.conditions import IN_ACTION, Condition
from governor.engine import approvals
from governor.engine.attempt import Attempt
from governor.engine.condition_context import Facts
from governor.engine.guards.base import Guard
from governor.engine.policy import CompiledProtocol, Policy
from governor.failures.fault import Fault
from governor.protocol import Protocol
from governor.tuning.audit.calls import RecordedCall, RecordedModelCall
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.audit.unknown_facts import (
    SAID,
    SPENT,
    STATE,
    Fact,
    gap_in,
    keys_read,
    may_move,
    written_by,
)
from governor.tuning.history.model import PastStep
from governor.util.serialization import maybe_parse_json
from governor.util.text_index import TextIndex, flatten_text, json_leaves

LEARNING = ("Listening", "ReportedError", "Remembering", "Consequences")
"""The guards by which a thread learns from a step."""
_TIMED = ("RateLimit", "Concurrency", "CircuitBreaker", "ServiceLevel")
_KEYS = {
    "Labelled": "budget.shared",
    "Deadline": "execution.timeout_seconds",
    "Refusals": "execution.max_refusals",
    "Listed": "unlisted_tools",
    "AllowedInState": "failure_states.states.*.allow_tools",
    "Reachable": "{entry}.on_failure",
    "CircuitBreaker": "{entry}.circuit_breaker",
    "InputContract": "{entry}.spec.input",
    "ReportedError": "{entry}.error_when",
    "Domains": "{entry}.constraints.allowed_domains",
    "OutputContract": "{entry}.spec.output",
    "After": "{entry}.constraints.after",
    "Grounded": "{entry}.constraints.grounded",
    "Requires": "{entry}.constraints.requires",
    "Ensures": "{entry}.constraints.ensures",
    "Repeats": "{entry}.constraints.max_repeats",
    "CallsLeft": "{entry}.constraints.max_calls_per_task",
    "CallLimit": "{entry}.constraints.max_calls_per_task",
    "Approval": "{entry}.constraints.approval",
    "Concurrency": "{entry}.constraints.max_concurrent",
    "RateLimit": "{entry}.constraints.rate_limit",
    "ServiceLevel": "{entry}.slo",
    "Consequences": "{entry}.sets",
    # By code, for the failures that no guard raises
    "TIMEOUT": "{entry}.constraints.timeout_seconds",
    "RUN_TIMEOUT": "execution.timeout_seconds",
    "PRICE_UNKNOWN": "budget.prices",
    "BUDGET_LOW": "budget.warn_at",
    "SLO_BREACHED": "{entry}.slo",
}


def entry_of(call: RecordedCall) -> str:
    return "llm" if call.kind == "model" else f"{call.kind}s.{call.name}"


def rule_named(key: str, call: RecordedCall) -> str:
    """Where the protocol sets the rule of a guard or a code."""
    if key not in _KEYS:
        return f"{entry_of(call)}.{re.sub(r'(?<=[a-z])(?=[A-Z])', '_', key).lower()}"
    return _KEYS[key].format(entry=entry_of(call))


def rule_of(fault: Fault, call: RecordedCall) -> str:
    policy = call.attempt.policy
    if fault.setting:
        return fault.setting
    if fault.guard == "AllowedInState":
        return _KEYS[fault.guard].replace("*", call.began_in)
    if fault.code == "OUTPUT_CLAMPED" and isinstance(call, RecordedModelCall):
        longest = policy.rulebook.protocol.budget.allocations.llm.max_output_tokens
        return "budget.allocations.llm.max_output_tokens" if call.clamp == longest else "budget"
    return rule_named(fault.guard if fault.guard in _KEYS or fault.code not in _KEYS else fault.code, call)


class AuditedRulebook(CompiledProtocol):
    def __init__(self, protocol: Protocol) -> None:
        super().__init__(protocol)
        self.policy = functools.lru_cache(maxsize=4096)(functools.partial(_AuditedPolicy, self))
        self._conditions = {source: _AuditedCondition(source, IN_ACTION) for source in self._conditions}

    def thread_facts(self) -> list[Fact]:
        """All that its rules can read of a thread's past."""
        facts = [SAID, *(("succeeded", name) for name in self.awaited)]
        for source, condition in self._conditions.items():
            for variable in condition.names & {"results", "vars"}:
                facts += [(variable, key) for key in keys_read(source, variable) or [""]]
        return facts


class _AuditedPolicy(Policy):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.guards = [_audited(guard) for guard in self.guards]


class _AuditedCondition(Condition):
    def value(self, context: Mapping[str, Any]) -> Any:
        call = cast(RecordedCall, cast(Facts, context).attempt.call)
        if gap := gap_in(self.source, self.names, call.play.doubts_of(call)):
            raise Undecidable(gap)
        if "labels" in self.names and not call.play.timed:
            keys = keys_read(self.source, "labels")
            if keys is None or not keys <= call.play.recording.labels.keys():
                raise Undecidable(MissingData.LABELS)
        return super().value(context)


def _audited(guard: type[Guard]) -> type[Guard]:
    return type(guard.__name__, (_Audited, guard), {})


class _Audited(Guard):
    call: RecordedCall
    _aside = False
    """It could not decide whether to admit the call, and so holds nothing."""

    def __init_subclass__(cls) -> None:
        guard = cls.__bases__[1]
        cls.admits, cls.verifies, cls.settles = (
            getattr(guard, part) for part in ("admits", "verifies", "settles")
        )

    async def admit(self) -> None:
        name, call = self.id, self.call
        with self._deciding():
            if gap := _gap_before(name, call):
                raise Undecidable(gap)
            try:
                await super().admit()
            except Fault as fault:
                if gap := _gap_behind(fault, name, call):
                    raise Undecidable(gap) from None
                raise
            if name == "ModelSpending" and not cast(RecordedModelCall, call).exact:
                call.play.undecided(_budgets(self.attempt, held=True), MissingData.HOLD)
            elif name == "Repeats" and any(_is_twin(call, other) for other in call.play.beside(call.step)):
                call.play.undecided([rule_named(name, call)], MissingData.PARALLEL)

    def verify(self) -> None:
        if not self._aside:
            with self._deciding():
                super().verify()
            if self.id == "ReportedError" and _may_hide_an_error(self.call):
                self.call.play.undecided([rule_named("ReportedError", self.call)], MissingData.UNMARKED)

    async def settle(self) -> None:
        if not self._aside:
            with self._deciding():
                if self.id == "Remembering":
                    self._learn()
                await super().settle()

    def _learn(self) -> None:
        call, thread = self.call, self.call.play.thread
        facts = written_by(self.attempt.policy)
        if call.doubt is not None:
            thread.doubt(facts, call.doubt)
        elif self.succeeded:
            for fact in facts:
                thread.doubts.pop(fact, None)
            rivals = (each for each in call.play.beside(call.step) if each.name == call.name)
            if any(each.output_hash != call.step.output_hash for each in rivals):
                thread.doubt(
                    facts[1:], MissingData.PARALLEL
                )  # The result that stays is that of the last to end.

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            fault.guard = self.id
            raise
        except Undecidable as unknown:
            self._stand_aside(unknown.gap)

    def _stand_aside(self, gap: MissingData) -> None:
        name, call, attempt = self.id, self.call, self.attempt
        play, policy = call.play, attempt.policy
        self._aside = not attempt.executed
        if name in ("Listening", "Remembering"):  # These decide nothing themselves.
            play.thread.doubt([SAID, ("results", call.name)], gap)
        elif name == "ModelSpending":
            play.doubts[SPENT] = gap
            play.undecided(_budgets(attempt), gap)
        elif gap is MissingData.SCHEMA:
            play.undecided(["each tool's own schema"], gap)
        elif name == "Consequences":
            rules = [f"rules[{number}]" for number, _ in policy.rules]
            play.undecided([rule_named(name, call), *rules] if policy.entry.sets else rules, gap)
        else:
            play.undecided([rule_named(name, call)], gap)
        if attempt.executed and name != "Remembering":
            call.doubt = gap
            if may_move(policy):
                play.doubts[STATE] = gap


def _gap_before(guard: str, call: RecordedCall) -> MissingData | None:
    """What a guard would need, and would not notice the lack of."""
    if guard in _TIMED:
        return None if call.play.timed else MissingData.TIMES
    if guard == "ModelSpending" and isinstance(call, RecordedModelCall):
        return None if call.exact or call.usage else MissingData.USAGE
    if guard == "AllowedInState":
        return call.play.doubts_of(call).get(STATE)
    if guard == "After":
        doubts, known = call.play.doubts_of(call), call.play.thread.memory
        gaps = {name: doubts.get(("succeeded", name)) for name in call.attempt.policy.entry.constraints.after}
        if all(gap or known.get("succeeded", name) for name, gap in gaps.items()):
            return next(filter(None, gaps.values()), None)
    return None


def _gap_behind(fault: Fault, guard: str, call: RecordedCall) -> MissingData | None:
    """What a refusal may be due to, rather than to what the agent did."""
    if fault.code == approvals.APPROVAL:
        return MissingData.APPROVAL
    if fault.code == "PRICE_UNKNOWN" and not cast(RecordedModelCall, call).exact:
        return MissingData.PRICE
    if guard != "Grounded":
        return None
    beside = TextIndex(flatten_text(maybe_parse_json(each.text)) for each in call.play.beside(call.step))
    if any(beside.find(value) for value in json_leaves(call.args)):
        return MissingData.PARALLEL
    return call.play.thread.doubts.get(SAID)


def _may_hide_an_error(call: RecordedCall) -> bool:
    """Whether a result could be an error that nothing marks, under a protocol to which that would matter."""
    policy, code = call.attempt.policy, "EXECUTION_ERROR"
    entry, rulebook = policy.entry, policy.rulebook
    if not call.step.unmarked or entry.error_when is not None:
        return False
    judged = policy.output or entry.constraints.ensures or entry.sets or policy.rules or may_move(policy)
    awaited = call.name in rulebook.awaited or rulebook.reads_result_of(call.name)
    handled = code in policy.on_failure or rulebook.names(code, raised=False)
    return bool(judged or awaited or handled) and isinstance(maybe_parse_json(call.step.result), str)


def _is_twin(call: RecordedCall, other: PastStep) -> bool:
    return (other.name, other.input_hash) == (call.name, call.step.input_hash)


def _budgets(attempt: Attempt, *, held: bool = False) -> list[str]:
    """The limits on what a model call spends, or only those that it is held against."""
    caps, pool = attempt.policy.caps, attempt.rulebook.protocol.budget.allocations.llm
    keys = ("max_per_call",) if held else ("max_per_call", "max_output_tokens")
    own = [f"budget.allocations.llm.{key}" for key in keys if getattr(pool, key) is not None]
    return [*dict.fromkeys(cap.setting for cap in (*caps.own, *caps.shared)), *own]
