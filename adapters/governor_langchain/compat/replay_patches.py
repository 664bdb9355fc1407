"""Inside a replay, every model, tool and retriever is governed.

A call that a user's own code makes can otherwise only be observed, and so would really be made.
"""

import functools
from collections.abc import Callable
from typing import Any

from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool

from governor.adapter import SANDBOX, SCOPES, MethodPatch, Runtime
from governor.records import Kind
from governor_langchain.callbacks.observer import RetrieverCall
from governor_langchain.wrap.model import govern_model
from governor_langchain.wrap.tool import govern_tool


class _GovernedRetrieverCall(RetrieverCall):
    def __init__(
        self, runtime: Runtime, retriever: BaseRetriever, method: str, query: str, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(runtime, ensure_config(), retriever.get_name(), query)
        self._retrieve = functools.partial(getattr(retriever, method), query, *args, **kwargs)

    def run(self) -> Any:
        return self._retrieve()

    async def arun(self) -> Any:
        return await self._retrieve()

    def result_of(self, value: Any) -> Any:
        return [Document(each) if isinstance(each, str) else Document(**each) for each in value]


def _model(runtime: Runtime, model: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(govern_model(runtime, model), method)(*args, **kwargs)


def _tool(runtime: Runtime, tool: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(govern_tool(runtime, tool), method)(*args, **kwargs)


def _retriever(runtime: Runtime, retriever: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    call = _GovernedRetrieverCall(runtime, retriever, method, *args, **kwargs)
    return call.govern() if method == "invoke" else call.agovern()


_METHODS: list[tuple[Kind, type, tuple[str, ...], Callable[..., Any]]] = [
    ("model", BaseChatModel, ("invoke", "ainvoke", "stream", "astream", "generate", "agenerate"), _model),
    ("tool", BaseTool, ("run", "arun"), _tool),
    ("retriever", BaseRetriever, ("invoke", "ainvoke"), _retriever),
]


def replay_patches() -> list[MethodPatch]:
    return [
        MethodPatch(owner, name, functools.partial(_intercepting, kind, name, govern))
        for kind, owner, names, govern in _METHODS
        for name in names
    ]


def _intercepting(kind: Kind, name: str, govern: Callable[..., Any], original: Any) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (sandbox := SANDBOX.get()):
            return original(self, *args, **kwargs)
        scopes = [(runtime, scope) for runtime, scope in SCOPES.get().items() if scope.invocation]
        is_in_call = any(scope.step and scope.step.call.kind != "node" for _, scope in scopes)
        if not scopes:
            sandbox.on_ungoverned_call(kind, self.get_name())
        # Only a call that is let through live is ever executed, and with it whatever it may call.
        if not scopes or (is_in_call and sandbox.allows(kind)):
            return original(self, *args, **kwargs)
        return govern(scopes[-1][0], self, name, *args, **kwargs)

    return method
