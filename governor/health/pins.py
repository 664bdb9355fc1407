"""A tool's pinned definition, and the other definitions that have been observed since."""

import shlex
from functools import partial
from typing import NamedTuple

from governor.health.definitions import ToolDefinition, ToolVerdict, compare
from governor.health.repository import ToolRecordRepository
from governor.records import Record

MAX_DIGESTS = 32
"""The length limit of `Pin.since` and `Pin.former`."""


class Drift(NamedTuple):
    reasons: tuple[str, ...]
    accepted: bool = False
    """The change is acceptable, but the tool object was loaded before it."""

    def hint(self, task: str, tool: str) -> str:
        if self.accepted:
            return "The application must load its tools again"
        return f"An operator can accept the change with `{accept_command(task, tool)}`"


class Pin(Record):
    pinned: ToolDefinition
    latest: ToolDefinition | None = None
    """The newest definition, where that is not the pinned one."""
    checked: bool = False
    """`check_tools` has seen the tool, so a tool defined in code is checked against the pin too."""
    since: tuple[str, ...] = ()
    """Digests of the other definitions that were seen under this pin."""
    former: tuple[str, ...] = ()
    """Digests of the definitions that were seen before this one was accepted."""

    @property
    def verdict(self) -> ToolVerdict:
        return compare(self.pinned, self.latest or self.pinned)

    def knows(self, digest: str) -> bool:
        return digest == self.pinned.digest or digest in self.since or digest in self.former

    def with_observed(self, observed: ToolDefinition, *, checked: bool) -> "Pin":
        """Record a definition. A call may use a stale tool object, so without `checked` a known one is ignored."""
        if not checked and self.knows(observed.digest):
            return self
        latest = None if observed.digest == self.pinned.digest else observed
        since = self.since if latest is None else _most_recent(*self.since, observed.digest)
        return self.model_copy(update={"latest": latest, "since": since, "checked": self.checked or checked})

    def accept_latest(self) -> "Pin":
        if self.latest is None:
            return self
        former = _most_recent(*self.former, *self.since, self.pinned.digest)
        return Pin(pinned=self.latest, checked=self.checked, former=former)

    def drift(self, loaded: ToolDefinition, *, remote: bool) -> Drift | None:
        """Return why a tool object with the definition `loaded` must not be called, or None if it may be."""
        allowed = loaded.digest in self.former and loaded.digest not in self.since
        if not allowed and (reasons := _breaking_reasons(self.pinned, loaded)):
            return Drift(reasons)
        if not remote:
            return None
        # A remote tool's object is only a copy of an earlier answer from its server.
        current = self.latest if self.checked and self.latest else self.pinned
        if reasons := _breaking_reasons(self.pinned, current):
            return Drift(reasons)
        superseded = allowed or (self.checked and self.knows(loaded.digest))
        if superseded and (reasons := _breaking_reasons(loaded, current)):
            return Drift(reasons, accepted=True)
        return None


pin_repository = partial(ToolRecordRepository[Pin], Pin, "pins")


def accept_command(task: str, tool: str) -> str:
    return shlex.join(["governor", "tools", "--task", task, "--accept", tool])


def _breaking_reasons(old: ToolDefinition, new: ToolDefinition) -> tuple[str, ...]:
    found = compare(old, new)
    return found.reasons if found.verdict == "breaking" else ()


def _most_recent(*digests: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reversed(digests)))[:MAX_DIGESTS][::-1]
