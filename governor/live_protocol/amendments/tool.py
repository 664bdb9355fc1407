"""`gov.amendment_tool()`: how an agent asks for a limit to be changed."""

import warnings
from typing import Any, cast

from pydantic import BaseModel, Field

from governor.adapter import SCOPES, registry
from governor.engine.invocation import Invocation
from governor.engine.runtime import EngineRuntime
from governor.errors import GovernorError, ProtocolError, StoreError
from governor.live_protocol.amendments.keys import LimitValue
from governor.live_protocol.amendments.requests import TOOL, submit


class AmendmentArguments(BaseModel):
    key: str = Field(
        description="The limit, such as tools.search.constraints.max_calls_per_task for a tool named search, "
        "or budget.total."
    )
    value: LimitValue = Field(description="Its new value, such as 10.")
    reason: str = Field(description="What you could not do under the limit, and why this value is enough.")


def amendment_tool(runtime: EngineRuntime) -> Any:
    def request_change(key: str, value: LimitValue, reason: str) -> str:
        invocation = cast(Invocation, SCOPES.get()[runtime].invocation)
        tools = {*runtime.tools, *invocation.info.tools} - {TOOL}
        try:
            amendment = submit(invocation.run, tools, key, value, reason)
        except ProtocolError as error:
            raise GovernorError(f"The request was not made. {error}") from None
        except StoreError:
            raise GovernorError("The request cannot be stored now. Go on without it.") from None
        return (
            f"The request {amendment.id} ({amendment.change}) waits for a person. Nothing changes in this run: "
            "finish as well as you can within the limit, and say what is left undone."
        )

    if runtime.engine.policies.current.policy("tool", TOOL).is_unlisted:
        warnings.warn(
            f"unlisted_tools: deny refuses {TOOL}, so the agent cannot ask for changes. Add it under tools.",
            stacklevel=3,
        )
    request_change.__doc__ = (
        "Ask a person to change a limit that keeps you from finishing the task. "
        "They decide later, and this run keeps its limits whatever they decide."
    )
    return registry.primary().builtin_tool(runtime, request_change, TOOL, AmendmentArguments)
