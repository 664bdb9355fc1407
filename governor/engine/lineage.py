"""Which step wrote what, for the steps that read it later."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from governor.records import Step
from governor_langchain.channel_log import Flow

KEPT_FOR_A_RESUME = 256


class Lineage:
    """Follows a conversation: a reply asks for tool calls, and the next model call reads their results."""

    def __init__(self) -> None:
        self._writers: dict[str, str] = {}
        self._answers: dict[str, list[str]] = {}
        self.last: str | None = None
        """The last top-level step that ended."""
        self.graphs: dict[str, Flow] = {}

    def wrote(self, step: str, keys: Iterable[str]) -> None:
        for key in keys:
            self._writers.pop(key, None)  # so that the newest come last
            self._writers[key] = step

    def writer(self, key: str) -> str | None:
        return self._writers.get(key)

    def answered(self, asker: str, step: str) -> None:
        self._answers.setdefault(asker, []).append(step)

    def answers(self, asker: str) -> Sequence[str]:
        return self._answers.get(asker, ())

    def dump(self) -> dict[str, Any]:
        writers = dict(list(self._writers.items())[-KEPT_FOR_A_RESUME:])
        answers = {step: self._answers[step] for step in writers.values() if step in self._answers}
        graphs = list(self.graphs.items())
        recent = graphs[:1] + graphs[-KEPT_FOR_A_RESUME:]
        return {
            "writers": writers,
            "answers": answers,
            "graphs": {name: flow.dump() for name, flow in recent},
        }

    def restore(self, dumped: Mapping[str, Any] | None, steps: Sequence[Step]) -> None:
        self.last = next((step.id for step in reversed(steps) if step.parent is None), None)
        if dumped is not None:
            self._writers, self._answers = dumped["writers"], dumped["answers"]
            self.graphs = {name: Flow(log) for name, log in dumped["graphs"].items()}
