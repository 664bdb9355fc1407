"""`gov.amendment_tool()`: how an agent asks for a limit to be changed."""

from __future__ import annotations

import warnings

from langchain_core.tools import BaseTool, StructuredTool, ToolException
from pydantic import BaseModel, Field

from governor.engine.engine import Engine
from governor.engine.guards.permissions import is_unlisted
from governor.engine.scope import SCOPES
from governor.errors import ProtocolError, StoreError
from governor.registry.amendments.keys import Value
from governor.registry.amendments.requests import TOOL, request
from governor_langchain.toolbox import TOOLS
from governor_langchain.wrap.dispatch import tool

_DESCRIPTION = (
    "Ask a person to change a limit that keeps you from finishing the task. "
    "They decide later, and this run keeps its limits whatever they decide."
)


class Request(BaseModel):
    key: str = Field(
        description="The limit, such as tools.search.constraints.max_calls_per_task for a tool named search, "
        "or budget.total."
    )
    value: Value = Field(description="Its new value, such as 10.")
    reason: str = Field(description="What you could not do under the limit, and why this value is enough.")


def amendment_tool(engine: Engine) -> BaseTool:
    def ask(key: str, value: Value, reason: str) -> str:
        invocation = SCOPES.get()[engine].invocation
        assert invocation is not None, "it is a governed tool"
        tools = {*engine.known_tools, *invocation.opening.notes.get(TOOLS, ())} - {TOOL}
        try:
            asked = request(invocation.run, tools, key, value, reason)
        except ProtocolError as error:
            raise ToolException(f"The request was not made. {error}") from None
        except StoreError:
            raise ToolException("The request cannot be stored now. Go on without it.") from None
        return (
            f"The request {asked.id} ({asked.change}) waits for a person. Nothing changes in this run: "
            "finish as well as you can within the limit, and say what is left undone."
        )

    if is_unlisted(engine.rulebook.policy("tool", TOOL)):
        warnings.warn(
            f"unlisted_tools: deny refuses {TOOL}, so the agent cannot ask for changes. Add it under tools.",
            stacklevel=3,
        )
    bare = StructuredTool.from_function(
        ask, name=TOOL, description=_DESCRIPTION, args_schema=Request, handle_tool_error=True
    )
    return tool(engine, bare, None)
