"""What Governor's callback handlers share."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig

from governor.engine.engine import Engine
from governor.engine.scope import SCOPES, Scope
from governor.util.drivers import ASYNC, SYNC, run_sync
from governor_langchain.compat import private_api

NOWHERE = Scope()


class GovernorHandler(BaseCallbackHandler):
    raise_error = True
    run_inline = True
    scopes: Mapping[Engine, Scope] = {}
    """For a thread that was given the config, but not the context."""


class event:
    """A callback written once, as a coroutine that takes a driver, and run as its caller needs."""

    def __init__(self, method: Callable[..., Awaitable[None]]) -> None:
        self._method: Any = method

    def __get__(self, handler: Any, kind: type | None = None) -> Callable[..., Any]:
        if private_api.awaited_by_caller():

            async def awaited(*args: Any, **kwargs: Any) -> None:
                await self._method(handler, ASYNC, *args, **kwargs)

            return awaited
        return lambda *args, **kwargs: run_sync(self._method(handler, SYNC, *args, **kwargs))


def scope_of(engine: Engine, config: RunnableConfig) -> Scope:
    if (scope := SCOPES.get().get(engine)) is not None:
        return scope
    callbacks: Any = config.get("callbacks") or ()
    for handler in reversed(getattr(callbacks, "handlers", callbacks)):  # the innermost first
        if isinstance(handler, GovernorHandler) and engine in handler.scopes:
            return handler.scopes[engine]
    return NOWHERE


def with_handler(config: RunnableConfig | None, handler: BaseCallbackHandler) -> RunnableConfig:
    callbacks = (config or {}).get("callbacks") or []
    if isinstance(callbacks, list):
        callbacks = [*callbacks, handler]
    else:
        callbacks = callbacks.copy()
        callbacks.add_handler(handler, inherit=True)
    return {**(config or {}), "callbacks": callbacks}


def meter_here() -> BaseCallbackHandler:
    """A meter that knows the current steps, for a config that a user's code may take to a thread."""
    from governor_langchain.callbacks.observer import GovernorMeter

    return GovernorMeter(SCOPES.get())


def metered(config: Any) -> Any:
    return with_handler(config, meter_here()) if config else config


def _is_no_veto(record: logging.LogRecord) -> bool:
    """LangChain logs an exception from a handler as the handler's bug. From ours it is a refusal."""
    return not (
        isinstance(record.args, tuple) and record.args[:1] in (("GovernorMeter",), ("GovernorRoots",))
    )


logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_no_veto)
# A veto also leaves LangChain's announcements to the other handlers unmade.
warnings.filterwarnings("ignore", "coroutine 'ahandle_event' was never awaited", RuntimeWarning)
