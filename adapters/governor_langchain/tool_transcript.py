"""Rewrites a conversation's tool calls as text, for a request that offers no tools.

Providers disagree about such a request: Bedrock rejects tool blocks without tools, and has no way to forbid their use.
Mistral rejects a user's message after a tool's. All accept text.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, merge_message_runs

from governor_langchain.messages import as_message, as_text

MIN_CHARACTERS = 80
"""The least that arguments or a result are cut to."""
_CUT = " [cut]"


class ToolTranscript:
    def __init__(self, messages: Sequence[Any]) -> None:
        self._messages = [as_message(each) or each for each in messages]

    @property
    def has_results(self) -> bool:
        return any(isinstance(each, ToolMessage) for each in self._messages)

    def reply_ids(self) -> list[str]:
        return [str(each.id) for each in self._messages if isinstance(each, AIMessage)]

    def messages(self, limit: int | None, note: str | None) -> list[BaseMessage]:
        """Each call's arguments and result are cut to `limit` characters. `note` comes last."""
        return merge_message_runs([*self._rewrite(limit), *([HumanMessage(note)] if note else [])])

    def size(self, limit: int | None) -> int:
        return sum(len(each.text) for each in self._rewrite(limit))

    def limit_for(self, size: float) -> int:
        """The highest limit at which the text has at most `size` characters, or else the lowest that there is."""
        limits = range(MIN_CHARACTERS + 1, int(size))
        return MIN_CHARACTERS + bisect_right(limits, size, key=self.size)

    def _rewrite(self, limit: int | None) -> Iterator[BaseMessage]:
        """Calls are shown with their results, and not in the model's turn, where it would imitate them."""
        calls: dict[str | None, str] = {}
        for message in self._messages:
            if isinstance(message, AIMessage):
                for call in message.tool_calls:
                    calls[call["id"]] = f"{call['name']} {_cut(as_text(call['args']), limit)}"
                if message.text.strip():
                    yield AIMessage(str(message.text))
            elif isinstance(message, ToolMessage):
                called = calls.get(message.tool_call_id) or message.name or "a tool"
                yield HumanMessage(f"<tool_result>\n{called}\n{_result(message, limit)}\n</tool_result>")
            else:
                yield message


def _result(message: ToolMessage, limit: int | None) -> str:
    """It cannot close its own tag, and so pass for the user's words."""
    text = str(message.text) or ("[not text]" if message.content else "")
    return _cut(text, limit).replace("</tool_result", "<\\/tool_result")


def _cut(text: str, limit: int | None) -> str:
    return text if limit is None or len(text) <= limit else text[: limit - len(_CUT)] + _CUT
