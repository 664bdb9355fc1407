"""What an adapter can see of the run, the invocation and the step that a call is made in."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeVar

from opentelemetry.trace import Span

from governor.errors import GovernorError, RunStopped
from governor.records import Failure, Kind, RunReport, RunStatus
from governor.util.drivers import Driver

T = TypeVar("T")
Superseded = Literal["question", "claim"]
"""What a turn was left at: a question to a person, or a call whose outcome is unknown."""


@dataclass(frozen=True, slots=True)
class Stop:
    """Why a run is over. It is never cleared, so user code that swallows one exception cannot continue."""

    reason: str
    failure: Failure | None
    """`None` where the run reached a final state."""
    finish: bool
    """Return the state so far, rather than raise."""

    @property
    def code(self) -> str:
        """The failure code for the tool calls that it prevents."""
        return self.failure.code if self.failure else "TOOL_UNAVAILABLE"

    @property
    def status(self) -> RunStatus:
        return "stopped" if self.failure else "completed"

    def dump(self) -> list[Any]:
        return [self.reason, self.failure and self.failure.model_dump(), self.finish]

    @classmethod
    def load(cls, dumped: list[Any]) -> Stop:
        reason, failure, finish = dumped
        return cls(reason, failure and Failure.model_validate(failure), finish)


class RunHandle:
    id: str
    stop: Stop | None
    state: str
    """Its state under the protocol's `failure_states`."""

    @property
    @abstractmethod
    def replaces_model_calls(self) -> bool:
        """Whether its protocol can make another call in place of a model's, so that observing one is not enough."""

    @abstractmethod
    def report(self) -> RunReport: ...

    @abstractmethod
    def tool_call_ran(self, call_id: str) -> bool:
        """Whether the latest tool call that a model requested under this id was executed."""


class StopSignal(RunStopped):
    """Carries a stop out through the framework. The end of the invocation turns it into a plain `RunStopped`."""

    def __init__(self, run: RunHandle) -> None:
        assert run.stop is not None
        self.run = run
        ended = Failure(code=run.state, level="WARNING", message=run.stop.reason, step="", action="finish")
        self.failure = run.stop.failure or ended
        Exception.__init__(self, self.failure)

    @property
    def report(self) -> RunReport:
        return self.run.report()


class PauseSignal(GovernorError):
    """Pauses an invocation for a person, where the framework has no exception of its own for that."""

    def __init__(self, questions: Mapping[str, Any]) -> None:
        super().__init__(questions)
        self.questions = questions


@dataclass(frozen=True, slots=True)
class ThreadPast:
    """What the framework has saved of a thread's earlier steps."""

    began: float = 0.0
    at: float = 0.0
    """When the last of them ended."""
    succeeded: Collection[tuple[Kind, str]] = ()
    failed: Collection[tuple[Kind, str]] = ()
    """Those that ran, and gave the thread an error."""
    tools: Collection[str] = ()
    """The tools whose calls it would show. It shows none if it is no conversation."""
    governed: bool = False
    """The whole graph is wrapped, so none of its turns can have gone without a step."""
    maybe_this_turn: bool = False
    """They may only be the steps that this turn took before its first governed one."""


@dataclass
class InvocationInfo:
    """What the adapter knows about an invocation. A subclass adds the adapter's own state, and overrides the hooks."""

    operation: str
    name: str
    """With `operation`, the name of the root span."""
    input: Any = None
    labels: Any = None
    """As the application gave them. The runtime validates them."""
    config: Any = None
    """The argument for `Governor(labels=...)`."""
    thread: str | None = None
    namespace: str = ""
    """Empty at the top level. Inside an unwrapped graph: that graph's checkpoint id, a space, and the task."""
    checkpointed: bool = False
    """The framework saves the thread, so that it can be resumed."""
    has_checkpoint: bool = True
    """False while the application has saved nothing to resume from, so that only claims need be stored."""
    durable: bool = False
    """It keeps its own checkpoints, as a plan does, so it can be resumed without a thread."""
    resuming: bool = False
    run_id: str | None = None
    """The run that it continues, where there is no thread to find that by."""
    answer: Any = None
    """What a person answered on a resume: one answer, or several by question id."""
    resume_points: Collection[str] = ()
    """Names for the checkpoint that a resume starts from. Those known at `open` are checked for a duplicate."""
    moved_on: bool = False
    """By its end, the resume has left that checkpoint behind, even if it has paused again or failed."""
    repairs_history: bool = False
    """The adapter catches a stop at the top level, and answers the open tool calls there."""
    tools: Mapping[str, Any] = field(default_factory=dict)
    nodes: Collection[str] = ()
    """With `tools`, what the invoked graph is known to contain."""
    started_at: float = field(default_factory=time.time)

    async def before_open(self, driver: Driver) -> None:
        """Called before the store is asked for the runs that the thread has left open."""

    async def thread_past(self, before: float, driver: Driver) -> ThreadPast | None:
        """`None` if the thread had taken no step by that time. Asked for only where its state may be incomplete."""
        return None

    def questions_in(self, error: BaseException) -> Mapping[str, Any] | None:
        """The questions by id if `error` is a pause, else `None`."""
        return error.questions if isinstance(error, PauseSignal) else None

    def resume_code(self, question_id: str) -> list[str]:
        """For `governor approvals`: the lines of Python that approve a question, unless they are LangGraph's."""
        return []

    def user_input(self) -> Iterable[Any]:
        """The parts of the input that came from the user, for `grounded`."""
        return ()

    def on_first_step(self, invocation: InvocationHandle, call: Any) -> None:
        """Called once, before the first step. `call` is that step's `Call`, or `None` for a plan."""

    def replay_input(self, invocation: InvocationHandle, call: Any) -> dict[str, Any]:
        """What a replay needs in order to repeat the invocation. It is called just before `on_first_step`."""
        return {"resume": self.answer} if self.resuming else {"input": self.input}


class InvocationHandle:
    """One top-level call into governed code. A run is an invocation with its resumes, or a `gov.run` block."""

    info: InvocationInfo
    run: RunHandle
    """Set by `open`."""
    is_open = False
    resumable: bool
    """It can pause for a person."""
    interrupts: Mapping[str, Any] | None = None
    """The adapter sets this to the questions by id, if the invocation paused without raising."""
    abandoned = False
    """The caller stopped reading at a pause, and so may already be resuming it."""
    superseded: Superseded | None = None
    """Its input replaced a turn whose tool calls are still unanswered."""
    used_single_answer = False
    """`info.answer` had no question id, and the one question that waited has taken it."""
    answered_at: int | None
    """For the adapter, and stored with the run: where in its graph such an answer was last taken."""

    @abstractmethod
    async def open(self, driver: Driver) -> None:
        """Start or restore the run. Calling it again does nothing."""

    @abstractmethod
    async def save(self, driver: Driver) -> bool:
        """Store what a resume would need, as is done after each step. Returns whether that is in the store."""

    @abstractmethod
    def activate(self, step: StepHandle | None = None) -> AbstractContextManager[None]:
        """Steps taken in this block belong to the invocation, inside `step`. Never keep it open across a `yield`."""

    @abstractmethod
    def iterate(self, chunks: Iterator[Any], step: StepHandle | None = None) -> Generator[Any, None, None]:
        """Produce each chunk inside the invocation or step, and yield it from outside, so no context leaks."""

    @abstractmethod
    def aiterate(
        self, chunks: AsyncIterator[Any], step: StepHandle | None = None
    ) -> AsyncGenerator[Any, None]: ...

    @abstractmethod
    def reset_thread(self) -> None:
        """The framework has no history for this thread, so forget what is stored under its name."""

    @abstractmethod
    def graph_lineage(self, graph: str, load: Callable[[Any], T]) -> T:
        """The adapter's own lineage for one graph. Its `dump()` is stored for a resume, and passed to `load`."""


class StepHandle:
    """One attempt at a call."""

    id: str
    call: Any
    invocation: InvocationHandle
    parent: StepHandle | None
    span: Span
    concluded = False
    """It is the last attempt at its call."""


class Scope(NamedTuple):
    """Where code is running, for one Governor."""

    block: Any = None
    """The enclosing `gov.run()`."""
    invocation: InvocationHandle | None = None
    step: StepHandle | None = None
    labels: Mapping[str, str] = MappingProxyType({})
    """Defaults for a run that starts here, such as those of its parent's run in a forked child."""
