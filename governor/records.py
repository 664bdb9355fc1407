"""What a run leaves behind. These models are public, and they are also what the stores keep."""

from datetime import datetime
from decimal import Decimal
from operator import attrgetter
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Kind = Literal["node", "tool", "model", "retriever"]
Level = Literal["WARNING", "ERROR", "FATAL"]
StepStatus = Literal["ok", "failed", "refused", "interrupted", "cancelled"]
RunStatus = Literal["running", "waiting", "completed", "stopped", "failed", "cancelled"]
RunOrder = Literal["newest", "oldest", "costliest"]

STRONG = 0.5
ALL_ARGUMENTS = "*"
"""In `Step.argument_hashes`, the hash that decides whether two calls differ. The others only say where."""
SOURCE_MARK = "source:"
"""Followed by a step's id, it marks a call that `grounded` refused for a value from that step."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Amounts(Record):
    usd: Decimal = Decimal(0)
    tokens: int = 0
    credits: Decimal = Decimal(0)


class Spent(Amounts):
    """A run's spending, in all and by pool: `llm`, and `tool.<name>` for each tool that has a cost."""

    pools: dict[str, Amounts] = {}


class Cost(Amounts):
    """What one step was charged. A node's own cost is zero: the calls inside it carry theirs."""

    input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    """The provider reported no usage, so the charge is the call's hold, or rests on what was seen."""
    over_hold: bool = False
    """The provider billed more than was held."""


class CapBalance(Record):
    """The state of one shared cap in its current window. Amounts are in its `unit`."""

    ledger: str
    """The cap's `ledger`, or else the task."""
    per: str
    """`task`, `thread` or the name of a label."""
    owner: str
    """The value of that label, or the task or thread."""
    window: str | None
    unit: str
    """`usd`, `tokens` or `credits`."""
    total: Decimal
    spent: Decimal
    held: Decimal
    """By calls in flight."""
    left: Decimal
    resets_at: datetime | None


class Failure(Record):
    code: str
    level: Level
    message: str
    step: str
    action: str
    """What followed: one of the protocol's actions, `retry`, or `raise` for an error left to go on."""
    shadow: bool = False
    """Only recorded: the action is what would have followed under `mode: enforce`."""

    def __str__(self) -> str:
        return f"{self.code} at {self.step}: {self.message}"


class Deviation(Record):
    """One way in which a step differed from its baseline, as judged when it ran."""

    kind: str
    """Such as `rows`, `keys`, `echo`, `total`, `stale` or `origin`. `docs/why.md` lists them all."""
    strength: float
    """From 0 to 1. At `STRONG` or above it is evidence enough for a suspect."""
    message: str
    """In counts and ratios, so it holds no content."""
    field: str | None = None
    """Where in the output or the arguments, such as `rows[].price`. Absent under `capture: none`."""

    @property
    def strong(self) -> bool:
        return self.strength >= STRONG

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class Step(Record):
    """One attempt at a node, tool call, model call or retrieval: a span, and a node of the run graph."""

    id: str
    name: str
    kind: Kind
    status: StepStatus
    number: int
    """Its place in the run, by the order in which steps started."""
    attempt: int = 1
    parent: str | None = None
    """The step that it ran inside."""
    upstream: tuple[str, ...] = ()
    """The steps that fed it or led to it. A node is also fed by the steps inside it."""
    control: tuple[str, ...] = ()
    """The part of `upstream` that led to it but gave it no data."""
    call_id: str | None = None
    provider: str | None = None
    model: str | None = None
    """The model that answered, by the name in its reply."""
    input_hash: str
    output_hash: str | None = None
    input_size: int = 0
    output_size: int = 0
    input: str | None = None
    """Redacted JSON: cut short under `capture: preview`, whole under `full`, absent under `none`."""
    output: str | None = None
    started_at: datetime
    ended_at: datetime
    duration_ms: float
    cpu_ms: float
    """CPU time of the whole process while the step ran."""
    cpu_percent: float
    memory_bytes: int
    """Resident memory of the process when the step ended."""
    cost: Cost = Cost()
    failures: tuple[Failure, ...] = ()
    marks: tuple[str, ...] = ()
    """Such as `stale`, `replaced`, `filtered`, `untrusted`, `tainted`, `opaque_input` and `opaque_output`."""
    deviations: tuple[Deviation, ...] = ()
    baseline_runs: int | None = None
    """How many earlier runs it was compared with. `None` if it was not compared, as when it has no result."""
    origins: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """For each argument of a tool, where its values were first seen.

    That is a step's id, `user`, `input` (the graph's), `prompt` (a system message), `schema` (the tool's own),
    `earlier` (a result from before this run), `plan` (written in one), `memory` (a plan's) or `nowhere`.
    An argument that could not be traced is left out.
    """
    read_only: bool | None = None
    """Whether a tool only reads. `None` if neither the protocol nor the tool said."""
    argument_hashes: dict[str, str] = Field(default_factory=dict)
    """For a tool that may write: a short hash of each argument, and under `*` of all, without their wording."""
    metered: dict[str, int | str] = Field(default_factory=dict)
    """For `audit` and `suggest`: its wait, what a model call's hold and charge came from, and an MCP tool's hints."""
    trace_id: str
    span_id: str


class Feedback(Record):
    """A verdict on a run, from a user or an evaluation."""

    ok: bool
    note: str | None = None
    at: datetime


class RunSummary(Record):
    """A run without its steps."""

    id: str
    task: str
    status: RunStatus
    state: str = "RUNNING"
    states: tuple[str, ...] = ()
    """The states that it entered after `RUNNING`, in order."""
    labels: dict[str, str] = {}
    thread: str | None = None
    protocol_hash: str | None = None
    started_at: datetime
    ended_at: datetime | None = None
    spent: Spent = Spent()
    step_count: int = 0
    failure_counts: dict[str, int] = {}
    stopped_by: Failure | None = None
    feedback: Feedback | None = None
    trace_id: str
    span_id: str


class RunReport(RunSummary):
    steps: tuple[Step, ...] = ()
    failures: tuple[Failure, ...] = ()

    @classmethod
    def of(cls, summary: RunSummary, steps: list[Step]) -> "RunReport":
        ordered = tuple(sorted(steps, key=attrgetter("number")))
        failures = tuple(failure for step in ordered if step.failures for failure in step.failures)
        return cls(**vars(summary), steps=ordered, failures=failures)


class Suspect(Record):
    step: Step
    evidence: tuple[str, ...]


class Opinion(Record):
    """What a model made of the steps. It is no evidence, so it adds no suspect."""

    model: str
    step: Step | None
    """`None` if it found no step at fault."""
    reason: str


class CallPair(Record):
    """A tool call in a run, and the one that corresponds to it in a good run. Either may be absent."""

    tool: str
    step: str | None
    """The step's id in the run."""
    good_step: str | None
    """The step's id in the good run."""
    is_write: bool
    """It changed something, as far as is known. A call that was refused or failed did not."""
    arguments: tuple[str, ...] = ()
    """The arguments whose values differ, as far as they can be named."""
    difference: Literal["missing", "extra", "arguments"] | None = None
    """Only a write has a difference that matters."""


class Comparison(Record):
    """The tool calls of a run, aligned with those of a good run."""

    against: str
    """The good run's id."""
    calls: tuple[CallPair, ...] = ()
    """In the run's order. A call that only the good run made follows the one that it followed there."""


class Diagnosis(Record):
    suspects: tuple[Suspect, ...] = ()
    """Best first. No evidence gives no suspect."""
    path: tuple[str, ...] = ()
    """Step ids that lead downstream, starting at the best suspect."""
    notes: tuple[str, ...] = ()
    """What limits the diagnosis, such as baselines of too few runs."""
    opinion: Opinion | None = None
    comparison: Comparison | None = None
