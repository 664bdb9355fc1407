"""`AtomicOperation`. It only declares: the pipeline checks, rate-limits, times and retries a call."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from governor.adapter import registry
from governor.errors import ProtocolError, StepFailed
from governor.operations.spec import TRANSIENT_CODES, OperationSpec
from governor.operations.standalone import call_standalone, enclosing_runtime
from governor.util.drivers import ASYNC, SYNC, Driver, run_sync

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool


class _OperationMeta(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """The declarations are read after `__init__`, which may set them too."""
        operation = super().__call__(*args, **kwargs)
        vars(operation)["_definition"] = OperationSpec(operation)
        return operation


class AtomicOperation(metaclass=_OperationMeta):
    """Subclass it, set the attributes below, and define `run(self, **args)`, `async def arun`, or both.

    `undo(self, result, **args)`, sync or async, is optional: it reverses a call that returned `result`.
    """

    name: str
    description: str
    """What a model is told. By default, the class's docstring."""
    input_schema: Any
    """A JSON Schema, or a type that pydantic takes, for the object of the arguments."""
    output_schema: Any
    idempotent: bool = False
    timeout_seconds: float | None = None
    """The longest attempt."""
    rate_limit: str | None = None
    """As in a protocol: `30/minute`."""
    retries: int = 0
    """Further attempts after a NETWORK_ERROR, a TIMEOUT or RATE_LIMITED."""
    backoff_seconds: float = 0.5

    run: Callable[..., Any]
    arun: Callable[..., Any]
    undo: Callable[..., Any]

    _retried: tuple[str, ...] = TRANSIENT_CODES
    _read_only: bool | None = None
    _definition: OperationSpec

    def __setattr__(self, name: str, value: Any) -> None:
        if name in AtomicOperation.__annotations__ and "_definition" in vars(self):
            raise ProtocolError(
                f"The {name} of {self.name} was read when it was made. To change it, make another."
            )
        super().__setattr__(name, value)

    def __call__(self, /, **args: Any) -> dict[str, Any]:
        """Call the operation with `args`.

        Returns `{"status": "success", "data": ...}`, or `{"status": "error", "code": ..., "error_message": ...}`.
        """
        return run_sync(self._step(args, SYNC))

    async def acall(self, /, **args: Any) -> dict[str, Any]:
        """The same call, for async code."""
        return await self._step(args, ASYNC)

    def as_tool(self) -> BaseTool:
        """Return a LangChain tool that keeps these contracts, wrapped or not."""
        tool: BaseTool = registry.primary().operation_tool(self._definition)
        return tool

    async def _step(self, args: dict[str, Any], driver: Driver) -> dict[str, Any]:
        if enclosing_runtime() is None:
            return await call_standalone(self._definition, args, driver)
        tool = AtomicOperation.as_tool(self)  # Inside a run, a call to it is a step of that run.
        try:
            data = tool.invoke(args) if driver is SYNC else await tool.ainvoke(args)
        except StepFailed as failed:
            return {"status": "error", "code": failed.failure.code, "error_message": failed.failure.message}
        return {"status": "success", "data": data}
