"""A saved message, whichever format it was in, and the helpers that the formats share."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from governor.budget.prices import Usage
from governor.tuning.history.model import part_text
from governor.util.serialization import fix_surrogates, maybe_parse_json

Json = dict[str, Any]

ROLES = {
    **dict.fromkeys(("user", "human"), "human"),
    **dict.fromkeys(("assistant", "ai", "model"), "ai"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function"), "tool"),
}


class MessageError(Exception):
    """The text completes a sentence that starts with the message's position."""


class SavedToolCall(NamedTuple):
    id: Any
    name: str
    args: Any
    """A dict, or the raw text if it is not a JSON object."""
    hosted: bool = False
    """The provider ran it, so no rule applies to it."""


@dataclass(slots=True)
class SavedMessage:
    role: str
    """`human`, `ai`, `system` or `tool`."""
    content: Any = ""
    tool_calls: list[SavedToolCall] = field(default_factory=list)
    tool_call_id: Any = None
    name: str | None = None
    failed: bool = False
    unmarked: bool = False
    needs_call: bool = True
    """False for OpenAI's older `function` message, which may stand alone."""
    model: str | None = None
    provider: str | None = None
    usage: Usage | None = None
    is_reply_part: bool = False
    """It continues the reply before it, if there is one."""

    def as_data(self) -> Json:
        """The message as a stored model call represents it."""
        data: Json = {"role": self.role, "content": self.content}
        if self.name:
            data["name"] = self.name
        if self.tool_calls:
            data["tool_calls"] = [{"name": each.name, "args": each.args} for each in self.tool_calls]
        if self.failed:
            data["status"] = "error"
        return data


def role_of(name: Any) -> str:
    if (role := ROLES.get(str(name).lower())) is None:
        raise MessageError(f"has the role {name!r:.40}. Use system, user, assistant or tool")
    return role


def read_content(content: Any) -> Any:
    """Text, or the list of blocks if they are not all text."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        return json.dumps(content, ensure_ascii=False)
    texts = [text for part in content if (text := part_text(part)) is not None]
    return "\n".join(texts) if len(texts) == len(content) else content


def text_block(text: Any) -> Json:
    return {"type": "text", "text": text}


def tool_call(id: Any, name: Any, args: Any, *, hosted: bool = False) -> SavedToolCall:
    """For an API that gives arguments as an object, so that anything else is a fault of the record."""
    if not (name := as_text(name)):
        raise MessageError("has a tool call with no `name`")
    if not isinstance(args := maybe_parse_json(args), dict):
        raise MessageError(f"has a call to {name:.80} whose arguments are missing, or are not a JSON object")
    return SavedToolCall(id, name, args, hosted)


def tool_result(id: Any, content: Any, failed: bool | None, name: Any = None) -> SavedMessage:
    """`failed` is `None` if the record does not say."""
    result = SavedMessage("tool", read_content(content), tool_call_id=id, name=as_text(name))
    result.failed, result.unmarked = bool(failed), failed is None
    return result


def read_usage(
    input: Iterable[Any], output: Iterable[Any], cached: Any = 0, written: Any = 0
) -> Usage | None:
    """`input` and `output` are the counts that add up to each."""

    def count(value: Any) -> int:
        return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0

    usage = Usage(sum(map(count, input)), sum(map(count, output)), count(cached), count(written))
    return usage if usage.input or usage.output else None


def fields_of(value: Any) -> Json:
    """An object's fields that are not `None`, under their `plain_name`s."""
    return {plain_name(key): item for key, item in as_dict(value).items() if item is not None}


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """The same for `toolUse`, `tool_use` and `tool-use`, since SDKs dump their types in each."""
    return name.lower().replace("_", "").replace("-", "")


def as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_text(value: Any) -> str | None:
    return fix_surrogates(value) if isinstance(value, str) else None
