"""The model of a past run that `audit` and `suggest` read, whether it came from a store or a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from typing import Any, Final

from governor.budget.prices import Usage
from governor.records import Kind, RunStatus, RunSummary, Step, StepStatus
from governor.util.serialization import maybe_parse_json

REFUSAL_CODES = ("TOOL_CALL_INVALID", "LOOP_DETECTED", "APPROVAL_DENIED", "TOOL_UNAVAILABLE", "TOOL_DRIFTED")


class _UnknownType(Enum):
    UNKNOWN = "unknown"


UNKNOWN: Final = _UnknownType.UNKNOWN
"""Marks content that was not recorded in full. `None` cannot, since a tool may return it."""


@dataclass(slots=True)
class PastStep:
    """One attempt at a call. Content that the source lacks is `UNKNOWN`; other missing fields are `None`."""

    id: str
    kind: Kind
    name: str
    status: StepStatus = "ok"
    """A call that was never answered is `cancelled`."""
    args: Any = UNKNOWN
    """A tool's arguments, a node's input, or the new messages in a model's prompt."""
    result: Any = UNKNOWN
    """The value that contracts and conditions receive, before JSON text is parsed."""
    outline: Any = UNKNOWN
    """What is known of an unknown result: the start of a text, an empty list, or an object's keys."""
    text: str | None = None
    """The result as the model read it, or the error message."""
    error: str | None = None
    """The code of the call's own failure. `None` if the result only broke a rule."""
    unmarked: bool = False
    """Its message had no `status`, as in OpenAI's format, so the result may be an error."""
    input_hash: str | None = None
    output_hash: str | None = None
    input_size: int | None = None
    """In bytes. For a model call, the whole prompt without the tool definitions."""
    started: float | None = None
    """Seconds since the epoch."""
    seconds: float | None = None
    provider: str | None = None
    usage: Usage | None = None
    usd: Decimal | None = None
    attempt: int = 1
    parent: str | None = None
    place: str | None = None
    """Its location in a file, such as `message 12`."""
    stored: Step | None = None

    @property
    def ended(self) -> float:
        return (self.started or 0.0) + (self.seconds or 0.0)

    @property
    def metered(self) -> Mapping[str, Any]:
        return self.stored.metered if self.stored else {}

    @property
    def is_free(self) -> bool:
        """Whether a model call was not billed, or came from the application's cache."""
        return bool(self.metered.get("unbilled") or self.metered.get("free"))

    @property
    def ran(self) -> bool:
        """Whether it counts as a call. An interrupted call runs again as another step."""
        return self.status not in ("refused", "interrupted")


@dataclass(slots=True)
class PastRun:
    id: str
    """A stored run's id, or a conversation's location, such as `chats.jsonl, line 3`."""
    origin: str
    """`store`, or the file's path."""
    steps: Sequence[PastStep]
    """In start order."""
    thread: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """A stored run's labels, or the short fields beside a record's messages."""
    status: RunStatus | None = None
    summary: RunSummary | None = None
    follows_skipped_run: bool = False
    """The previous run on its thread was filtered out."""

    @property
    def is_timed(self) -> bool:
        return all(step.started is not None for step in self.steps)


def reported_code(text: str) -> str | None:
    """The failure's code, if a tool's answer is Governor's report of one."""
    if text.startswith('"{'):  # A loop has encoded a report that was JSON text already.
        text = str(maybe_parse_json(text))
    match maybe_parse_json(text) if text.startswith('{"status": "error", "code": ') else None:
        case {"code": str(code), "error_message": str()}:
            return code
    return None


def content_text(content: Any) -> str:
    """The text of a message's content, as LangChain's `text` returns it."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    return "".join(part if isinstance(part, str) else part_text(part) or "" for part in content)


def part_text(part: Any) -> str | None:
    is_text = isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")
    return part["text"] if is_text and isinstance(part.get("text"), str) else None
