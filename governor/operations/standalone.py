"""A call made with no Governor. It goes through the same pipeline, on an engine that records nothing."""

import threading
from collections.abc import Mapping
from typing import Any

from opentelemetry.trace import NoOpTracerProvider

from governor.adapter import SCOPES, Call, InvocationInfo, Runtime, Scope, StepHandle
from governor.clock import Clock
from governor.engine.engine import Engine
from governor.engine.policy import CompiledProtocol
from governor.engine.policy_provider import PolicyProvider
from governor.engine.run_manager import RunManager
from governor.engine.runtime import EngineRuntime
from governor.errors import RunStopped
from governor.operations.spec import OperationSpec
from governor.records import Kind, StepStatus
from governor.stores import open_store
from governor.stores.client import StoreClient
from governor.util.drivers import Driver

_runtime: EngineRuntime | None = None
"""Its store holds only the turns of rate limits, which go by the operation's name."""
_lock = threading.Lock()


class _ErrorEnvelope(dict[str, Any]):
    """Tells the envelope of a failure from a result that looks like one."""


class _OperationCall(Call):
    kind: Kind = "tool"

    def __init__(self, spec: OperationSpec, args: Mapping[str, Any]) -> None:
        self.name, self.args, self.declared, self._spec = spec.name, args, spec.declared, spec

    def on_start(self, step: StepHandle) -> None:
        self._step = step

    def run(self) -> Any:
        return self._spec.run(self.args, self._step)

    async def arun(self) -> Any:
        return await self._spec.arun(self.args, self._step)

    def control_flow_status(self, error: BaseException) -> StepStatus | None:
        # LangGraph pauses with an exception, which an operation in an unwrapped graph may raise.
        pauses = any(kind.__name__ == "GraphBubbleUp" for kind in type(error).__mro__)
        return "cancelled" if pauses or isinstance(error, RunStopped) else super().control_flow_status(error)

    def error_result(self, content: Mapping[str, Any]) -> Any:
        return _ErrorEnvelope(content)


def enclosing_runtime() -> Runtime | None:
    """That of the Governor in whose run the caller is."""
    return next((each for each in reversed(list(SCOPES.get())) if each is not _runtime), None)


async def call_standalone(spec: OperationSpec, args: Mapping[str, Any], driver: Driver) -> dict[str, Any]:
    runtime = _runtime or _create_runtime()
    invocation = runtime.invocation(InvocationInfo("execute_tool", spec.name), Scope())
    await invocation.open(driver)
    result = (await runtime.pipeline.take_step(_OperationCall(spec, args), invocation, None, driver)).unwrap()
    return dict(result) if isinstance(result, _ErrorEnvelope) else {"status": "success", "data": result}


def _create_runtime() -> EngineRuntime:
    global _runtime
    with _lock:
        if _runtime is None:
            policies, client = PolicyProvider(CompiledProtocol(None)), StoreClient(open_store("memory://"))
            engine = Engine(policies, client, Clock(), tracer_provider=NoOpTracerProvider())
            _runtime = EngineRuntime(RunManager(engine))
        return _runtime
