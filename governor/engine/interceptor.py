"""How code above the engine, such as replay and fault injection, sees calls and answers them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from governor.adapter.calls import NOTHING, Call
from governor.records import StepStatus
from governor.util.drivers import Outcome
from governor.util.serialization import Payload


class Interception(NamedTuple):
    outcome: Outcome | None = None
    """Given instead of admitting and executing the call."""
    mark: str = ""
    status: StepStatus = "ok"
    has_output: bool = True
    skipped_guards: tuple[str, ...] = ()
    """With no `outcome`: the ids of the guards to leave out."""


class InjectedFault(NamedTuple):
    """Wait for `delay`, then raise `error`, return `value`, or with neither execute the call."""

    error: BaseException | None = None
    value: Any = NOTHING
    delay: float = 0.0


class CallInterceptor:
    """Its methods are called on the caller's thread."""

    def before_admit(self, call: Call, step_id: str, input: Payload) -> Interception | None:
        return None

    def before_execute(self, call: Call) -> InjectedFault | None:
        return None

    def after_call(self, call: Call, step_id: str, outcome: Outcome, *, declined: bool) -> None:
        """The call's final outcome, after retries and fallbacks. Not called for one that has paused.

        It is `declined` if a person kept it from running.
        """

    # Only for an interceptor that belongs to one run

    def invocation_started(self, replay_input: Callable[[], dict[str, Any]], *, is_async: bool) -> None: ...

    def invocation_ended(self, questions: Mapping[str, Any]) -> None: ...

    def load(self) -> None:
        """Its run is being restored from the store."""

    def save(self) -> None:
        """Its run has paused or ended."""
