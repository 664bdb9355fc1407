"""A tool's definition, and what a change to it means for its callers."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from governor.contracts.compatibility import NEW_DEFAULT, REMOVED, REQUIRED, BreakingChange, breaking_changes
from governor.contracts.schema_model import SCHEMA_ERRORS
from governor.records import Record
from governor.util.serialization import fix_surrogates, to_jsonable, to_payload
from governor.util.threads import cached_property

_RELAXED = {REMOVED: "is a new optional parameter", REQUIRED: "is no longer required"}
"""How to describe a change that is breaking only from the new definition to the old one."""


class ToolVerdict(Record):
    verdict: Literal["ok", "new", "compatible", "breaking", "unhealthy"]
    reasons: tuple[str, ...] = ()


class ToolDefinition(Record):
    description: str = ""
    parameters: Any = None

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        return cls.model_validate(to_jsonable(data) or {})

    @cached_property
    def digest(self) -> str:
        return to_payload({"description": self.description, "parameters": self.parameters}).hash


def compare(old: ToolDefinition, new: ToolDefinition) -> ToolVerdict:
    """Decide whether calls that were valid under `old` are still valid under `new`, with the same meaning."""
    if old.digest == new.digest:
        return ToolVerdict(verdict="ok")
    reasons = [] if old.description == new.description else ["the description is reworded"]
    if to_payload(old.parameters).hash != to_payload(new.parameters).hash:
        try:
            if broken := breaking_changes(old.parameters, new.parameters):
                reasons = [_describe(change, change.message) for change in broken]
                return ToolVerdict(verdict="breaking", reasons=tuple(reasons))
            backwards = breaking_changes(new.parameters, old.parameters)
        except SCHEMA_ERRORS:
            reason = "the parameters have changed, and their schema is malformed or too complex to compare"
            return ToolVerdict(verdict="breaking", reasons=(reason,))
        relaxed = (change for change in backwards if NEW_DEFAULT not in change.message)
        notes = [_describe(each, _RELAXED.get(each.message, "takes more than before")) for each in relaxed]
        reasons += dict.fromkeys(notes) or ["the parameters take the same, but are worded differently"]
    return ToolVerdict(verdict="compatible", reasons=tuple(reasons))


def _describe(change: BreakingChange, message: str) -> str:
    subject = f"`{change.path.removeprefix('.')}`" if change.path else "the tool"
    return fix_surrogates(f"{subject} {message}")
