"""How the core finds adapters. Each is imported only once it is needed."""

import functools
import pkgutil
import sys
from typing import Any, cast

from governor.adapter.base import Adapter, PrimaryAdapter

ADAPTERS = {
    "langchain_core": "governor_langchain.adapter:LangChainAdapter",
    "llama_index_instrumentation": "governor_llamaindex.adapter:LlamaIndexAdapter",
}
"""Each adapter's class, by a module that is imported wherever its framework is used."""
PRIMARY = "langchain_core"
REQUEST_HOOKS = "governor_http.hooks:install"


def primary() -> PrimaryAdapter:
    return cast(PrimaryAdapter, _load(ADAPTERS[PRIMARY]))


def adapter_for(target: Any) -> Adapter:
    """The adapter that accepts `target`, or else the primary one, whose error says what can be wrapped."""
    return next((adapter for adapter in adapters_in_use() if adapter.accepts(target)), None) or primary()


def adapters_in_use() -> list[Adapter]:
    """Those whose frameworks the application has imported."""
    return [_load(path) for framework, path in ADAPTERS.items() if framework in sys.modules]


@functools.cache
def install_request_hooks() -> None:
    """They stay for the life of the process, and act only inside a run."""
    pkgutil.resolve_name(REQUEST_HOOKS)()


@functools.cache
def _load(path: str) -> Adapter:
    adapter: Adapter = pkgutil.resolve_name(path)()
    return adapter
