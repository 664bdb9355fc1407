"""The formats of saved messages. A new one is a module with `matches` and `read`, and a line here."""

from typing import Any, Protocol

from governor.tuning.history.formats import (
    anthropic,
    bedrock,
    gemini,
    langchain,
    openai_chat,
    openai_responses,
)
from governor.tuning.history.messages import Json, MessageError, SavedMessage

FORMAT_NAMES = "OpenAI, Anthropic, Bedrock Converse, Gemini or LangChain"


class MessageFormat(Protocol):
    def matches(self, item: Json) -> bool:
        """Whether the item is a message or a whole response in this format."""

    def read(self, item: Json) -> list[SavedMessage]:
        """The messages that it holds, in order. Raises `MessageError`."""


FORMATS: tuple[MessageFormat, ...] = (openai_responses, gemini, bedrock, anthropic, openai_chat)
"""An item is in the first that matches. Plain text reads the same in each, and is left to the last."""


def is_message(item: Any) -> bool:
    data = langchain.unwrap(item)
    return isinstance(data, dict) and any(each.matches(data) for each in FORMATS)


def read_messages(item: Any) -> list[SavedMessage]:
    """Raises `MessageError`."""
    if isinstance(data := langchain.unwrap(item), dict):
        for each in FORMATS:
            if each.matches(data):
                return each.read(data)
    raise MessageError(
        f"is not a message in the format of {FORMAT_NAMES}: it has no `role`, nor a known `type`"
    )
