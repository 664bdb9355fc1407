"""Hashes what the hash of a call's input leaves out, and says how a call differs from a recorded one."""

import os
from collections.abc import Mapping
from typing import Any

from governor.adapter.calls import Call, ModelCall
from governor.util.fingerprints import fingerprint
from governor.util.serialization import Payload, to_payload

_TOOL = "tool "
_EXCERPT_BEFORE, _EXCERPT_AFTER = 20, 60


def call_parts(call: Call, input: Payload) -> dict[str, str]:
    """By name, the hash of each tool definition and other extra of a model call, or of a tool's opaque arguments.

    The keys are stored data.
    """
    if call.kind == "tool":
        return {"input": more} if (more := fingerprint(call.sent_args, input)) else {}
    parts = dict(call.extras) if isinstance(call, ModelCall) else {}
    if isinstance(parts.get("tools"), list):
        for tool in parts.pop("tools"):
            parts.setdefault(_TOOL + _tool_name(tool), []).append(tool)
    return {name: to_payload(value).hash for name, value in parts.items() if value}


def _tool_name(tool: Any) -> str:
    match tool:
        case {"name": str(name)} | {"function": {"name": str(name)}} | {"toolSpec": {"name": str(name)}}:
            return name
    return "definitions"


def changed_parts(recorded: Mapping[str, str], current: Mapping[str, str], *, only_tools: bool) -> list[str]:
    """A phrase for each part that differs."""
    phrases = []
    for name in sorted(recorded.keys() | current.keys()):
        if recorded.get(name) != current.get(name) and (name.startswith(_TOOL) or not only_tools):
            verb = "is new" if name not in recorded else "has changed" if name in current else "is gone"
            phrases.append(f"the {name} {verb}" if name.startswith(_TOOL) else f"`{name}` {verb}")
    return phrases


def first_difference(recorded: str, current: str) -> str:
    """An excerpt of each text, around the first character in which they differ."""
    at = len(os.path.commonprefix([recorded, current]))  # noqa: RUF071
    start, end = max(0, at - _EXCERPT_BEFORE), at + _EXCERPT_AFTER

    def excerpt(text: str) -> str:
        return "…" * bool(start) + text[start:end] + "…" * (len(text) > end)

    return f"`{excerpt(current)}` in place of `{excerpt(recorded)}`"
