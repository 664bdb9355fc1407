"""The nodes and tools that a graph is seen to have."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.constants import START
from langgraph.pregel import Pregel

from governor.engine import approvals
from governor.engine.engine import Engine
from governor.engine.policy import CompiledProtocol
from governor.errors import ProtocolError
from governor_langchain.compat.private_api import functions_of
from governor_langchain.wrap.node import MARK


@dataclass
class Inventory:
    nodes: set[str] = field(default_factory=set)
    tools: dict[str, BaseTool] = field(default_factory=dict)

    def needs_a_person(self, rulebook: CompiledProtocol) -> str | None:
        """The name of a part that may have to ask one."""
        if not rulebook.asks:
            return None
        named = [*(("tool", name) for name in self.tools), *(("node", name) for name in sorted(self.nodes))]
        return next(
            (
                name
                for kind, name in [*named, ("model", "A model call")]
                if rulebook.policy(kind, name).may_ask
            ),
            None,
        )


def inventory_of(graph: Pregel[Any], into: Inventory | None = None) -> Inventory:
    found = into or Inventory()
    for name, node in graph.nodes.items():
        if name != START:
            found.nodes.add(name)
            found.nodes.update(
                getattr(each, MARK)[1] for each in functions_of(node.bound).values() if hasattr(each, MARK)
            )
            found.tools = {**getattr(node.bound, "tools_by_name", {}), **found.tools}
            for subgraph in node.subgraphs:
                if isinstance(subgraph, Pregel):
                    inventory_of(subgraph, found)
    return found


def check_that_nobody_is_asked(engine: Engine, rulebook: CompiledProtocol, graph: Pregel[Any]) -> None:
    """For a graph that cannot pause. A version that arrives later must not fail every run, so it is only logged."""
    if rulebook.asks and (name := inventory_of(graph).needs_a_person(rulebook)) is not None:
        if engine.follower is None:
            raise ProtocolError(approvals.NO_CHECKPOINTER.format(what=name))
        engine.follower.cannot_ask(name)
