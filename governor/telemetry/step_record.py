"""The immutable record that the caller's thread leaves of each attempt, and the `Step` that is built from it."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from opentelemetry.trace import SpanContext

from governor.protocol.model import Telemetry
from governor.records import Cost, Failure, Kind, RunStatus, RunSummary, Step, StepStatus
from governor.telemetry.redaction import Redactor
from governor.telemetry.spans import Span, StepSpan
from governor.util.serialization import Payload, fix_surrogates
from governor.util.units import from_units

PREVIEW_CHARACTERS = 240
RECORD_BYTES = 3_000
"""About what a record takes in memory, apart from its content."""
_ALL_FIELDS = set(Step.model_fields)


@dataclass(slots=True, eq=False)
class WritePermit:
    """Whether the store may get a run. Its queued records refer to this, so that they do not keep the run alive."""

    granted: bool = True


class RecordedRun:
    """What the recorder and its listeners can see of a run."""

    id: str
    task: str
    telemetry: Telemetry
    redactor: Redactor
    span: Span
    resumed: bool
    sandboxed: bool
    """Its steps are built, but reach neither the store nor a listener."""
    permit: WritePermit
    steps: dict[str, Step]
    pending_steps: set[str]
    """The steps that have ended, and that the recorder has yet to build."""
    span_contexts: dict[str, SpanContext]
    """By step, for links between spans."""

    @abstractmethod
    def add_step(self, step: Step) -> None: ...

    @abstractmethod
    def summary(self) -> RunSummary: ...


class Charge(NamedTuple):
    """A `Cost` in the ledger's integer units."""

    usd: int = 0
    tokens: int = 0
    credits: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    over_hold: bool = False

    def as_cost(self) -> Cost:
        return _cost_of(self)


NO_CHARGE = Charge()


@functools.lru_cache(maxsize=64)
def _cost_of(charge: Charge) -> Cost:
    if charge == NO_CHARGE:
        return Cost.model_construct()
    decimals = {"usd": from_units("usd", charge.usd), "credits": from_units("credits", charge.credits)}
    return Cost.model_validate(charge._asdict() | decimals)


class StepRecord(NamedTuple):
    """It holds no call, result or config, so that those can be freed while it waits for the recorder."""

    run: RecordedRun
    id: str
    name: str
    kind: Kind
    status: StepStatus
    number: int
    attempt: int
    parent: str | None
    call_id: str | None
    provider: str | None
    model: str | None
    input: Payload
    output: Payload | None
    started: float
    duration: float
    cpu: float
    memory_bytes: int
    charge: Charge
    failures: tuple[Failure, ...]
    marks: tuple[str, ...]
    metered: Mapping[str, Any]
    edges: Callable[[], tuple[tuple[str, ...], tuple[str, ...]]]
    """Returns `upstream` and `control`. It is called once, in the order in which steps ended."""
    span: StepSpan
    replaces: tuple[str, StepSpan] | None
    """For a fallback: the failed step, which ends only after this one."""
    role: str
    """The call's role, or else the name of the step around it."""
    has_children: bool
    origins: Mapping[str, tuple[str, ...]] | None
    definition: Callable[[], Mapping[str, Any]] | None
    read_only: bool | None
    invocation_input: Payload | None
    """The graph's input, with the first step to end in an invocation."""

    def to_step(self) -> Step:
        output, span, capture = self.output, self.span.started(), self.run.telemetry.capture
        upstream, control = self.edges()
        marks = self.marks
        if self.input.opaque:
            marks += ("opaque_input",)
        if output and output.opaque:
            marks += ("opaque_output",)
        step = Step(
            id=self.id,
            name=self.name,
            kind=self.kind,
            status=self.status,
            number=self.number,
            attempt=self.attempt,
            parent=self.parent,
            upstream=upstream,
            control=control,
            call_id=self.call_id and fix_surrogates(self.call_id),
            provider=self.provider,
            model=self.model,
            input_hash=self.input.hash,
            output_hash=output.hash if output else None,
            input_size=self.input.size,
            output_size=output.size if output else 0,
            input=self.preview(self.input, capture),
            output=self.preview(output, capture),
            started_at=datetime.fromtimestamp(self.started, UTC),
            ended_at=datetime.fromtimestamp(self.started + self.duration, UTC),
            duration_ms=round(self.duration * 1000, 3),
            cpu_ms=round(self.cpu * 1000, 3),
            cpu_percent=round(100 * self.cpu / self.duration, 1) if self.duration else 0.0,
            memory_bytes=self.memory_bytes,
            cost=self.charge.as_cost(),
            failures=self.failures,
            marks=marks,
            read_only=self.read_only,
            metered={
                key: value for key, value in self.metered.items() if value and isinstance(value, int | str)
            },
            trace_id=span.trace_id,
            span_id=span.span_id,
        )
        # A set of its own would be half of what each step of a long run retains.
        object.__setattr__(step, "__pydantic_fields_set__", _ALL_FIELDS)
        return step

    def preview(self, content: Payload | None, capture: str) -> str | None:
        """As much redacted JSON as `capture` allows."""
        if capture == "none" or content is None or content.data is None:
            return None
        return self.run.redactor.redact_json(content.data, None if capture == "full" else PREVIEW_CHARACTERS)


EndedStep = tuple[StepRecord, Step]


def size_of(step: Step) -> int:
    """About how many bytes a step takes in memory."""
    return RECORD_BYTES + len(step.input or "") + len(step.output or "")


class RunEnd(NamedTuple):
    """The record of a run's end, or of its pause."""

    run: RecordedRun
    status: RunStatus
    error_type: str | None
    seconds: float
    time_ns: int
    may_be_continued: bool
    """By a later invocation, in any process."""
