"""Carries an agent's conversation through a context that is saved at a pause.

LlamaIndex leaves out a memory that it cannot serialize, and the agent could then not be resumed.
"""

from typing import Any

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer
from workflows import Context

from governor.adapter import Runtime

KEY = "memory"


async def dump_memory(ctx: Context) -> dict[str, Any] | None:
    """Its keys are stored data."""
    if (memory := await ctx.store.get(KEY, default=None)) is None:
        return None
    return {
        "class": type(memory).__name__,
        "token_limit": getattr(memory, "token_limit", None),
        "messages": [each.model_dump(mode="json") for each in await memory.aget_all()],
    }


async def restore_memory(runtime: Runtime, ctx: Context, saved: dict[str, Any], given: Any) -> None:
    """Unless the context has one. `given` is the one that came with new input, if any did."""
    if await ctx.store.get(KEY, default=None) is not None:
        return
    if given is not None:
        await ctx.store.set(KEY, given)
        return
    if saved["class"] != ChatMemoryBuffer.__name__:
        runtime.warn_once(
            f"A saved context does not hold its {saved['class']}, so the agent goes on with a copy of the messages. "
            'To go on with your own, call `await handler.ctx.store.set("memory", memory)` before you answer.'
        )
    history = [ChatMessage.model_validate(each) for each in saved["messages"]]
    await ctx.store.set(KEY, ChatMemoryBuffer.from_defaults(history, token_limit=saved["token_limit"]))
