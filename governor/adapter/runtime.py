"""All that the core offers to an adapter."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from threading import Thread
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

from governor.adapter.calls import Call, RequestCall, StreamingCall
from governor.adapter.context import InvocationHandle, InvocationInfo, Scope, StepHandle
from governor.records import Kind
from governor.util.drivers import Driver, Outcome


class Continuation:
    """A step that is suspended while its call is made outside the pipeline."""

    step: StepHandle | None
    """The attempt to execute now, or `None` once the step has ended with `outcome`."""
    outcome: Outcome

    @abstractmethod
    async def resume(self, driver: Driver, executed: Outcome | None = None) -> None:
        """Continue with what the call returned or raised. `None` means that it timed out."""


class Runtime:
    """One Governor. A coroutine that takes a driver is awaited with `ASYNC`, or given to `run_sync` with `SYNC`."""

    has_protocol: bool
    may_pause: bool
    """A thread may be waiting for a person, under this version of the protocol or another."""
    may_get_answers: bool
    """As `may_pause`, but in shadow mode too, which may resume what was paused under enforcement."""
    may_replace_model_calls: bool
    """`RunHandle.replaces_model_calls` may be true, under this version of the protocol or another."""
    reads_config: bool
    """It was given a function that takes labels from `InvocationInfo.config`."""
    sees_requests: bool
    """Requests to model APIs are passed to `request`."""
    tools: Mapping[str, Any]
    """What `add_tool` was given, by name."""
    functions: Mapping[str, Any]
    """By name, the functions that `gov.function` has wrapped."""
    models: dict[str, Any]
    """The models that have been wrapped, by name, for `use_model`."""
    load_hooks: set[Callable[["Runtime"], None]]
    """Module-level functions to call in a process that unpickles it. A copy of a runtime is otherwise itself."""
    adapter_cache: dict[Any, Any]
    """For whatever an adapter builds for this Governor."""

    # Steps

    @abstractmethod
    async def step(self, call: Call, driver: Driver) -> Outcome:
        """Take a call through the pipeline, with its retries and fallbacks."""

    @abstractmethod
    def stream(self, call: StreamingCall) -> Iterator[Any]: ...

    @abstractmethod
    def astream(self, call: StreamingCall) -> AsyncGenerator[Any, None]: ...

    @abstractmethod
    async def observe(self, call: Call, driver: Driver) -> Continuation:
        """Admit an `observed` call. If the result has no `step`, the call is refused with its `outcome`."""

    @abstractmethod
    async def request(self, call: RequestCall, driver: Driver) -> Continuation | None:
        """As `observe`, except that the request of a model call is one step with it. `None` outside a run."""

    # Invocations

    @abstractmethod
    def invocation(self, info: InvocationInfo, scope: Scope) -> InvocationHandle:
        """A new invocation. Open it, take its steps, and pass it to `finish`."""

    @abstractmethod
    async def drain(self, invocation: InvocationHandle, outcome: Outcome, driver: Driver) -> Outcome:
        """Complete the steps that are still due. Only needed before repairing the history; `finish` does it too."""

    @abstractmethod
    async def finish(self, invocation: InvocationHandle, outcome: Outcome, driver: Driver) -> Outcome:
        """End an invocation, and return what its caller should get."""

    @abstractmethod
    async def cancel_waiting(self, info: InvocationInfo, driver: Driver) -> None:
        """Cancel the run that an invocation left waiting on its thread, since it can no longer be resumed."""

    @abstractmethod
    def run_block(self) -> Any:
        """A `gov.run()` block, which makes several invocations one run."""

    # What has been wrapped

    @abstractmethod
    def add_tool(self, name: str, tool: Any) -> None:
        """Make a tool known, so that an action can name it as its target."""

    @abstractmethod
    def add_retriever(self, name: str) -> None:
        """Make a retriever known, so that its cost in the protocol is not taken for a misspelt tool's."""

    @abstractmethod
    def tool_call(self, info: InvocationInfo, name: str, args: Mapping[str, Any]) -> Call | None:
        """A call to the application's tool of this name, made by whichever adapter has it."""

    @abstractmethod
    def governs_function(self, function: Any, name: str) -> bool:
        """Whether `gov.function` made it, so that a call to it is a step of this name with no adapter's help."""

    @abstractmethod
    def add_graph(self, tools: Collection[str], nodes: Collection[str]) -> list[str]:
        """Make a graph's names known. Returns a warning for each name in the protocol that matches none."""

    @abstractmethod
    def actions_for(self, kind: Kind, name: str) -> list[tuple[str, Any]]:
        """Each action that the protocol may take on a step, with its target, so that an adapter can warn of any
        that it cannot apply. `ask_human` is among them only if that takes a pause, there being no approver.
        """

    @abstractmethod
    def forbid_pause(self, scope: Scope, tools: Collection[str], nodes: Collection[str]) -> None:
        """The current step runs a graph that cannot pause. Raises `ProtocolError` if it may have to."""

    @abstractmethod
    def budget_notice(self, tools: Sequence[str]) -> str | None:
        """A message that tells a model what the current run has left, if it has limits."""

    @abstractmethod
    def warn_once(self, message: str) -> None: ...


class Sandbox:
    """A replay. It is false once it has ended, since a thread that it started may go on to do other work."""

    ended = False

    def __bool__(self) -> bool:
        return not self.ended

    @abstractmethod
    def allows(self, kind: Kind) -> bool:
        """Whether a call that was not recorded may really be made."""

    @abstractmethod
    def on_ungoverned_call(self, kind: Kind, name: str) -> None:
        """A call is about to be made outside any step, and so was not recorded. Raises unless it is allowed."""


SANDBOX: ContextVar[Sandbox | None] = ContextVar("governor_sandbox", default=None)
"""The replay that the current code runs in."""
SCOPES: ContextVar[Mapping[Runtime, Scope]] = ContextVar("governor_scopes", default=MappingProxyType({}))
"""The current scope of each Governor that has one. Adapters only read it."""
STARTED_IN: WeakKeyDictionary[Thread, list[tuple[Runtime, Callable[[], object]]]] = WeakKeyDictionary()
"""For a thread that was started inside runs, and so has left them: weak references to where it was started."""
