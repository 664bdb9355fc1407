"""MCP's tools and results, in a form that depends on no framework and on no version of the MCP SDK."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from governor.contracts.data import json_type
from governor.util.serialization import maybe_parse_json, to_jsonable
from governor.util.threads import cached_property

HINTS = {
    "readOnlyHint": "read_only_hint",
    "idempotentHint": "idempotent_hint",
    "destructiveHint": "destructive_hint",
}
"""Each by its name on the wire, with the one that version 2 of the SDK uses."""
WRAPPER_KEY = "result"
"""Structured content must be an object, so FastMCP puts any other value under this key."""


@dataclass(frozen=True, slots=True)
class McpTool:
    """What a server says of its tool. Nothing in it may loosen a rule, since the server need not be trusted."""

    output_schema: Mapping[str, Any] | None = None
    hints: Mapping[str, bool] = field(default_factory=dict)
    """Those of `HINTS` that it gives."""

    @classmethod
    def of(cls, definition: Any) -> Self:
        """From an SDK's `Tool`, or a mapping of the same fields."""
        schema, annotations = (
            _field(definition, "outputSchema", "output_schema"),
            _field(definition, "annotations"),
        )
        hints = {name: _field(annotations, name, other) for name, other in HINTS.items()}
        return cls(
            schema if isinstance(schema, Mapping) else None,
            {name: value for name, value in hints.items() if isinstance(value, bool)},
        )


class McpResult:
    """One result in its two forms: the content for a model, and the structured content for programs."""

    def __init__(self, content: Any, structured: Any, *, is_error: bool = False) -> None:
        """`content` is text, or a list of blocks unless all are text. `structured` is `None` if there is none."""
        self._content, self.structured, self.is_error = content, structured, is_error

    @classmethod
    def of(cls, result: Any) -> Self | None:
        """From a `CallToolResult` of the MCP SDK or of FastMCP. `None` for anything else."""
        if type(result).__name__ != "CallToolResult" or not isinstance(_field(result, "content"), list):
            return None
        texts = [_field(block, "text") for block in result.content]
        is_text = texts and all(isinstance(text, str) for text in texts)
        return cls(
            "\n".join(texts) if is_text else to_jsonable(result.content),
            _field(result, "structuredContent", "structured_content"),
            is_error=bool(_field(result, "isError", "is_error")),
        )

    @property
    def content(self) -> Any:
        return self._content

    @cached_property
    def is_wrapped(self) -> bool:
        """A tool that returns such an object itself has the key in its text too."""
        if not (isinstance(self.structured, dict) and list(self.structured) == [WRAPPER_KEY]):
            return False
        return bool(maybe_parse_json(self.content) != self.structured)

    @property
    def unwrapped(self) -> Any:
        return self.structured[WRAPPER_KEY] if self.is_wrapped else self.structured

    @cached_property
    def differs(self) -> bool:
        """Whether there is structured content, and the content is not just its JSON."""
        if self.structured is None or self.is_error:
            return False
        return self.unwrapped not in (self.content, maybe_parse_json(self.content))

    def value(self, expected_types: Collection[str] = ()) -> Any:
        """What a rule reads: the structured content, unless it expects a JSON type that only the text has."""
        if not self.differs:
            return self.content
        if expected_types and json_type(self.unwrapped) not in expected_types:
            text = self.content
            if isinstance(text, str) and {"string", json_type(maybe_parse_json(text))} & {*expected_types}:
                return text
        return self.unwrapped


def _field(thing: Any, *names: str) -> Any:
    """The last name is tried first on an object, since version 2 of the SDK may warn about the wire's."""
    if isinstance(thing, Mapping):
        return next((thing[name] for name in names if name in thing), None)
    return next((getattr(thing, name) for name in reversed(names) if hasattr(thing, name)), None)
