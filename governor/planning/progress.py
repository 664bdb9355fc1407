"""Which of a plan's steps an earlier go has finished, and what the finished ones gave."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from governor.engine.calls import NOTHING
from governor.planning.checkpoints import Entry
from governor.planning.checks import CheckedStep
from governor.planning.references import references_in
from governor.telemetry.content import payload

Thaw = Callable[[str | None], Any]
"""Gives a kept value back, or `NOTHING`."""


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def call_hash(operation: str, args: Mapping[str, Any]) -> str | None:
    content = payload(args)
    return None if content.opaque else digest(operation, content.hash)


class Progress:
    """A step is known by its mark: its call as written, the inputs that it uses, and the marks that feed it.

    So a change to a step changes all that it feeds, and nothing else.
    """

    def __init__(self, entries: Mapping[str, Entry], own: Collection[str | None], thaw: Thaw) -> None:
        """`own` are the plan's outputs. Any other that an earlier plan gave is there for it to use."""
        self._entries, self._thaw = dict(entries), thaw
        self.outputs: dict[str, Any] = {}
        self.givers: dict[str, Entry] = {}
        """By output."""
        self.finished: dict[str, Entry] = {}
        """By step."""
        self.marks: dict[str, str] = {}
        self._spare: dict[str | None, list[Entry]] = defaultdict(list)
        latest = {entry.output: entry for entry in entries.values() if entry.finished}
        for name, entry in latest.items():
            if name is not None and name not in own and (value := thaw(entry.value)) is not NOTHING:
                self.outputs[name], self.givers[name] = value, entry

    def follow(
        self, steps: Sequence[CheckedStep], inputs: Mapping[str, Any], before: Collection[str]
    ) -> None:
        """`steps` are in dependency order. `before` are the marks of the plan that was last tried."""
        self._before, self._uses = set(before), Counter(step.operation for step in steps)
        self._mark(steps, inputs)
        read = {name for step in steps for name in step.reads}
        claimed = {*self.marks.values(), *(self.givers[name].mark for name in read & self.givers.keys())}
        for entry in self._entries.values():
            if entry.call is not None and not entry.idempotent and entry.mark not in claimed:
                self._spare[entry.call].append(entry)
        wanted: set[str] = set()
        for step in reversed(steps):
            found = self._entries.get(self.marks[step.id])
            if found is not None and found.finished:
                value = self.value_of(step, found)
                # Without its value, it is run again if that is harmless, and done without if it can be.
                if value is not NOTHING or not (found.idempotent or step.output in wanted):
                    self.finish(step, found, value)
                    continue
            wanted.update(step.reads)

    def _mark(self, steps: Sequence[CheckedStep], inputs: Mapping[str, Any]) -> None:
        by_output = {name: entry.mark for name, entry in self.givers.items()}
        hashes: dict[str, str] = {}
        for step in steps:
            used = sorted({each.name for each in references_in(step.template) if each.source == "input"})
            hashes |= {name: payload(inputs[name]).hash for name in used if name not in hashes}
            fed = [hashes[name] for name in used], sorted(by_output[name] for name in step.reads)
            # Of two equal calls with no output, only the ids say which one has been made.
            mark = self.marks[step.id] = digest(step.key.partition(".")[0], step.output or step.id, fed)
            if step.output is not None:
                by_output[step.output] = mark

    def value_of(self, step: CheckedStep, entry: Entry) -> Any:
        return None if step.output is None else self._thaw(entry.value)

    def earlier(self, step: CheckedStep, call: str | None) -> Entry | None:
        """The entry that says that this very call has been made, whatever name it had, if that matters."""
        mark = self.marks[step.id]
        if (entry := self._entries.get(mark)) is not None:
            return None if entry.idempotent else entry
        if mark in self._before:  # It was a step of its own beside the others.
            return None
        try:
            return self._spare[call].pop(0)
        except IndexError:
            return None

    def finish(self, step: CheckedStep, entry: Entry, value: Any) -> None:
        if step.output is not None and value is not NOTHING:
            self.outputs[step.output], self.givers[step.output] = value, entry
        self.finished[step.id] = entry

    def role(self, step: CheckedStep) -> str:
        """Two queries in one plan have different jobs, and must not be judged by each other's rows."""
        return f"as {step.output or step.id}" if self._uses[step.operation] > 1 else ""
