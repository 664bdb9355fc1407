"""`AtomicOperation`. It only declares: the step path is what checks, paces, times and retries a call."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from governor.errors import ProtocolError
from governor.operations.definition import PASSING, OperationSpec
from governor.operations.standalone import governing_engine, step_alone
from governor.util.drivers import ASYNC, SYNC, Driver, run_sync

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool


class _Checked(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """The declarations are read after `__init__`, which may set them too."""
        operation = super().__call__(*args, **kwargs)
        vars(operation)["_definition"] = OperationSpec(operation)
        return operation


class AtomicOperation(metaclass=_Checked):
    """Subclass it, set the attributes below, and define `run(self, **args)`, `async def arun`, or both.

    `undo(self, result, **args)`, sync or async, is optional: it takes back a call that gave `result`.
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

    _retried: tuple[str, ...] = PASSING
    _definition: OperationSpec

    def __setattr__(self, name: str, value: Any) -> None:
        if name in AtomicOperation.__annotations__ and "_definition" in vars(self):
            raise ProtocolError(
                f"The {name} of {self.name} was read when it was made. To change it, make another."
            )
        super().__setattr__(name, value)

    def __call__(self, /, **args: Any) -> dict[str, Any]:
        """`{"status": "success", "data": ...}`, or `{"status": "error", "code": ..., "error_message": ...}`."""
        return run_sync(self._step(args, SYNC))

    async def acall(self, /, **args: Any) -> dict[str, Any]:
        """The same call, for async code."""
        return await self._step(args, ASYNC)

    def as_tool(self) -> BaseTool:
        """A LangChain tool that keeps these contracts, wrapped or not."""
        from governor_langchain.operations import tool_of

        return tool_of(self._definition)

    async def _step(self, args: dict[str, Any], driver: Driver) -> dict[str, Any]:
        if (engine := governing_engine()) is None:
            return await step_alone(self._definition, args, driver)
        from governor_langchain.operations import step_in

        return await step_in(engine, self._definition, args, driver)
