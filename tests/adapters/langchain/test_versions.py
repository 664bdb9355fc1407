import subprocess
import sys

import pytest

from governor import Governor, ProtocolError
from governor_langchain import versions

WRAP_AFTER = """
from langchain_core.runnables import RunnableLambda
import langgraph.prebuilt, langgraph.pregel._algo
from governor import Governor, ProtocolError

{change}
gov = Governor(store="memory://")
try:
    gov.wrap(RunnableLambda(str))
except ProtocolError as error:
    print(error)
"""


@pytest.mark.parametrize(
    "part", ["langgraph.prebuilt.ToolNode._execute_tool_sync", "langgraph.pregel._algo.LazyAtomicCounter"]
)
def test_wrapping_names_a_missing_private_part_and_the_supported_versions(part):
    program = WRAP_AFTER.format(change=f"del {part}")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert part in done.stdout, done.stderr
    supported = done.stdout.partition("the range that it supports")[2]
    assert all(f'"{name}<2,>=1.' in supported for name in ("langchain", "langchain-core", "langgraph"))


def test_a_missing_private_module_is_reported_too(monkeypatch):
    monkeypatch.setitem(versions.PRIVATE_PARTS, "langgraph._moved", "helper")
    with pytest.raises(ProtocolError, match=r"langgraph\._moved\.helper"):
        Governor(store="memory://").wrap([])
