"""Works out the edges of the run graph: which steps fed each step, and which only led to it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from governor.adapter.calls import Call, ModelCall, RequestedCall, Upstream
from governor.budget.estimates import Prompt
from governor.engine.open_calls import OpenCalls
from governor.records import Step
from governor.util.serialization import to_payload

MAX_STORED = 256


class Lineage:
    """Follows a conversation: a reply requests tool calls, and the next model call reads their results."""

    def __init__(self) -> None:
        self._writers: dict[str, str] = {}
        """The step behind each `reply <id>`, `asked <call id, name or hash>` and `ran <call id> <model step>`."""
        self._answers: dict[str, list[str]] = {}
        """By model step, the tool steps that answered it."""
        self._returned: set[tuple[str | None, str]] = set()
        """The id and the model step of each tool call that ended with a result."""
        self._has_unrequested_call = False
        """A tool has been called since the last model call, and no model had requested that."""
        self.open_calls = OpenCalls()
        self.last_step: str | None = None
        """The last top-level step that ended."""
        self.graphs: dict[str, Any] = {}
        """The adapter's own lineage by graph: objects with a `dump()`, or dumps that it has yet to load."""

    def sources_of(self, call: Call, prompt: Prompt | None) -> Upstream:
        if prompt is not None and isinstance(call, ModelCall):
            found = [self._writers.get(f"reply {each}") for each in call.reply_ids_in(prompt)]
            answered = () if call.has_reply_ids else call.answered_calls(prompt)
            requesters = [self._requester(each) for each in answered]
            # A tool with no step may be a subagent, and a function that no model requested may feed the prompt.
            partial = bool(requesters) and (self.open_calls.close(requesters) or self._has_unrequested_call)
            self._has_unrequested_call = False
            writers = filter(None, dict.fromkeys((*found, *requesters)))
            steps = [step for writer in writers for step in (writer, *self._answers.get(writer, ()))]
            return Upstream(steps, partial=partial)
        if call.kind != "tool":
            return Upstream()
        requester = call.requested_by
        if requester is None and self._writers:  # An audit has none, and may not have the arguments either.
            requester = self._requester(RequestedCall(call.call_id, call.name, call.args))
        self._has_unrequested_call |= requester is None
        return Upstream((requester,) if requester else ())

    def _requester(self, call: RequestedCall) -> str | None:
        """Where an API gives a call no id, its framework may have made one up."""
        if call.id and (found := self._writers.get(f"asked {call.id}")):
            return found
        by_name = None if call.id else self._writers.get(f"asked {call.name}")
        return self._writers.get(f"asked {_hash(call)}") or by_name

    def add_requested_calls(self, step: str, calls: Sequence[RequestedCall]) -> None:
        self._add(step, [f"asked {each.id or _hash(each)}" for each in calls])
        self.open_calls.add(step, calls)

    def add_reply(self, step: str, reply_id: str, requested: Iterable[str]) -> None:
        self._add(step, [f"reply {reply_id}", *(f"asked {each}" for each in requested)])

    def add_tool_result(
        self, step: str, call_id: str | None, requester: str, *, executed: bool, raised: bool
    ) -> None:
        self._answers.setdefault(requester, []).append(step)
        if not raised:
            self._returned.add((call_id, requester))
        if executed:
            self._add(step, [f"ran {call_id} {requester}"])

    def tool_call_ran(self, call_id: str) -> bool:
        return f"ran {call_id} {self._writers.get(f'asked {call_id}')}" in self._writers

    def gave_no_result(self, call_id: str | None) -> bool:
        """Whether a call that a model requested in this run has raised, or has had no step."""
        requester = self._writers.get(f"asked {call_id}") if call_id else None
        return requester is not None and (call_id, requester) not in self._returned

    def _add(self, step: str, keys: Iterable[str]) -> None:
        for key in keys:
            self._writers.pop(key, None)  # so that the newest come last
            self._writers[key] = step

    def dump(self) -> dict[str, Any]:
        writers = dict(list(self._writers.items())[-MAX_STORED:])
        answers = {step: self._answers[step] for step in writers.values() if step in self._answers}
        graphs = list(self.graphs.items())
        recent = graphs[:1] + graphs[-MAX_STORED:]
        dumped = {name: each if isinstance(each, dict) else each.dump() for name, each in recent}
        return {"writers": writers, "answers": answers, "graphs": dumped}

    def restore(self, dumped: Mapping[str, Any] | None, steps: Sequence[Step]) -> None:
        self.last_step = next((step.id for step in reversed(steps) if step.parent is None), None)
        if dumped is not None:
            self._writers, self._answers = dumped["writers"], dumped["answers"]
            self.graphs = dict(dumped["graphs"])


def _hash(call: RequestedCall) -> str:
    return to_payload([call.name, call.args]).hash


class EdgeQuery(NamedTuple):
    """What a step's edges are derived from. The recorder resolves it, off the caller's thread."""

    step: str
    own: Upstream
    enclosing: Sequence[Upstream]
    """Those of the steps around it, the innermost first."""
    parent_reads: int
    """How many keys its parent had read when it ended."""
    children: Sequence[str]
    previous: str | None
    follows_failure: bool
    finished: bool

    def resolve(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The step's `upstream` and `control`."""
        data, control = self.own.find()
        linked = bool(data or control) or self.own.complete
        for depth, outer in enumerate(self.enclosing):
            # A step gets its input through the step around it.
            if data and outer.reads is None:
                break
            more, leading = outer.find(None if depth else self.parent_reads)
            data, control = [*data, *more], control or (() if data or more else leading)
            if data or control:
                break
        if self.previous is not None and (self.follows_failure or self.own.partial or not linked):
            control = [*control, self.previous]
        if self.finished:
            self.own.publish(self.step)
        fed = dict.fromkeys((*data, *self.children))
        led = tuple(source for source in dict.fromkeys(control) if source not in fed)
        return (*fed, *led), led
