"""For the length of a replay, every model, tool and retriever in the process is governed.

A call that a user's own code makes can otherwise only be observed, and so would really be made.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool

from governor.engine.engine import Engine
from governor.engine.scope import SCOPES
from governor.replay.replayer import Rehearsal
from governor_langchain.callbacks.observer import ObservedRetriever
from governor_langchain.entry import agoverned, governed
from governor_langchain.wrap.model import govern_model
from governor_langchain.wrap.tool import govern_tool


class _Retrieval(ObservedRetriever):
    observed = handed_over = False

    def __init__(self, retriever: BaseRetriever, method: str, query: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(retriever.get_name(), query)
        self._make = functools.partial(getattr(retriever, method), query, *args, **kwargs)

    def run(self) -> Any:
        return self._make()

    async def arun(self) -> Any:
        return await self._make()

    def concluded(self, attempt: Any) -> None:
        pass

    def result_of(self, value: Any) -> Any:
        return [Document(each) if isinstance(each, str) else Document(**each) for each in value]


def _model(engine: Engine, model: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(govern_model(engine, model), method)(*args, **kwargs)


def _tool(engine: Engine, tool: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(govern_tool(engine, tool), method)(*args, **kwargs)


def _retriever(engine: Engine, retriever: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    call = _Retrieval(retriever, method, *args, **kwargs)
    return (governed if method == "invoke" else agoverned)(engine, call, ensure_config())


_PATCHES: list[tuple[type, tuple[str, ...], Callable[..., Any]]] = [
    (BaseChatModel, ("invoke", "ainvoke", "stream", "astream", "generate", "agenerate"), _model),
    (BaseTool, ("run", "arun"), _tool),
    (BaseRetriever, ("invoke", "ainvoke"), _retriever),
]


@contextmanager
def all_calls_intercepted(rehearsal: Rehearsal) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, methods, govern in _PATCHES:
            for method in methods:
                original = vars(owner)[method]
                undo.callback(setattr, owner, method, original)
                setattr(owner, method, _intercepting(rehearsal, original, govern))
        yield


def _intercepting(rehearsal: Rehearsal, original: Any, govern: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        scopes = [(engine, scope) for engine, scope in SCOPES.get().items() if scope.invocation]
        if not scopes:
            rehearsal.refuse(self.get_name())
        # Only a call that is let through live is ever executed, and with it whatever it calls.
        if not scopes or any(scope.attempt and scope.attempt.call.kind != "node" for _, scope in scopes):
            return original(self, *args, **kwargs)
        return govern(scopes[-1][0], self, original.__name__, *args, **kwargs)

    return method
