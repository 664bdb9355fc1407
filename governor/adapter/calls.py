"""A call, as an adapter presents it to the step path. Adapters translate here, and hold no policy."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from governor.failures.classify import code_for
from governor.util.serialization import Payload, to_payload

if TYPE_CHECKING:
    from governor.budget.estimates import Prompt
    from governor.budget.prices import Usage
    from governor.contracts import Contract
    from governor.engine.attempt import Attempt
    from governor.engine.run import Run
    from governor.protocol.model import StepConfig
    from governor.records import Kind, StepStatus
    from governor.util.drivers import Outcome

NOTHING: Any = object()
"""Stands for a result that a call has no way to give."""


@dataclass(frozen=True, slots=True)
class Declared:
    """What code says about a node or a tool, beside what the protocol says."""

    input: Contract | None = None
    output: Contract | None = None
    idempotent: bool = False
    entry: StepConfig | None = field(default=None, hash=False)
    """Keys that hold even with no protocol, and that the protocol's own entry overrides."""


UNDECLARED = Declared()


@dataclass(frozen=True, slots=True)
class Substitute:
    """What a test has a call do: wait, then raise `error`, give `value`, or with neither run as usual."""

    error: BaseException | None = None
    value: Any = NOTHING
    delay: float = 0.0


class Call:  # Not an ABC, whose isinstance is slow.
    kind: Kind
    name: str
    args: Any
    """What contracts and conditions see: a tool's arguments without the injected ones, or a node's input."""
    declared = UNDECLARED
    call_id: str | None = None
    place = ""
    """Where in a graph the call is made, in words that stay the same across a resume."""
    observed = False
    """Made by the user's own code: it can be metered and refused, but not retried, changed or replaced."""
    handed_over = False
    """The adapter executes it between two halves of the path, as for a stream."""
    repeatable = True
    """False once part of its output has reached the caller."""
    closes_history = False
    """It only answers tool calls, so it runs even after a stop."""
    journaled = True
    """False where the adapter itself sees to it that the call is not made twice."""
    role = ""
    """Tells apart calls of one name that have different jobs, and so different baselines."""
    origins: Mapping[str, tuple[str, ...]] | None = None
    """Where each argument came from, if that is known and need not be traced."""
    stands_for: Attempt | None = None
    missing: Any = None
    """For a call to a tool that does not exist: the framework's own answer."""

    # Executing

    @abstractmethod
    def run(self) -> Any: ...

    @abstractmethod
    async def arun(self) -> Any: ...

    @abstractmethod
    def signal(self, error: BaseException) -> StepStatus | None:
        """The step's status if `error` is the framework's control flow, and so no failure."""

    def code_for(self, error: BaseException) -> str:
        return code_for(error)

    # Reading

    def own_violation(self) -> str | None:
        """How the arguments break the schema that the callee itself declares."""
        return None

    def definition(self) -> Mapping[str, Any] | None:
        """A tool's `description` and `parameters`, as a model is shown them."""
        return None

    served = False
    """The definition comes from a server, not from code, and so can change under the application."""

    def caller(self, *, wide: bool) -> Any:
        """Whatever beside the arguments says whose call this is. `wide` is for use across threads."""
        return None

    def value(self, result: Any) -> Any:
        """The data in a result."""
        return result

    def text(self, result: Any) -> str:
        """A result as a model would read it."""
        return str(self.value(result))

    def error_in(self, result: Any) -> str | None:
        """The error that a result itself reports."""
        return None

    def input_payload(self, run: Run) -> Payload:
        return to_payload(self.args)

    def output_payload(self, run: Run, result: Any) -> Payload:
        return to_payload(self.value(result))

    # Lineage

    def begun(self, attempt: Attempt) -> None:
        """An attempt has been given its id."""

    def sources(self, attempt: Attempt, reads: int | None = None) -> tuple[Sequence[str], Sequence[str]]:
        """The steps that fed the call, or its first `reads` reads, and those that only led to it."""
        return (), ()

    def concluded(self, attempt: Attempt) -> None:
        """Note what the last attempt gave, for the steps that will read it."""

    def release(self) -> None:
        """Let go of what its record does not need. Whatever waits for the recorder, the collector walks."""

    def recorded(self, attempt: Attempt) -> None:
        """Like `concluded`, for what only `sources` needs: both run off the hot path, in the order of ending."""

    reads: Collection[str] = ()
    """The keys of its input that it has read so far, where `reads_exactly`."""
    has_own_edges = False
    """Its graph says what led to it, so the step that happened to end before it is no edge."""
    reads_exactly = False
    """Whether `sources` are what the call really read, rather than all that it could have."""

    # Giving something else in a result's place

    def error_answer(self, content: Mapping[str, Any]) -> Any:
        """A result that hands a failure to the model."""
        return NOTHING

    def result_of(self, value: Any) -> Any:
        """A result that carries `value`."""
        return NOTHING

    def with_value(self, result: Any, value: Any) -> Any:
        """A result like `result`, that carries `value` instead."""
        return self.result_of(value)

    def with_note(self, result: Any, note: str) -> Any:
        """The result with a note to the model before it, where it goes to one."""
        return result

    def skipped(self) -> Any:
        """A result that lets the run go on as if the call had done nothing."""
        return NOTHING

    def closing(self, attempt: Attempt, reason: str, *, finish: bool) -> Any:
        """A result that brings an agent to its end, where no wrapped graph is there to do so."""
        return NOTHING

    def freeze(self, result: Any) -> Any:
        """A result as JSON data that `thaw` turns back into it."""
        return NOTHING

    def thaw(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        return NOTHING

    def taped(self, outcome: Outcome) -> Any:
        """An outcome as JSON data, with its types, that `untaped` turns back into it for a replay."""
        return NOTHING

    def untaped(self, data: Any) -> Outcome:
        raise NotImplementedError

    def edit(self, args: Mapping[str, Any]) -> None:
        self.args = dict(args)

    def stand_in(self, attempt: Attempt, target: str, args: Mapping[str, Any] | None) -> Call | None:
        """A call to the tool or model `target`, whose result can take the place of this one's."""
        return None

    # Leaving through the framework

    @abstractmethod
    def halt(self, attempt: Attempt) -> BaseException:
        """The exception that carries a stop out of the framework."""

    @abstractmethod
    def pause(self, question_id: str, request: Mapping[str, Any]) -> BaseException:
        """The exception that pauses the graph for a person."""


@dataclass(slots=True)
class Reply:
    """What a model's reply says about itself."""

    usage: Usage | None
    model: str | None = None
    cut_short: bool = False
    free: bool = False
    """Served from the application's own cache."""
    malformed: str | None = None


class ModelCall(Call):
    kind: Kind = "model"
    provider: str | None = None
    model: str | None = None
    tier: str | None = None
    max_tokens: int | None = None
    """The limit on output that the call sets itself."""
    most_tokens: int | None = None
    """The most that the model is able to write."""
    choices = 1
    own_retries = 0
    """The retries that the provider's SDK would have made unseen."""
    clampable = False
    clamp: int | None = None
    """Set by the step path: the limit on output to send."""
    wants_usage = False
    """Set by the step path: a stream must report its usage."""
    withheld: Collection[str] = ()
    """Set by the step path: tools to leave out of the request."""

    def offered(self) -> Sequence[str]:
        """The names of the request's tools that can be left out of it."""
        return ()

    @abstractmethod
    def prompt(self, run: Run) -> Prompt: ...

    @abstractmethod
    def reply(self, result: Any) -> Reply: ...

    def reply_in(self, error: BaseException) -> Reply | None:
        """The reply that an error carries."""
        return None

    @abstractmethod
    def heard(self, run: Run) -> Iterable[tuple[str, str]]:
        """What is new in the prompt and was not written by a model: (`user` or `result`, text)."""

    def calling(self, tool: str, args: Mapping[str, Any]) -> Any:
        """A reply that calls `tool`."""
        return NOTHING
