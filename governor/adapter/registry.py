"""How the core finds adapters. Each is imported only once it is needed."""

import functools
import pkgutil
import sys
from typing import Any, cast

from governor.adapter.base import Adapter, ToolkitAdapter

ADAPTERS = {
    "langchain_core": "governor_langchain.adapter:LangChainAdapter",
}
"""Each adapter's class, by a module that is imported wherever its framework is used."""
TOOLKIT = "langchain_core"


def toolkit() -> ToolkitAdapter:
    return cast(ToolkitAdapter, _load(ADAPTERS[TOOLKIT]))


def adapter_for(target: Any) -> Adapter:
    """The adapter that accepts `target`, or else the toolkit, whose error says what can be wrapped."""
    return next((adapter for adapter in load_adapters() if adapter.accepts(target)), None) or toolkit()


def load_adapters() -> list[Adapter]:
    """Those whose frameworks are in use, and the toolkit, whose framework may yet be imported inside a run."""
    return [
        _load(path)
        for framework, path in ADAPTERS.items()
        if framework == TOOLKIT or framework in sys.modules
    ]


@functools.cache
def _load(path: str) -> Adapter:
    adapter: Adapter = pkgutil.resolve_name(path)()
    return adapter
