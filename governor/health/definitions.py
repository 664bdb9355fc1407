"""A tool's definition, and what a change to it means for those who call the tool."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from governor.contracts.compatibility import DEFAULT, LOST, REQUIRED, Narrowing, narrowings
from governor.contracts.schema_model import TooComplex
from governor.records import Record
from governor.util.serialization import fix_surrogates, to_jsonable, to_payload

_EASED = {LOST: "is a new optional parameter", REQUIRED: "is no longer required"}
"""What a narrowing from the new definition back to the old one means, read forwards."""
_UNREADABLE = (
    TooComplex,
    RecursionError,
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)


class ToolVerdict(Record):
    verdict: Literal["ok", "new", "compatible", "breaking", "unhealthy"]
    reasons: tuple[str, ...] = ()


class ToolDefinition(Record):
    description: str = ""
    parameters: Any = None

    @classmethod
    def of(cls, shown: Mapping[str, Any]) -> ToolDefinition:
        return cls.model_validate(to_jsonable(shown) or {})

    @cached_property
    def digest(self) -> str:
        return to_payload({"description": self.description, "parameters": self.parameters}).hash


def compare(old: ToolDefinition, new: ToolDefinition) -> ToolVerdict:
    """Whether the calls that fitted `old` still fit `new`, and mean the same."""
    if old.digest == new.digest:
        return ToolVerdict(verdict="ok")
    reasons = [] if old.description == new.description else ["the description is reworded"]
    if to_payload(old.parameters).hash != to_payload(new.parameters).hash:
        try:
            if broken := narrowings(old.parameters, new.parameters):
                return ToolVerdict(verdict="breaking", reasons=tuple(map(_said, broken)))
            eased = [each for each in narrowings(new.parameters, old.parameters) if DEFAULT not in each.what]
        except _UNREADABLE:
            reason = "the parameters have changed, and their schema is malformed or too complex to compare"
            return ToolVerdict(verdict="breaking", reasons=(reason,))
        notes = [_said(each._replace(what=_EASED.get(each.what, "takes more than before"))) for each in eased]
        reasons += dict.fromkeys(notes) or ["the parameters take the same, but are worded differently"]
    return ToolVerdict(verdict="compatible", reasons=tuple(reasons))


def _said(change: Narrowing) -> str:
    subject = f"`{change.path.removeprefix('.')}`" if change.path else "the tool"
    return fix_surrogates(f"{subject} {change.what}")
