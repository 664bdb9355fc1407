"""What the core asks of an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from governor.adapter.calls import Call, StepSpec
from governor.adapter.context import InvocationInfo
from governor.adapter.runtime import Runtime
from governor.errors import ProtocolError
from governor.health.check_tools import ToolDescription
from governor.util.drivers import Driver


class MethodPatch(NamedTuple):
    """`wrap` takes a class's method, and returns the one to put in its place."""

    owner: type
    name: str
    wrap: Callable[[Any], Any]


class Adapter(ABC):
    """One is made for the process. If it observes calls through hooks, it installs them then."""

    @abstractmethod
    def accepts(self, target: Any) -> bool:
        """Whether `target` belongs to this adapter's framework."""

    @abstractmethod
    def wrap(self, runtime: Runtime, target: Any) -> Any:
        """A governed copy of `target`."""

    def tool_call(
        self, runtime: Runtime, info: InvocationInfo, name: str, args: Mapping[str, Any]
    ) -> Call | None:
        """For `call_tool`: a call to the application's tool of this name, if it is one of this framework's."""
        return None

    def is_tool(self, thing: Any) -> bool:
        return False

    def describe_tool(self, runtime: Runtime, tool: Any) -> ToolDescription:
        """For `check_tools`. It is given whatever the adapter `accepts`."""
        raise ProtocolError(f"check_tools takes tools, not a {type(tool).__name__}.")


class PrimaryAdapter(Adapter):
    """The one adapter whose framework also supplies the tools, agents and models that Governor itself builds."""

    @abstractmethod
    def node(self, runtime: Runtime, function: Any, name: str | None, declared: StepSpec) -> Any: ...

    @abstractmethod
    def tool(self, runtime: Runtime, function: Any, declared: StepSpec) -> Any: ...

    @abstractmethod
    def middleware(self, runtime: Runtime) -> Any: ...

    @abstractmethod
    def agent(self, runtime: Runtime, model: Any, tools: Sequence[Any], options: dict[str, Any]) -> Any: ...

    @abstractmethod
    def builtin_tool(self, runtime: Runtime, function: Callable[..., str], name: str, schema: type) -> Any:
        """A governed tool that reports a `GovernorError` from `function` to the model."""

    @abstractmethod
    def operation_tool(self, spec: Any) -> Any:
        """The tool for an `OperationSpec`."""

    @abstractmethod
    def ask_model(self, model: Any, instructions: str, question: str, *, role: str) -> tuple[str, str]:
        """One ungoverned call to a model, or to the model of a name. Returns its name and its answer."""

    @abstractmethod
    def context_window(self, model: Any) -> int | None:
        """How many tokens a model, or the model of a name, takes as input. `None` if that is not known."""

    @abstractmethod
    def plan_host(self) -> Any:
        """A `governor.planning.host.PlanHost`."""

    @abstractmethod
    def replay_patches(self) -> Sequence[MethodPatch]:
        """Inside a `SANDBOX`, these govern the calls that could only be observed, so that it can answer them too."""

    @abstractmethod
    async def replay_turn(
        self, app: Any, turn: Mapping[str, Any], thread: str | None, answers: Any, driver: Driver
    ) -> Any:
        """Repeat one invocation and its resumes. `turn` is its `replay_input`.

        At each pause, `answers(questions)` returns what to resume with, by id (empty at a breakpoint), or `None`.
        """
