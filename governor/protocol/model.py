"""The protocol file as frozen models: one class for each section, one attribute for each key."""

import hashlib
import json
from collections.abc import Mapping
from decimal import Decimal
from functools import reduce
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from governor.protocol import scalars as v
from governor.protocol.base import MergeableSection, Section, key, matching
from governor.records import Level
from governor.util.threads import cached_property

HANDOFF_PREFIXES = ("transfer_to_", "transfer_back_to_")
"""How agent frameworks name the tools that pass a conversation on."""


class Execution(Section):
    max_steps: v.PositiveCount | None = key(None, "Maximum model calls in one run.")
    max_refusals: v.PositiveCount = key(10, "Stop after this many fully refused model turns in a row.")
    timeout_seconds: v.PositiveSeconds | None = key(None, "The longest run, not counting waits for people.")
    state_retention: v.Period | None = key(
        None, "How long an idle thread's rule state and an unfinished run are kept. Without it, forever."
    )


class LlmPool(Section):
    total: v.Usd | None = key(None, "USD for all model calls in one run.")
    max_per_call: v.Usd | None = key(None, "USD for one model call, checked against the typical estimate.")
    max_calls: v.Count | None = key(None, "Maximum model calls that one run pays for.")
    max_output_tokens: v.PositiveCount | None = key(None, "The longest reply.")
    min_output_tokens: v.Count = key(256, "Refuse a call rather than clamp its reply below this.")
    provider: v.Name | None = key(None, "The provider to price by, for a call that names none.")
    model: v.Name | None = key(None, "The model to price by, for a call that names none.")


class ToolPool(MergeableSection):
    cost_per_call: v.Usd = key(Decimal(0), "USD charged for each attempt.")
    total: v.Usd | None = key(None, "USD for this tool in one run.")


class Allocations(Section):
    llm: LlmPool = key(LlmPool, "Limits on model calls.")
    tool: dict[v.Name, ToolPool] = key(
        dict, "Costs and limits by the name of a tool or retriever, or by glob."
    )


class Credits(Section):
    total: v.CreditAmount | None = key(None, "Credits for one run.")
    per_1k_input: v.CreditAmount = key(Decimal(0), "Credits for 1,000 input tokens.")
    per_1k_output: v.CreditAmount = key(Decimal(0), "Credits for 1,000 output tokens.")


class Rates(Section):
    input: v.Usd = key(..., "USD for a million input tokens.")
    output: v.Usd = key(..., "USD for a million output tokens.")
    cache_read: v.Usd | None = key(None, "USD for a million tokens read from the provider's cache.")
    cache_write: v.Usd | None = key(None, "USD for a million tokens written to the provider's cache.")


Window = Literal["minute", "hour", "day", "week", "month"]


Amount = TypeVar("Amount")


class ByLabel(Section, Generic[Amount]):
    """A limit that depends on a label of the run, such as the customer's plan."""

    by: v.Name = key(..., "The label that chooses the limit.")
    values: dict[v.Name, Amount] = key(..., "The limit for each value of the label.")
    default: Amount | None = key(None, "The limit for any other value, or none. Without it, that is refused.")


class UsdByLabel(ByLabel[v.Usd]):
    pass


class TokensByLabel(ByLabel[v.Count]):
    pass


class CreditsByLabel(ByLabel[v.CreditAmount]):
    pass


class Threshold(Section):
    share: v.Fraction = key(..., "The share of the cap at which the `threshold` event fires.")
    use_model: v.Name | None = key(None, "The model that takes over from there on.")


class SharedCap(Section):
    per: v.Scope = key("task", "Who shares the cap: `task`, `thread`, or the name of a run label.")
    window: Annotated[Window | None, v.one_of("minute", "hour", "day", "week", "month", none="none")] = key(
        None, "The UTC calendar period after which the cap resets. Without one it never does."
    )
    ledger: v.Title | None = key(None, "Tasks that name one ledger share its balances. By default, the task.")
    total: v.Usd | UsdByLabel | None = key(None, "USD in one window.")
    max_tokens: v.Count | TokensByLabel | None = key(None, "Tokens in one window.")
    credits: v.CreditAmount | CreditsByLabel | None = key(
        None, "Credits in one window, at the rates of `budget.credits`."
    )
    at: tuple[Threshold, ...] = key((), "Thresholds, each a share of the cap.")


class Budget(Section):
    total: v.Usd | None = key(None, "USD for one run, with its subgraphs and resumes.")
    max_tokens: v.Count | None = key(None, "Input and output tokens for one run.")
    estimate: Annotated[Literal["bound", "strict", "typical"], v.one_of("bound", "strict", "typical")] = key(
        "bound", "How input is counted for a hold: `strict` never undercounts; `typical` is closest, but can."
    )
    unknown_cost: Annotated[Literal["auto", "hold", "typical"], v.one_of("auto", "hold", "typical")] = key(
        "auto", "The charge for a failed call that may have been billed: its `hold`, or the `typical` cost."
    )
    warn_at: v.Fraction = key(0.8, "The share of a limit at which BUDGET_LOW is recorded.")
    allocations: Allocations = key(Allocations, "Pools inside the total.")
    credits: Credits | None = key(None, "A budget in units of your own, counted from tokens.")
    prices: dict[v.Name, Rates] = key(dict, "Prices by model name. They override the built-in ones.")
    shared: tuple[SharedCap, ...] = key((), "Caps that many runs and processes share.")
    spend_labels: v.Names | None = key(
        None, "The labels that `governor spend` keeps, besides those of shared caps. Without it, all."
    )
    on_store_error: Annotated[Literal["deny", "allow"], v.one_of("deny", "allow")] = key(
        "deny", "What happens to a call that needs a shared limit while the store is down."
    )


class RetryPolicy(Section):
    max_attempts: v.PositiveCount = key(3, "Total attempts, including the first.")
    backoff_seconds: v.Seconds = key(0.5, "The wait before the second attempt.")
    backoff_factor: v.Number = key(2.0, "Each later wait is this many times the one before.")


class FailureResponse(Section):
    """Keys that `on_failure` and `definitions` share: a code, and its action's target and arguments."""

    code: v.Code = key(..., "The failure code.")
    target: v.Json = key(None, "The tool, model or value that the action uses.")
    args: dict[v.Name, v.CelInAction] = key(dict, "Arguments for the target tool, each a CEL expression.")


class OnFailure(FailureResponse):
    retry_policy: RetryPolicy | None = key(None, "Try the step again.")
    fallback_action: v.Action | None = key(None, "The action after the last attempt.")
    backoff_seconds: v.Seconds | None = key(None, "How long `pause_and_continue` waits.")


class CircuitBreaker(MergeableSection):
    failures: v.PositiveCount = key(5, "Failures in a row that open the breaker.")
    reset_seconds: v.Seconds = key(30.0, "How long it stays open before a call is tried.")


class Llm(Section):
    on_failure: tuple[OnFailure, ...] = key((), "How a failed model call is handled, by code.")
    circuit_breaker: CircuitBreaker | None = key(None, "Stop calling a model during its outage.")


class Spec(MergeableSection):
    input: v.Schema = key(None, "A JSON Schema for a tool's arguments or a node's state.")
    output: v.Schema = key(None, "A JSON Schema for a tool's result or a node's update.")


class RateLimit(Section):
    calls: v.PositiveCount = key(..., "Calls in one period.")
    period: v.PositiveSeconds = key(..., "The period, in seconds.")


_Rate = Annotated[RateLimit, v.parsed_by(v.parse_rate, "string", "object", examples=["30/minute"])]
_Interval = Annotated[RateLimit, v.parsed_by(lambda gap: {"calls": 1, "period": gap}, "number", "string")]


class Constraints(MergeableSection):
    spellings: ClassVar[Mapping[str, tuple[str, Any]]] = {
        "max_calls": ("max_calls_per_task", v.Count),
        "rate_limit_seconds": ("rate_limit", _Interval),
    }

    max_calls_per_task: v.Count | None = key(None, "Maximum calls in one run.")
    rate_limit: _Rate | None = key(None, "A limit for all runs of the task: `1 call per 2 seconds`.")
    max_wait_seconds: v.Seconds = key(30.0, "The longest wait for a slot, before RATE_LIMITED.")
    max_concurrent: v.PositiveCount | None = key(None, "Maximum calls at once, in all runs of the task.")
    timeout_seconds: v.PositiveSeconds | None = key(None, "The longest attempt.")
    allowed_domains: tuple[v.Domain, ...] | None = key(None, "Hosts that URLs may name: `*.example.org`.")
    deny_content: tuple[v.DeniedContent, ...] = key(
        (), "Kinds of data, or patterns, that no argument may hold."
    )
    after: tuple[v.StepName, ...] = key((), "Steps that must have succeeded first.")
    requires: v.CelBefore | None = key(None, "A CEL condition that must hold before the call.")
    ensures: v.CelAfter | None = key(None, "A CEL condition that must hold after the call.")
    grounded: v.Names | Mapping[v.Name, v.Sources] = key(
        (), "Arguments whose values must come from the user or an earlier result, or from the sources given."
    )
    approval: v.CelBefore | None = key(None, "When a person must approve the call: true, or a CEL condition.")
    max_repeats: v.PositiveCount | None = key(None, "Maximum calls with equal arguments and results.")

    def grounding_sources(self) -> list[str]:
        """The sources that `grounded` names."""
        by_argument = self.grounded.values() if isinstance(self.grounded, Mapping) else ()
        return [source for sources in by_argument for source in sources]


class Cache(MergeableSection):
    scope: v.Scope = key("thread", "Who shares results: `thread`, `task`, or the name of a run label.")
    max_age_seconds: v.Seconds = key(3600.0, "The oldest result that may be used.")


class Slo(MergeableSection):
    p95_ms: v.Number | None = key(None, "The 95th percentile of latency to stay under.")
    max_failure_rate: v.Fraction | None = key(None, "The share of failed calls to stay under.")


class StepConfig(MergeableSection):
    description: v.Text | None = key(None, "A note for whoever reads the protocol. No model sees it.")
    idempotent: v.Flag = key(False, "Running it twice does no harm, so a glob's retry policy applies.")
    read_only: v.Flag = key(False, "It changes nothing. So it is idempotent, and `why` need not compare it.")
    untrusted: v.Flag = key(False, "Its output comes from outside, and makes `tainted` true for the thread.")
    spec: Spec = key(Spec, "Contracts for the input and the output.")
    constraints: Constraints = key(Constraints, "Limits and rules for each call.")
    cache: Cache = key(Cache, "Which results `use_cached_if_available` may use.")
    circuit_breaker: CircuitBreaker | None = key(None, "Stop calling a tool that keeps failing.")
    slo: Slo | None = key(None, "The latency and failure rate that a tool must meet.")
    on_failure: tuple[OnFailure, ...] = key((), "How a failure is handled, by code.")
    sets: dict[v.Name, v.CelAfter] = key(dict, "CEL values to keep after a success, read as `vars.<name>`.")
    error_when: v.CelAfter | None = key(None, "A CEL condition under which a result is really an error.")
    enters: v.StateName | None = key(None, "The state that a success puts the run in.")

    def over(self, other: Self) -> Self:
        own = {response.code for response in self.on_failure}
        inherited = tuple(response for response in other.on_failure if response.code not in own)
        joined = {"on_failure": self.on_failure + inherited, "sets": other.sets | self.sets}
        return super().over(other).model_copy(update=joined)

    def is_idempotent(self, declared: bool = False) -> bool:
        """Whether it may run twice. `declared` is what its code says, which a written `idempotent` overrides."""
        if "idempotent" in self.model_fields_set:
            return self.idempotent
        # An idempotent call may be repeated on one approval, which `read_only` alone must not allow.
        return declared or (self.read_only and self.constraints.approval in (None, "false"))


class ResultRule(Section):
    after: v.StepName = key(..., "The step whose results are watched.")
    when: v.CelAfter | None = key(None, "A CEL condition on the result. Without one, every result counts.")
    consecutive: v.PositiveCount = key(1, "How many results in a row must meet it.")
    raise_: v.Code = key(..., "The failure code to raise.", alias="raise")


class FailureDefinition(FailureResponse):
    level: Annotated[Level, v.one_of("WARNING", "ERROR", "FATAL")] | None = key(None, "Its severity.")
    message: v.Message | None = key(None, "Its text, which can use {resource}, {step}, {code} and {message}.")
    action: v.Action | None = key(None, "The action, which overrides the policy for its level.")


class EscalationPolicy(Section):
    on_fatal: v.Policy = key("stop_and_report", "The action for a FATAL code that has none of its own.")
    on_error: v.Policy = key("retry_or_degrade", "The action for an ERROR code that has none of its own.")
    on_warning: v.Policy = key("continue_with_log", "The action for a WARNING code that has none of its own.")


class Transition(Section):
    from_: v.AnyState = key("*", "The state that the run must be in; `*` is any.", alias="from")
    on: v.Code = key(..., "The code of a failure that nothing recovered.")
    to: v.StateName = key(..., "The state that the run enters.")


class State(Section):
    allow_tools: v.Names | None = key(None, "The only tools that can be called in this state.")
    final: v.Flag = key(False, "Entering this state completes the run.")


class FailureStates(Section):
    definitions: tuple[FailureDefinition, ...] = key((), "New codes, and changes to built-in ones.")
    escalation_policy: EscalationPolicy = key(EscalationPolicy, "The action for each level.")
    transitions: tuple[Transition, ...] = key((), "How failures change a run's state.")
    states: dict[v.StateName, State] = key(dict, "The rules of each state.")


class Macro(Section):
    match: v.Regex = key(..., "A regular expression to search for in a request.")
    tasks: v.Names = key((), "The tasks that such a request is split into.")
    operations: v.Names = key((), "The operations for those tasks, by name or glob. By default, any.")
    plan: v.Text | None = key(None, "A plan to fall back on: a DOT file beside the protocol, or its text.")
    """Loading puts the file's text here, so that the plan is hashed and stored with the protocol."""


class Planning(Section):
    max_steps: v.PositiveCount = key(50, "Maximum steps in a plan.")
    max_repairs: v.Count = key(2, "How often the model may repair a bad plan.")
    macros: tuple[Macro, ...] = key((), "Requests that are split by rule. The first match applies.")


class Telemetry(Section):
    capture: Annotated[Literal["none", "preview", "full"], v.one_of("none", "preview", "full")] = key(
        "preview", "How much of each input and output the store keeps."
    )
    span_content: v.Flag = key(False, "Put captured content on spans too.")
    redact: v.Names = key(
        ("password", "token", "authorization", "api_key", "secret"), "Keys whose values are masked."
    )
    retention: v.Period = key(7 * 86400.0, "How long runs are kept, with a unit: `7 days`.")


class Protocol(Section):
    """The rules that Governor enforces on an agent."""

    version: v.Version = key("1.0", "The version of this file format.")
    task: v.Title = key("default", "The name under which runs, baselines and shared limits are grouped.")
    mode: Annotated[Literal["enforce", "shadow"], v.one_of("enforce", "shadow")] = key(
        "enforce", "`shadow` only records what `enforce` would have done."
    )
    execution: Execution = key(Execution, "Limits on a whole run.")
    budget: Budget = key(Budget, "What a run may spend.")
    llm: Llm = key(Llm, "Rules for model calls.")
    unlisted_tools: Annotated[Literal["allow", "deny"], v.one_of("allow", "deny")] = key(
        "allow", "Whether a tool that only `*` matches, or nothing, may be called."
    )
    tools: dict[v.Name, StepConfig] = key(dict, "Rules by tool name or glob.")
    nodes: dict[v.Name, StepConfig] = key(dict, "Rules by node name or glob.")
    rules: tuple[ResultRule, ...] = key((), "Failures that are raised on what steps return.")
    failure_states: FailureStates = key(FailureStates, "What each failure leads to.")
    planning: Planning = key(Planning, "Limits on plans, and how requests are split into tasks.")
    telemetry: Telemetry = key(Telemetry, "What is recorded, and for how long.")

    @cached_property
    def hash(self) -> str:
        """A digest of the protocol's content, independent of spelling, comments and key order."""
        return f"sha256:{hashlib.sha256(json.dumps(self.content(), sort_keys=True).encode()).hexdigest()}"

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        vars(copy).pop("hash", None)  # The cached hash is the original's.
        return copy

    def entries(self, kind: Literal["tool", "node"]) -> dict[str, StepConfig]:
        return self.tools if kind == "tool" else self.nodes

    def entry(self, kind: Literal["tool", "node"], name: str) -> StepConfig:
        """Return the merged settings of one tool or node. For each key, the most specific match wins."""
        layers = matching(self.entries(kind), name).values()
        return reduce(lambda merged, layer: layer.over(merged), layers, StepConfig.model_construct())

    def lists(self, kind: Literal["tool", "node"], name: str) -> bool:
        """Whether an entry other than `*` matches."""
        return any(pattern != "*" for pattern in matching(self.entries(kind), name))

    def is_read_only(self, tool: str, declared: bool | None = None) -> bool | None:
        """Whether a tool only reads, or `None` if neither this protocol nor `declared` says.

        Once any tool is marked `read_only`, the rest are taken to write, apart from what may be a handoff.
        """
        if "read_only" in (entry := self.entry("tool", tool)).model_fields_set:
            return entry.read_only
        if declared is None and any(each.read_only for each in self.tools.values()):
            return None if tool.startswith(HANDOFF_PREFIXES) else False
        return declared

    def tool_pool(self, name: str, *, retriever: bool = False) -> ToolPool:
        """Return the merged cost and limit of one tool. `*` alone does not give a `retriever` any."""
        found = matching(self.budget.allocations.tool, name)
        layers = () if retriever and found.keys() == {"*"} else found.values()
        return reduce(lambda merged, layer: layer.over(merged), layers, ToolPool.model_construct())
