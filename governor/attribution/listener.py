"""Takes what the analysis needs from an attempt, and has its step judged."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from governor.attribution.analyzer import Analysis, Content, Schemas
from governor.attribution.baselines import Baselines
from governor.attribution.profiles import Profiler
from governor.telemetry import logs

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.invocation import Invocation
    from governor.engine.run import Run
    from governor.records import Step
    from governor.util.serialization import Payload

FORMAT = "1"
LARGEST_READ = 2**20
"""Bytes. A larger payload is judged by its size alone."""


class Analyst:
    """`judge` and `end` are for one thread, and never raise."""

    def __init__(self) -> None:
        self._schemas = Schemas()
        self._tasks: dict[str, tuple[Baselines, Profiler]] = {}
        self._runs: WeakKeyDictionary[Run, Analysis] = WeakKeyDictionary()
        self._opened: WeakSet[Invocation] = WeakSet()
        self._has_failed = False

    def _gather(self, attempt: Attempt) -> Content:
        call, parent = attempt.call, attempt.parent
        inside = call.role or (parent.call.name if parent else "")
        content = Content(inside, bool(attempt.children), origins=call.origins)
        if attempt.status == "ok":
            content.output = self._take(attempt.output, content)
        if call.kind in ("tool", "model"):
            content.given = self._take(attempt.input, content)
        if call.kind == "tool" and call.name not in self._schemas:
            content.definition = call.definition
        if attempt.invocation not in self._opened:
            self._opened.add(attempt.invocation)
            outermost = [attempt, *attempt.ancestors][-1]
            # What a resumed node is given may be a model's words.
            if outermost.call.kind == "node" and not attempt.invocation.opening.resuming:
                content.opening = self._take(outermost.input, content)
        return content

    def judge(self, attempt: Attempt, step: Step) -> Step:
        run = attempt.run
        try:
            step = self._analysis(run).judge(step, self._gather(attempt), run.engine.clock.now())
            for each in step.deviations:
                if each.strong:
                    text, fields = f"{step.id} deviates: {each}", each.model_dump()
                    logs.emit(logging.WARNING, "deviation", run.id, text, step=step.id, **fields)
        except Exception:
            self._complain(run)
        return step

    def end(self, run: Run) -> None:
        try:
            if run in self._runs:
                self._runs[run].end(run.engine.clock.now())
        except Exception:
            self._complain(run)

    def save(self) -> None:
        """Wait until what has been learned is stored."""
        for baselines, _ in list(self._tasks.values()):
            baselines.outbox.flush(insist=True)

    def close(self) -> None:
        for baselines, _ in list(self._tasks.values()):
            baselines.outbox.give_up()

    def _take(self, payload: Payload | None, content: Content) -> bytes | None:
        if payload is None:
            return None
        if payload.data is None or len(payload.data) > LARGEST_READ:
            content.cut = True
            return None
        return payload.data

    def _analysis(self, run: Run) -> Analysis:
        if (analysis := self._runs.get(run)) is None:
            rulebook = run.rulebook
            private = rulebook.protocol.telemetry.capture == "none"
            name = f"baselines {FORMAT} {'hashed' if private else 'named'} {rulebook.task}"
            if name not in self._tasks:
                profiler = Profiler(rulebook.redactor, private=private)
                self._tasks[name] = Baselines(run.engine.link, name, rulebook.retention), profiler
            analysis = Analysis(run.id, *self._tasks[name], self._schemas, resumed=run.root_ids is not None)
            self._runs[run] = analysis
        return analysis

    def _complain(self, run: Run) -> None:
        if not self._has_failed:
            self._has_failed = True
            logs.log.exception("A step of run %s could not be analysed, and is recorded as it is.", run.id)
