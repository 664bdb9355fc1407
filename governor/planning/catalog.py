"""The operations that a plan can use, by name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from governor.adapter import registry
from governor.contracts.json_schema import SchemaCheck
from governor.contracts.schema_view import SchemaView
from governor.errors import ProtocolError
from governor.plan_format.binding import Signature
from governor.planning.host import PlanHost, PlanTool
from governor.util.error_text import quoted


@dataclass(frozen=True)
class Catalog:
    tools: dict[str, PlanTool] = field(default_factory=dict)
    signatures: dict[str, Signature] = field(default_factory=dict)


def catalog(operations: Any) -> Catalog:
    """`operations` is a list, or a dict by the names that plans use."""
    adapter = registry.primary()
    if isinstance(operations, str) or adapter.is_tool(operations) or not isinstance(operations, Iterable):
        kind = "class" if isinstance(operations, type) else type(operations).__name__
        raise ProtocolError(f"Operations come as a list, not as a {kind}.")
    host: PlanHost = adapter.plan_host()
    found, originals = Catalog(), dict[str, Any]()
    named = operations.items() if isinstance(operations, Mapping) else ((None, each) for each in operations)
    for name, operation in named:
        tool = host.plan_tool(operation, name)
        if name not in (None, tool.name):
            raise ProtocolError(
                f"The key {quoted(name)} holds {quoted(tool.name)}. Rules go by name: use one."
            )
        if originals.setdefault(tool.name, operation) is not operation:
            raise ProtocolError(f"Two operations are named {quoted(tool.name)}. Rename one.")
        found.tools[tool.name], found.signatures[tool.name] = tool, _signature(tool)
    return found


def _signature(tool: PlanTool) -> Signature:
    """Its arguments are checked as they will be when it runs, so that no plan is refused that would have worked."""
    try:
        validate = tool.validate or SchemaCheck(tool.input_schema).violations
    except ProtocolError:
        validate = SchemaCheck({}).violations
    return Signature(
        tool.description, SchemaView(tool.input_schema), SchemaView(tool.output_schema), validate
    )
