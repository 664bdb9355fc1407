"""Reads who wrote each message of a recorded prompt."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from governor.adapter import Passage
from governor.tuning.history.formats import read_messages
from governor.tuning.history.messages import MessageError
from governor.tuning.history.model import REFUSAL_CODES, content_text, reported_code


def passages_in(messages: Sequence[Any]) -> Iterator[Passage]:
    """A recording does not say who wrote a message in the user's role, so each is taken for the user's."""
    calls: list[dict[str, Any]] = []
    for message in _in_stored_form(messages):
        role, text = message.get("role"), content_text(message.get("content"))
        if role == "ai":
            calls = message.get("tool_calls", [])
        elif role in ("human", "system"):
            yield Passage("user" if role == "human" else "prompt", text)
        elif role in ("tool", "function") and (code := reported_code(text)) not in REFUSAL_CODES:
            failed = "status" in message or code is not None
            # Call ids are not recorded. A result with no name may be that of any call in the reply.
            names = {message["name"]} if "name" in message else {each["name"] for each in calls}
            for name in names or [None]:
                args = [each["args"] for each in calls if each["name"] == name]
                yield Passage("result", text, name, args, failed)


def _in_stored_form(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """A request that was made with a provider's SDK is recorded in that provider's format."""
    found: list[dict[str, Any]] = []
    for message in (each for each in messages if isinstance(each, dict)):
        if message.get("role") in ("human", "ai", "system", "tool"):
            found.append(message)
            continue
        with suppress(MessageError):
            for each in read_messages(message):
                data = each.as_data()
                if each.is_reply_part and found and found[-1]["role"] == "ai":
                    data["tool_calls"] = [*found.pop().get("tool_calls", ()), *data.get("tool_calls", ())]
                found.append(data)
    return found
