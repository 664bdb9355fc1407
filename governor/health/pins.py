"""The definition that a tool is held to, and what has been seen of the tool since."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from governor.health.definitions import ToolDefinition, ToolVerdict, compare
from governor.health.repository import Repository
from governor.records import Record
from governor.stores.base import Store

REMEMBERED = 32
"""Digests in each of a pin's lists."""


class Drift(NamedTuple):
    reasons: tuple[str, ...]
    accepted: bool = False
    """The change is in order, but the tool object was loaded before it."""

    def mend(self, task: str, tool: str) -> str:
        if self.accepted:
            return "The application must load its tools again"
        return f"An operator can accept the change with `{accept_command(task, tool)}`"


class Pin(Record):
    pinned: ToolDefinition
    latest: ToolDefinition | None = None
    """The newest definition, where that is not the pinned one."""
    checked: bool = False
    """`check_tools` has seen the tool, so a tool defined in code is held to the pin too."""
    since: tuple[str, ...] = ()
    """Digests of the other definitions that were seen under this pin."""
    former: tuple[str, ...] = ()
    """Digests of those that were seen before this one was accepted."""

    @property
    def verdict(self) -> ToolVerdict:
        return compare(self.pinned, self.latest or self.pinned)

    def knows(self, digest: str) -> bool:
        return digest == self.pinned.digest or digest in self.since or digest in self.former

    def seeing(self, seen: ToolDefinition, *, checked: bool) -> Pin:
        """A check says what the tool is now. A call may be made with an old object, so only a new one is news."""
        if not checked and self.knows(seen.digest):
            return self
        latest = None if seen.digest == self.pinned.digest else seen
        since = self.since if latest is None else _last(*self.since, seen.digest)
        return self.model_copy(update={"latest": latest, "since": since, "checked": self.checked or checked})

    def accepting(self) -> Pin:
        if self.latest is None:
            return self
        former = _last(*self.former, *self.since, self.pinned.digest)
        return Pin(pinned=self.latest, checked=self.checked, former=former)

    def drift(self, held: ToolDefinition, *, served: bool) -> Drift | None:
        """Why a tool object with the definition `held` must not be called."""
        allowed = held.digest in self.former and held.digest not in self.since
        if not allowed and (reasons := _breaks(self.pinned, held)):
            return Drift(reasons)
        if not served:
            return None
        # A served tool's object is only a copy of what its server once said.
        current = self.latest if self.checked and self.latest else self.pinned
        if reasons := _breaks(self.pinned, current):
            return Drift(reasons)
        superseded = allowed or (self.checked and self.knows(held.digest))
        if superseded and (reasons := _breaks(held, current)):
            return Drift(reasons, accepted=True)
        return None


def pins_of(store: Store, task: str) -> Repository[Pin]:
    return Repository(store, task, Pin, "pins")


def sight(pins: Repository[Pin], tool: str, seen: ToolDefinition, *, checked: bool) -> Pin:
    """Note a definition. The first is pinned."""

    def seeing(pin: Pin | None) -> Pin:
        return (pin or Pin(pinned=seen)).seeing(seen, checked=checked)

    return seeing(pins.change(tool, seeing)[1])


def accept_command(task: str, tool: str) -> str:
    return shlex.join(["governor", "tools", "--task", task, "--accept", tool])


def _breaks(old: ToolDefinition, new: ToolDefinition) -> tuple[str, ...]:
    found = compare(old, new)
    return found.reasons if found.verdict == "breaking" else ()


def _last(*digests: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reversed(digests)))[:REMEMBERED][::-1]
