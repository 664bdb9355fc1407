"""Which of a plan's steps an earlier execution has finished, and their outputs."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from governor.adapter.calls import NOTHING
from governor.plan_format.references import references_in
from governor.planning.execution.checkpoint import CheckpointEntry, load_value
from governor.planning.validation import CheckedStep
from governor.util.serialization import to_payload


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


class PlanProgress:
    """A step is identified by its mark: a hash of its call as written, its inputs and the marks that feed it.

    So a change to a step changes all that it feeds, and nothing else.
    """

    def __init__(self, entries: Mapping[str, CheckpointEntry], own_outputs: Collection[str | None]) -> None:
        """An output of an earlier plan is available to this one, unless it is among `own_outputs`."""
        self._entries = dict(entries)
        self.outputs: dict[str, Any] = {}
        self.producers: dict[str, CheckpointEntry] = {}
        """By output."""
        self.finished: dict[str, CheckpointEntry] = {}
        """By step."""
        self.marks: dict[str, str] = {}
        self._written: dict[str, str] = {}
        self._unmatched: dict[str | None, dict[str, CheckpointEntry]] = defaultdict(dict)
        """By call and mark, the calls with an effect that no step of this plan is known to be."""
        latest = {each.output: each for each in entries.values() if each.finished and each.output is not None}
        for name, entry in latest.items():
            if name not in own_outputs and (value := load_value(entry.value)) is not NOTHING:
                self.outputs[name], self.producers[name] = value, entry

    def match(
        self, steps: Sequence[CheckedStep], inputs: Mapping[str, str], versions: Iterable[Iterable[str]]
    ) -> None:
        """`steps` are in dependency order, `inputs` are hashes, and `versions` the marks of earlier plans."""
        self._versions, self._uses = list(map(set, versions)), Counter(step.operation for step in steps)
        self._compute_marks(steps, inputs)
        read = {name for step in steps for name in step.reads}
        claimed = {entry.mark for name, entry in self.producers.items() if name in read}
        claimed.update(self.marks.values())
        for entry in self._entries.values():
            if entry.call is not None and (entry.undo or not entry.idempotent) and entry.mark not in claimed:
                self._unmatched[entry.call][entry.mark] = entry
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

    def _compute_marks(self, steps: Sequence[CheckedStep], inputs: Mapping[str, str]) -> None:
        by_output = {name: entry.mark for name, entry in self.producers.items()}
        for step in steps:
            used = sorted({each.name for each in references_in(step.template) if each.source == "input"})
            fed = [inputs[name] for name in used], sorted(by_output[name] for name in step.reads)
            written = self._written[step.id] = digest(step.operation, sorted(step.template.items()), fed)
            # Of two equal calls with no output, only the ids say which one has been made.
            mark = self.marks[step.id] = digest(written, step.output or (step.id,))
            if step.output is not None:
                by_output[step.output] = mark

    def value_of(self, step: CheckedStep, entry: CheckpointEntry) -> Any:
        return None if step.output is None else load_value(entry.value)

    def call_hash(self, step: CheckedStep, args: Mapping[str, Any]) -> str:
        """By the arguments' values or, where no hash covers those, by where they come from."""
        content = to_payload(args)
        return self._written[step.id] if content.opaque else digest(step.operation, content.hash)

    def earlier_call(self, step: CheckedStep, call: str | None) -> CheckpointEntry | None:
        """The entry that says that this call has been made, whatever name it had, if that matters."""
        mark = self.marks[step.id]
        if mark in self._entries:
            return self._entries[mark]
        unmatched = self._unmatched.get(call, {})
        for other in list(unmatched):
            # Two steps that have stood in one plan are two calls, however equal.
            in_same_plan = any(mark in each and other in each for each in self._versions)
            if not in_same_plan and (entry := unmatched.pop(other, None)):
                return entry
        return None

    def finish(self, step: CheckedStep, entry: CheckpointEntry, value: Any) -> None:
        if step.output is not None and value is not NOTHING:
            self.outputs[step.output], self.producers[step.output] = value, entry
        self.finished[step.id] = entry

    def role(self, step: CheckedStep) -> str:
        """Two queries in one plan have different jobs, and must not be judged by each other's rows."""
        return f"as {step.output or step.id}" if self._uses[step.operation] > 1 else ""
