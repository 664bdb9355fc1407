"""A protocol, compiled into the tables that the step path looks things up in."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import UNDECLARED, Call, Declared
from governor.budget.caps import Caps
from governor.budget.prices import Prices
from governor.contracts import Contract
from governor.contracts.conditions import IN_ACTION, Condition
from governor.engine.guards import GUARDS
from governor.failures.codes import LEVELS, expand_code
from governor.protocol import Protocol
from governor.protocol.actions import ACTION_KINDS, ENDING_ACTIONS
from governor.protocol.model import FailureDefinition, OnFailure, State, StepConfig
from governor.telemetry.redaction import Redactor

if TYPE_CHECKING:
    from governor.failures.fault import Fault
    from governor.records import Kind, Level

DEFAULT_ACTIONS = {"FATAL": "stop_and_report", "ERROR": "retry_or_degrade", "WARNING": "continue_with_log"}
LAST_STEP = "MAX_ITERATIONS_REACHED"
RECORDED_DETAIL = 300
_COUNTED = re.compile(r"""calls\.(\w+)|calls\[["'](.+?)["']\]""")


@dataclass(frozen=True, slots=True)
class ActionSpec:
    action: str
    target: Any = None
    args: Mapping[str, str] = field(default_factory=dict)
    backoff_seconds: float = 0.5


class Policy:
    """All that the protocol says about one node, tool or model."""

    def __init__(
        self, rulebook: CompiledProtocol, kind: Kind, name: str, declared: Declared = UNDECLARED
    ) -> None:
        protocol = rulebook.protocol
        self.rulebook, self.kind, self.name = rulebook, kind, name
        self.declared = bool(declared.input or declared.output)
        """Whether it has contracts in code."""
        self.entry = protocol.entry(kind, name) if kind in ("tool", "node") else StepConfig()
        if declared.entry is not None:
            self.entry = self.entry.over(declared.entry)
        rules = protocol.llm.on_failure if kind == "model" else self.entry.on_failure
        self.on_failure: dict[str, OnFailure] = {
            code: rule for rule in rules[::-1] for code in expand_code(rule.code)
        }
        self.retries = any(rule.retry_policy for rule in self.on_failure.values())
        own = (protocol.tools if kind == "tool" else protocol.nodes).get(name, StepConfig()).on_failure
        own += tuple(rule for rule in (declared.entry or StepConfig()).on_failure if rule in rules)
        self.own_retries = {code for rule in own if rule.retry_policy for code in expand_code(rule.code)}
        """The codes whose retries were asked for by this very name, and so need no idempotence."""
        spec = self.entry.spec
        self.input = None if spec.input is None else Contract(spec.input)
        self.output = None if spec.output is None else Contract(spec.output)
        self.rules = [(str(at), rule) for at, rule in enumerate(protocol.rules) if rule.after == name]
        self.caps = Caps(protocol, kind, name)
        self.guards = [guard for guard in GUARDS if guard.applies(self)]

    def fallback(self, code: str) -> ActionSpec | None:
        rule = self.on_failure.get(code)
        if (
            rule is None
            or rule.fallback_action is None
            or (code == LAST_STEP and rule.fallback_action not in ENDING_ACTIONS)
        ):
            return None
        seconds = rule.backoff_seconds
        if seconds is None:
            seconds = rule.retry_policy.backoff_seconds if rule.retry_policy else 0.5
        return ActionSpec(rule.fallback_action, rule.target, rule.args, seconds)

    def choices(self, code: str) -> list[ActionSpec]:
        """A definition holds for every kind of step, and its action may not fit this one."""
        kind = "tool" if self.kind == "retriever" else self.kind
        return [choice for choice in self.rulebook.choices(code) if kind in ACTION_KINDS[choice.action]]

    def falls_back_on(self, action: str) -> bool:
        own = any(rule.fallback_action == action for rule in self.on_failure.values())
        return own or action in self.rulebook.common_actions

    def output_violation(self, call: Call, value: Any) -> str | None:
        for contract in (call.declared.output, self.output):
            if contract is not None:
                check = contract.result_violation if self.kind == "tool" else contract.violation
                if (violation := check(value)) is not None:
                    return violation
        return None

    @property
    def may_ask(self) -> bool:
        """Whether a call under this policy could need a person."""
        approval = self.entry.constraints.approval not in (None, "false")
        return self.rulebook.enforces and (approval or self.falls_back_on("ask_human"))


class CompiledProtocol:
    def __init__(self, protocol: Protocol | None) -> None:
        self.limits = protocol is not None
        """False with no protocol: then nothing holds but the contracts in decorators."""
        self.hash = None if protocol is None else protocol.hash
        self.protocol = protocol = protocol or Protocol()
        self.task, self.retention = protocol.task, protocol.telemetry.retention
        self.shadow = protocol.mode == "shadow"
        self.enforces = self.limits and not self.shadow
        self.fails_closed = self.enforces and protocol.budget.on_store_error == "deny"
        self.prices = Prices(protocol.budget.prices)
        self.redactor = Redactor(protocol.telemetry.redact)
        # The definition of one budget code wins over that of both.
        ordered = sorted(protocol.failure_states.definitions, key=lambda each: -len(expand_code(each.code)))
        self.definitions: dict[str, FailureDefinition] = {
            code: each for each in ordered for code in expand_code(each.code)
        }
        self.policy = functools.lru_cache(maxsize=4096)(functools.partial(Policy, self))
        self._conditions = {source: Condition(source, IN_ACTION) for source in _conditions(protocol)}
        self._reading_results = [
            source for source, each in self._conditions.items() if "results" in each.names
        ]
        self.counts = any("calls" in each.names for each in self._conditions.values())
        self.counted = {"".join(name) for source in self._conditions for name in _COUNTED.findall(source)}
        """The names that conditions look up in `calls`, which count 0 until they are called."""
        entries = [*protocol.tools.values(), *protocol.nodes.values()]
        self.awaited = {name for entry in entries for name in entry.constraints.after or ()}
        self.grounds = any(entry.constraints.grounded for entry in entries)
        rules = [*protocol.llm.on_failure, *(rule for entry in entries for rule in entry.on_failure)]
        self.common_actions = {each.action for each in ordered} | set(
            protocol.failure_states.escalation_policy.model_dump().values()
        )
        """The actions that can follow a failure of any step."""
        self._actions = self.common_actions | {rule.fallback_action for rule in rules}
        self.asks = self.uses("ask_human") or any(entry.constraints.approval for entry in entries)
        caches = self.uses("use_cached_if_available")
        self.remembers = bool(
            self.awaited
            or self.grounds
            or self._reading_results
            or caches
            or any(entry.sets for entry in entries)
        )
        """Whether anything is kept for a thread."""

    def uses(self, action: str) -> bool:
        return action in self._actions

    def condition(self, source: str) -> Condition:
        return self._conditions[source]

    def reads_result_of(self, name: str) -> bool:
        return any(name in source or "results[" in source for source in self._reading_results)

    # Failures

    def level(self, code: str) -> Level:
        definition = self.definitions.get(code)
        return (definition.level if definition else None) or LEVELS.get(code, "ERROR")

    def names(self, code: str, *, raised: bool) -> bool:
        """Whether the protocol takes up a failure that would also happen unwrapped."""
        return code in self.definitions or (
            not raised and self.choices(code)[0].action in (*ENDING_ACTIONS, "ask_human")
        )

    def acts_on(self, code: str) -> bool:
        return code in self.definitions and self.definitions[code].action is not None

    def choices(self, code: str) -> list[ActionSpec]:
        """The actions for a code, to try in order. The last one always applies."""
        level, definition = self.level(code), self.definitions.get(code)
        by_level = getattr(self.protocol.failure_states.escalation_policy, f"on_{level.lower()}")
        choices = [ActionSpec(by_level), ActionSpec(DEFAULT_ACTIONS[level])]
        if definition is not None and definition.action is not None:
            choices.insert(0, ActionSpec(definition.action, definition.target, definition.args))
        if code == LAST_STEP:
            return [choice for choice in choices if choice.action in ENDING_ACTIONS] + [ActionSpec("finish")]
        return choices

    def worded(self, fault: Fault, step: str, message: str) -> str:
        """A failure's message, in the protocol's own words where it has some."""
        definition = self.definitions.get(fault.code)
        if definition is None or definition.message is None:
            return message
        resource = fault.resource or step.rpartition("#")[0]
        return definition.message.format(resource=resource, step=step, code=fault.code, message=message)

    def recordable(self, detail: str) -> str:
        """Outside text, as much of it as `capture` lets the record keep."""
        if self.protocol.telemetry.capture == "none":
            return ""
        return self.redactor.text(detail[: RECORDED_DETAIL * 10])[:RECORDED_DETAIL]

    # States

    def state(self, name: str) -> State:
        return self.protocol.failure_states.states.get(name) or State()

    def transition(self, state: str, code: str) -> str | None:
        fitting = [each for each in self.protocol.failure_states.transitions if code in expand_code(each.on)]
        return next((each.to for start in (state, "*") for each in fitting if each.from_ == start), None)


def _conditions(protocol: Protocol) -> Iterator[str]:
    rules = list(protocol.llm.on_failure)
    for entry in (*protocol.tools.values(), *protocol.nodes.values()):
        limits = entry.constraints
        yield from filter(None, (limits.requires, limits.ensures, limits.approval, entry.error_when))
        yield from entry.sets.values()
        rules += entry.on_failure
    yield from (rule.when for rule in protocol.rules if rule.when)
    yield from (source for rule in rules for source in rule.args.values())
    yield from (source for each in protocol.failure_states.definitions for source in each.args.values())
