import functools

import pytest

from governor.adapter import registry
from tests.conformance.adapter.function_harness import FunctionHarness
from tests.conformance.adapter.langchain_harness import LangChainHarness
from tests.conformance.adapter.llamaindex_harness import LlamaIndexHarness
from tests.conformance.adapter.loop_harness import LoopHarness

HARNESSES = {
    "langchain": LangChainHarness,
    "llamaindex": LlamaIndexHarness,
    "loop": LoopHarness,
    "function": FunctionHarness,
}


@pytest.fixture(params=HARNESSES)
def conversation(request, drive, monkeypatch):
    """`conversation(gov, replies, tools)`, for each adapter, sync and async."""
    folder = "tests.conformance.adapter"
    monkeypatch.setitem(registry.ADAPTERS, f"{folder}.loop_framework", f"{folder}.loop_adapter:LoopAdapter")
    return functools.partial(HARNESSES[request.param], drive)
