"""A call made with no Governor. It takes the same step path, on an engine that records nothing."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import NoOpTracerProvider

from governor.adapter.calls import Call
from governor.clock import Clock
from governor.engine.attempt import Attempt
from governor.engine.engine import Engine
from governor.engine.invocation import Invocation, Opening
from governor.engine.pipeline import take_step
from governor.engine.scope import SCOPES
from governor.errors import ProtocolError, RunStopped
from governor.stores import open_store
from governor.telemetry.recorder import Recorder
from governor.util.drivers import Driver

if TYPE_CHECKING:
    from governor.operations.definition import OperationSpec
    from governor.records import Kind, StepStatus


class _Forgetful(Recorder):
    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    changed = step_ended = ended = catch_up = _ignore


class _PrivateEngine(Engine):
    """Its store holds only the turns of rate limits, which go by the operation's name."""

    _lock = threading.Lock()
    _shared: Engine | None = None

    def __init__(self) -> None:
        super().__init__(None, open_store("memory://"), clock=Clock(), tracer_provider=NoOpTracerProvider())
        self.recorder = _Forgetful(self.store)

    @classmethod
    def shared(cls) -> Engine:
        if cls._shared is None:
            with cls._lock:
                cls._shared = cls._shared or cls()
        return cls._shared


class _Error(dict[str, Any]):
    """Tells the envelope of a failure from a result that looks like one."""


class _OperationCall(Call):
    kind: Kind = "tool"
    _attempt: Attempt

    def __init__(self, definition: OperationSpec, args: Mapping[str, Any]) -> None:
        self.name, self.args, self.declared = definition.name, args, definition.declared
        self._definition = definition

    def begun(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def run(self) -> Any:
        return self._definition.run(self.args, self._attempt)

    async def arun(self) -> Any:
        return await self._definition.arun(self.args, self._attempt)

    def signal(self, error: BaseException) -> StepStatus | None:
        leaving = isinstance(error, ProtocolError | RunStopped) or not isinstance(error, Exception)
        # LangGraph pauses with an exception, which an operation in an unwrapped graph may raise.
        pausing = any(kind.__name__ == "GraphBubbleUp" for kind in type(error).__mro__)
        return "cancelled" if leaving or pausing else None

    def code_for(self, error: BaseException) -> str:
        return getattr(error, "recorded_code", None) or super().code_for(error)

    def error_answer(self, content: Mapping[str, Any]) -> Any:
        return _Error(content)

    def halt(self, attempt: Attempt) -> BaseException:
        raise AssertionError("only a protocol stops a run")

    def pause(self, question_id: str, request: Mapping[str, Any]) -> BaseException:
        raise AssertionError("only a protocol asks a person")


def governing_engine() -> Engine | None:
    """That of the Governor in whose run the caller is."""
    return next((each for each in reversed(list(SCOPES.get())) if not isinstance(each, _PrivateEngine)), None)


async def step_alone(definition: OperationSpec, args: Mapping[str, Any], driver: Driver) -> dict[str, Any]:
    invocation = Invocation(_PrivateEngine.shared(), None, Opening(("execute_tool", definition.name)))
    await invocation.open(driver)
    result = (await take_step(_OperationCall(definition, args), invocation, None, driver)).unwrap()
    return dict(result) if isinstance(result, _Error) else {"status": "success", "data": result}
