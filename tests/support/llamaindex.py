"""A scripted LLM for LlamaIndex, which sends no request."""

from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse, LLMMetadata, TextBlock, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from pydantic import PrivateAttr

USAGE = {"prompt_tokens": 10, "completion_tokens": 10}


def call(name, /, **args):
    """A reply that calls a tool. A list of them is one reply that calls several."""
    return name, args


class ScriptedLLM(MockFunctionCallingLLM):
    """Gives its replies in order. `requests` has the messages, tools and limit of each call."""

    model: str = "scripted"
    max_tokens: int | None = None
    _replies: Any = PrivateAttr()
    _requests: list = PrivateAttr()

    def __init__(self, *replies, model="scripted"):
        super().__init__()
        self.model, self._replies, self._requests = model, list(replies), []

    @property
    def requests(self):
        return self._requests

    @property
    def metadata(self):
        return LLMMetadata(is_function_calling_model=True, is_chat_model=True, context_window=100_000)

    def chat(self, messages, tools=(), **kwargs):
        names = [each.metadata.name for each in tools]
        self._requests.append({"messages": list(messages), "tools": names, "limit": self.max_tokens})
        if isinstance(reply := self._replies.pop(0), Exception):
            raise reply
        if isinstance(reply, str):
            blocks = [TextBlock(text=reply)]
        else:
            blocks = [
                ToolCallBlock(tool_call_id=f"call{len(messages)}-{at}", tool_name=name, tool_kwargs=args)
                for at, (name, args) in enumerate(reply if isinstance(reply, list) else [reply])
            ]
        message = ChatMessage(role="assistant", blocks=blocks)
        return ChatResponse(message=message, delta=message.content, additional_kwargs=USAGE)

    async def astream_chat(self, messages, **kwargs):
        async def chunks():
            yield self.chat(messages, **kwargs)

        return chunks()
