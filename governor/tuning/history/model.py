"""A past run in the one form that `audit` and `suggest` read, whether it came from a store or a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from typing import Any, Final

from governor.budget.prices import Usage
from governor.records import Kind, RunStatus, RunSummary, Step, StepStatus


class _Unknown(Enum):
    UNKNOWN = "unknown"


UNKNOWN: Final = _Unknown.UNKNOWN
"""Content that was not kept whole. `None` would not do, since a tool may return it."""


@dataclass(slots=True)
class PastStep:
    """One attempt at a call. What the source does not tell is `UNKNOWN` for content, and else `None`."""

    id: str
    kind: Kind
    name: str
    status: StepStatus = "ok"
    """As it went then. A call that was never answered is `cancelled`."""
    args: Any = UNKNOWN
    """A tool's arguments, a node's input, or the messages that are new in a model's prompt."""
    result: Any = UNKNOWN
    """The value that contracts and conditions are given, before JSON text is parsed."""
    outline: Any = UNKNOWN
    """For a result that is unknown, a stand-in: the start of a text, an empty list, or an object with its keys."""
    text: str | None = None
    """The result as the model read it, or the words of the error."""
    error: str | None = None
    """The code of the call's own failure. A result that only broke a rule of the time has none."""
    unmarked: bool = False
    """Its message had no `status`, as in OpenAI's form, so the result may be an error that nothing marks."""
    input_hash: str | None = None
    output_hash: str | None = None
    input_size: int | None = None
    """In bytes. A model's is that of its whole prompt, without the tools."""
    started: float | None = None
    """Seconds since the epoch."""
    seconds: float | None = None
    provider: str | None = None
    usage: Usage | None = None
    usd: Decimal | None = None
    attempt: int = 1
    parent: str | None = None
    place: str | None = None
    """In a file, where a person finds it, such as `message 12`."""
    stored: Step | None = None

    @property
    def ran(self) -> bool:
        """Whether it counts as a call. One that paused ran again, as another step."""
        return self.status not in ("refused", "interrupted")

    @property
    def heard(self) -> list[tuple[str, str]] | None:
        """As `ModelCall.heard`: what was new to a model, as (`user` or `result`, text)."""
        if self.args is UNKNOWN:
            return None
        sources = {"human": "user", "tool": "result"}
        return [
            (sources[message["role"]], words_of(message.get("content")))
            for message in (self.args if self.kind == "model" else ())
            if isinstance(message, dict) and message.get("role") in sources and "status" not in message
        ]


@dataclass(slots=True)
class PastRun:
    id: str
    """A stored run's id, or a conversation's place, such as `chats.jsonl, line 3`."""
    origin: str
    """`store`, or the file's path."""
    steps: Sequence[PastStep]
    """In the order in which they started."""
    thread: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """A stored run's labels, or the short fields beside a record's messages."""
    status: RunStatus | None = None
    summary: RunSummary | None = None
    after_a_gap: bool = False
    """The run before it on its thread was not selected."""


def words_of(content: Any) -> str:
    """The text in a message's content, as LangChain's `text` gives it."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    return "".join(part if isinstance(part, str) else text_in(part) or "" for part in content)


def text_in(part: Any) -> str | None:
    is_text = isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")
    return part["text"] if is_text and isinstance(part.get("text"), str) else None
