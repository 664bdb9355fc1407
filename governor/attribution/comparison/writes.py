"""Tells the tool calls that changed something from those that did not."""

import re
from collections.abc import Sequence

from governor.attribution.comparison.arguments import has_only_wording, name_words
from governor.protocol import Protocol
from governor.protocol.model import HANDOFF_PREFIXES
from governor.records import Step

_READ_VERB = re.compile(
    "browse|calculate|check|compute|count|describe|fetch|find|get|grep|inspect|list|look|lookup|ls|query|read"
    "|retrieve|search|show|think|validate|verify|view"
)
_WRITE_VERB = re.compile(
    "add|append|apply|book|cancel|clear|close|create|delete|edit|execute|insert|mark|modify|move|post|put"
    "|remove|reset|run|save|send|set|submit|update|upsert|write"
)


class ReadOnlyTools:
    """The tools that only read: as `protocol` says, else as was recorded, else by the verb in the name."""

    def __init__(self, calls: Sequence[Step], protocol: Protocol | None) -> None:
        marks: dict[str, bool | None] = {}
        for call in calls:
            marks[call.name] = marks.get(call.name) if call.read_only is None else call.read_only
        if protocol is not None:
            marks = {name: protocol.is_read_only(name, mark) for name, mark in marks.items()}
        writers = {call.name for call in calls if not (_is_handoff(call) or _sounds_read_only(call.name))}
        self.guessed = {name: name not in writers for name, mark in marks.items() if mark is None}
        """Whether each tool that nothing marks is taken to read."""
        self._names = {name for name, mark in (marks | self.guessed).items() if mark}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def is_write(self, call: Step) -> bool:
        """Whether the call changed something."""
        return call.name not in self and took_effect(call)


def took_effect(call: Step) -> bool:
    """Whether the tool ran, and reported no error. One whose result broke a contract did run."""
    if "answered" in call.marks or any(each.kind in ("error", "outage") for each in call.deviations):
        return False
    return call.status == "ok" or (
        call.status == "failed" and any(each.code == "OUTPUT_INVALID" for each in call.failures[-1:])
    )


def _is_handoff(call: Step) -> bool:
    """Whether it only passes the conversation on. A transfer of money has an amount."""
    return call.name.startswith(HANDOFF_PREFIXES) and has_only_wording(call)


def _sounds_read_only(name: str) -> bool:
    """The first verb decides, as in `list_books` and `mark_read`, unless another follows, as in `get_or_create`."""
    words = name_words(name)
    verbs = [word for word in words if _READ_VERB.fullmatch(word) or _WRITE_VERB.fullmatch(word)]
    deciding = verbs if {"and", "or"} & set(words) else verbs[:1]
    return bool(deciding) and all(map(_READ_VERB.fullmatch, deciding))
