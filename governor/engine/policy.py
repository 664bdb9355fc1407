"""A protocol, compiled into the tables that the pipeline looks things up in."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from governor.adapter.calls import Call, StepSpec
from governor.adapter.mcp import WRAPPER_KEY, McpResult
from governor.budget.caps import StepCaps, shared_caps
from governor.budget.prices import PriceTable
from governor.budget.spend import KeptLabels
from governor.contracts import Contract
from governor.contracts.conditions import ACTION_VARIABLES, Condition
from governor.contracts.expected_types import expected_types
from governor.engine.state_rules import StateRules, keeps_result, rules_of
from governor.failures.codes import LEVELS, OUTAGE_CODES, expand_code
from governor.failures.fault import Fault
from governor.protocol import Protocol
from governor.protocol.actions import ACTION_KINDS, ENDING_ACTIONS
from governor.protocol.model import FailureDefinition, OnFailure, State, StepConfig
from governor.records import Kind, Level
from governor.telemetry.redaction import Redactor
from governor.util.serialization import maybe_parse_json
from governor.util.threads import cached_property

DEFAULT_ACTIONS = {"FATAL": "stop_and_report", "ERROR": "retry_or_degrade", "WARNING": "continue_with_log"}
RECOVERING_ACTIONS = ("use_cached_if_available", "use_tool", "use_model", "use_value", "ask_human")
"""The actions that can give a failed step a good result."""
MAX_RECORDED_DETAIL = 300
_STEP_LIMIT = "MAX_ITERATIONS_REACHED"
"""Only an action that ends the run can follow this code."""
_NO_LIMITS = StepConfig().constraints
_IGNORE_ARGS = (
    *("max_calls_per_task", "rate_limit", "max_wait_seconds", "max_concurrent", "timeout_seconds", "after"),
    *("requires", "ensures"),
)
"""The constraints that read no arguments, unless their condition does. Any other is taken to read them."""
_CALL_COUNT = re.compile(r"""calls\.(\w+)|calls\[["'](.+?)["']\]""")


@dataclass(frozen=True, slots=True)
class ActionSpec:
    action: str
    target: Any = None
    args: Mapping[str, str] = field(default_factory=dict)
    backoff_seconds: float = 0.5


class Policy:
    """All that the protocol says about one node, tool or model."""

    def __init__(self, protocol: CompiledProtocol, kind: Kind, name: str, declared: StepSpec = Call.declared):
        config = protocol.config
        self.protocol, self.kind, self.name = protocol, kind, name
        self.has_declared_contract = bool(declared.input or declared.output)
        self.config = config.entry(kind, name) if kind in ("tool", "node") else StepConfig()
        if declared.config is not None:
            self.config = self.config.over(declared.config)
        self.constraints = self.config.constraints
        self.untrusted = (config.entry("tool", name) if kind == "retriever" else self.config).untrusted
        self.idempotent = self.config.is_idempotent(declared.idempotent)
        self.read_only = config.is_read_only(name, declared.read_only) if kind == "tool" else None
        rules = config.llm.on_failure if kind == "model" else self.config.on_failure
        self.on_failure: dict[str, OnFailure] = {
            code: rule for rule in rules[::-1] for code in expand_code(rule.code)
        }
        self.has_retries = any(rule.retry_policy for rule in self.on_failure.values())
        own = (config.tools if kind == "tool" else config.nodes).get(name, StepConfig()).on_failure
        own += tuple(rule for rule in (declared.config or StepConfig()).on_failure if rule in rules)
        self.explicit_retries = {code for rule in own if rule.retry_policy for code in expand_code(rule.code)}
        """The codes whose retries are set under this exact name and not a glob, and so need no idempotence."""
        spec = self.config.spec
        self.input = None if spec.input is None else Contract(spec.input)
        self.output = None if spec.output is None else Contract(spec.output)
        self.rules = [(str(at), rule) for at, rule in enumerate(config.rules) if rule.after == name]
        self._checks_declared_input = declared.input is not None and declared.config is None
        self.caps = StepCaps(config, kind, name)
        self.guards: dict[object, Any] = {}
        """The `GuardChain` that each pipeline has built for it."""

    def fallback(self, code: str) -> ActionSpec | None:
        rule = self.on_failure.get(code)
        if rule is None or rule.fallback_action is None:
            return None if self.protocol.has_action_for(code) else self._implied_fallback(code)
        if code == _STEP_LIMIT and rule.fallback_action not in ENDING_ACTIONS:
            return None
        seconds = rule.backoff_seconds
        if seconds is None:
            seconds = rule.retry_policy.backoff_seconds if rule.retry_policy else 0.5
        return ActionSpec(rule.fallback_action, rule.target, rule.args, seconds)

    def _implied_fallback(self, code: str) -> ActionSpec | None:
        if code == "MODEL_UNAVAILABLE":  # An open breaker stands in for the failures that opened it.
            specs = map(self.first_action, (*OUTAGE_CODES, "TOOL_UNAVAILABLE"))
            return next((spec for spec in specs if spec.action in ("use_model", "use_value")), None)
        if (
            code == "BUDGET_EXCEEDED_TOOL" and self.protocol.reserves_last_call
        ):  # The reserve may be the cause.
            return ActionSpec("wrap_up")
        return None

    def first_action(self, code: str) -> ActionSpec:
        return self.fallback(code) or self.actions(code)[0]

    def wraps_up(self, code: str) -> bool:
        """Whether `wrap_up` follows a code, at once or after a fallback that fails."""
        actions = self.first_action(code).action, self.actions(code)[0].action
        is_second = actions[0] in RECOVERING_ACTIONS and actions[1] == "wrap_up"
        return self.protocol.enforces and (actions[0] == "wrap_up" or is_second)

    def actions(self, code: str) -> list[ActionSpec]:
        """The protocol's actions for a code, without those that do not fit this kind of step."""
        kind = "tool" if self.kind == "retriever" else self.kind
        return [spec for spec in self.protocol.actions(code) if kind in ACTION_KINDS[spec.action]]

    def may_take(self, action: str) -> bool:
        own = any(rule.fallback_action == action for rule in self.on_failure.values())
        return own or action in self.protocol.common_actions

    def output_violation(self, call: Call, value: Any) -> str | None:
        """`value` may be an `McpResult`."""
        for contract in (call.declared.output, self.output):
            if contract is not None:
                check = contract.result_violation if self.kind == "tool" else contract.violation
                if (violation := check(_form_for(contract, value))) is not None:
                    return violation
        return None

    @property
    def reads_args(self) -> bool:
        """Whether a rule or a person may read the arguments of a call."""
        limits, config = self.constraints, self.config
        responses = (*self.on_failure.values(), *self.protocol.definitions.values())
        sources = (
            *(limits.requires, limits.ensures, config.error_when, *config.sets.values()),
            *(rule.when for _, rule in self.rules),
            *(source for each in responses for source in each.args.values()),
        )
        return (
            any("args" in self.protocol.conditions[source].names for source in sources if source)
            or any(value != getattr(_NO_LIMITS, key) for key, value in limits if key not in _IGNORE_ARGS)
            or self.may_take("ask_human")
            or self.input is not None
            or self._checks_declared_input
        )

    @cached_property
    def compares_hashes(self) -> bool:
        """Whether a rule tells calls or results apart by their hashes."""
        actions = "use_cached_if_available", "mark_unreachable_and_continue"
        return self.constraints.max_repeats is not None or any(map(self.may_take, actions))

    @property
    def is_unlisted(self) -> bool:
        """Whether `unlisted_tools: deny` refuses it."""
        config = self.protocol.config
        return self.kind == "tool" and config.unlisted_tools == "deny" and not config.lists("tool", self.name)

    @property
    def may_ask(self) -> bool:
        """Whether a call under this policy could need a person."""
        needs_approval = self.constraints.approval not in (None, "false")
        return self.protocol.enforces and (needs_approval or self.may_take("ask_human"))


class CompiledProtocol:
    def __init__(self, config: Protocol | None) -> None:
        self.exists = config is not None
        """False for a Governor with no protocol, which enforces only the contracts in decorators."""
        self.hash = None if config is None else config.hash
        self.config = config = config or Protocol()
        self.task, self.retention = config.task, config.telemetry.retention
        self.state_retention = config.execution.state_retention
        self.shadow = config.mode == "shadow"
        self.enforces = self.exists and not self.shadow
        self.fails_closed = self.enforces and config.budget.on_store_error == "deny"
        self.prices = PriceTable(config.budget.prices)
        self.shared_caps, self.kept_labels = list(shared_caps(config)), KeptLabels.of(config)
        # The definition of one budget code overrides a definition of both.
        ordered = sorted(config.failure_states.definitions, key=lambda each: -len(expand_code(each.code)))
        self.definitions: dict[str, FailureDefinition] = {
            code: each for each in ordered for code in expand_code(each.code)
        }
        self.policy = functools.lru_cache(maxsize=4096)(functools.partial(Policy, self))
        self.conditions = {
            source: Condition(source, ACTION_VARIABLES) for source in _condition_sources(config)
        }
        self._reading_results = [
            source for source, each in self.conditions.items() if "results" in each.names
        ]
        self.reads_call_counts = any("calls" in each.names for each in self.conditions.values())
        self.counted_names = {
            "".join(name) for source in self.conditions for name in _CALL_COUNT.findall(source)
        }
        """The names that conditions look up in `calls`, which count 0 until they are called."""
        steps = [*config.tools.values(), *config.nodes.values()]
        self.prerequisites = {name for step in steps for name in step.constraints.after or ()}
        self.denied_content = sorted({each for step in steps for each in step.constraints.deny_content})
        self.redactor = Redactor(config.telemetry.redact, self.denied_content)
        self.checks_grounding = any(step.constraints.grounded for step in steps)
        self.grounding_sources = {name for step in steps for name in step.constraints.grounding_sources()}
        self.tracks_taint = any(step.untrusted for step in steps)
        rules = [*config.llm.on_failure, *(rule for step in steps for rule in step.on_failure)]
        by_level = config.failure_states.escalation_policy.model_dump().values()
        self.common_actions = {*(each.action for each in ordered), *by_level}
        """The actions that can follow a failure of any step."""
        self.used_actions = self.common_actions | {rule.fallback_action for rule in rules}
        responses = [(each.fallback_action, each.target) for each in rules]
        responses += [(each.action, each.target) for each in ordered]
        self.called_tools = {target for action, target in responses if action in ("call_tool", "use_tool")}
        """The tools that an action may call."""
        self.asks_human = "ask_human" in self.used_actions or any(step.constraints.approval for step in steps)
        self.needs_thread_state = bool(
            self.prerequisites
            or self.checks_grounding
            or self.tracks_taint
            or self._reading_results
            or "use_cached_if_available" in self.used_actions
            or any(step.sets for step in steps)
        )

    @cached_property
    def reserves_last_call(self) -> bool:
        """Whether calls leave enough of each cap for `wrap_up`."""
        return self.policy("model", "").wraps_up("BUDGET_EXCEEDED_LLM")

    @cached_property
    def replaces_model_calls(self) -> bool:
        """Whether it has `wrap_up`, or `use_model` for a threshold or an open breaker."""
        codes = ("BUDGET_LOW", "MODEL_UNAVAILABLE") if self.config.llm.circuit_breaker else ("BUDGET_LOW",)
        return self.enforces and (
            "wrap_up" in self.used_actions
            or any(each.use_model for cap in self.shared_caps for each in cap.at)
            or any(self.policy("model", "").first_action(code).action == "use_model" for code in codes)
        )

    def reads_result_of(self, name: str) -> bool:
        return bool(self._reading_results) and keeps_result(self._reading_results, name)

    def expected_types_of(self, name: str) -> set[str]:
        """The JSON types that conditions expect of `results.<name>`."""
        return {each for source in self._reading_results for each in expected_types(source, "results", name)}

    def keeps_state_of(self, kind: Kind, name: str) -> bool:
        """Whether a good result of this step changes what the conditions of its thread read."""
        policy = self.policy(kind, name)
        return bool(policy.config.sets or policy.untrusted) or self.reads_result_of(name)

    @cached_property
    def state_rules(self) -> StateRules:
        return rules_of(self.config, self._reading_results)

    # Failures

    def level(self, code: str) -> Level:
        definition = self.definitions.get(code)
        return (definition.level if definition else None) or LEVELS.get(code, "ERROR")

    def handles(self, code: str, *, raised: bool) -> bool:
        """Whether the protocol handles a failure that would also happen unwrapped."""
        return code in self.definitions or (
            not raised and self.actions(code)[0].action in (*ENDING_ACTIONS, "ask_human")
        )

    def has_action_for(self, code: str) -> bool:
        return code in self.definitions and self.definitions[code].action is not None

    def actions(self, code: str) -> list[ActionSpec]:
        """The actions for a code, to try in order. The last one always applies."""
        level, definition = self.level(code), self.definitions.get(code)
        by_level = getattr(self.config.failure_states.escalation_policy, f"on_{level.lower()}")
        specs = [ActionSpec(by_level), ActionSpec(DEFAULT_ACTIONS[level])]
        if definition is not None and definition.action is not None:
            specs.insert(0, ActionSpec(definition.action, definition.target, definition.args))
        if code == _STEP_LIMIT:
            return [spec for spec in specs if spec.action in ENDING_ACTIONS] + [ActionSpec("finish")]
        return specs

    def format_message(self, fault: Fault, step: str, message: str) -> str:
        """A failure's message, through the protocol's own template if it has one."""
        definition = self.definitions.get(fault.code)
        if definition is None or definition.message is None:
            return message
        resource = fault.resource or step.rpartition("#")[0]
        return definition.message.format(resource=resource, step=step, code=fault.code, message=message)

    def redact_detail(self, detail: str, redactor: Redactor | None = None) -> str:
        """As much of an error's own text as `capture` lets a record keep. A run has its own `redactor`."""
        if self.config.telemetry.capture == "none":
            return ""
        return (redactor or self.redactor).redact_text(detail, MAX_RECORDED_DETAIL)

    # States

    def state(self, name: str) -> State:
        return self.config.failure_states.states.get(name) or State()

    def next_state(self, state: str, code: str) -> str | None:
        matching = [each for each in self.config.failure_states.transitions if code in expand_code(each.on)]
        return next((each.to for start in (state, "*") for each in matching if each.from_ == start), None)


def _form_for(contract: Contract, value: Any) -> Any:
    if not isinstance(value, McpResult):
        return value
    if value.is_wrapped and contract.keys == {WRAPPER_KEY}:
        inner = maybe_parse_json(value.unwrapped)
        if not (isinstance(inner, dict) and WRAPPER_KEY in inner):
            return value.structured  # The contract describes the wrapper, as the server's own schema does.
    return value.value(contract.types)


def _condition_sources(config: Protocol) -> Iterator[str]:
    rules = list(config.llm.on_failure)
    for step in (*config.tools.values(), *config.nodes.values()):
        limits = step.constraints
        yield from filter(None, (limits.requires, limits.ensures, limits.approval, step.error_when))
        yield from step.sets.values()
        rules += step.on_failure
    yield from (rule.when for rule in config.rules if rule.when)
    yield from (source for rule in rules for source in rule.args.values())
    yield from (source for each in config.failure_states.definitions for source in each.args.values())
