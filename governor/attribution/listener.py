"""Compares each recorded step with its baseline, before the step is stored."""

import logging
from typing import Any
from weakref import WeakKeyDictionary

from governor.attribution.analyzer import RunAnalyzer
from governor.attribution.baselines import Baselines, baseline_space
from governor.attribution.columns import ColumnReader
from governor.attribution.verdicts import RunVerdict, run_key
from governor.clock import Clock
from governor.records import Step
from governor.stores.client import StoreClient
from governor.telemetry import logs
from governor.telemetry.recorder import StepListener
from governor.telemetry.step_record import RecordedRun, RunEnd, StepRecord
from governor.util.text_index import TextIndex


class AttributionListener(StepListener):
    """It never raises: a step that cannot be analysed is stored as it is."""

    def __init__(self, client: StoreClient, clock: Clock) -> None:
        self._client, self._clock = client, clock
        self._schemas: dict[str, TextIndex] = {}
        self._tasks: dict[str, tuple[Baselines, ColumnReader]] = {}
        self._runs: WeakKeyDictionary[RecordedRun, RunAnalyzer] = WeakKeyDictionary()
        self._has_failed = False

    def annotate(self, record: StepRecord, step: Step) -> dict[str, Any]:
        found: dict[str, Any] = {}
        try:
            found = self._analyzer_for(record.run).analyze(step, record, self._clock.now())
            for each in found.get("deviations", ()):
                if each.strong:
                    text, fields = f"{step.id} deviates: {each}", each.model_dump()
                    logs.emit(logging.WARNING, "deviation", record.run.id, text, step=step.id, **fields)
        except Exception:
            self._log_error_once(record.run)
        return found

    def run_ended(self, end: RunEnd) -> None:
        try:
            if end.run in self._runs:
                self._runs[end.run].end(self._clock.now())
        except Exception:
            self._log_error_once(end.run)

    def apply_verdict(self, task: str, run_id: str, verdict: RunVerdict) -> None:
        """Make what `store_verdict` returned count from this process's next step. Any thread may call it."""
        for private in (False, True):
            if (found := self._tasks.get(baseline_space(task, private=private))) is not None:
                found[0].new_verdicts.append((run_key(run_id), verdict))

    def flush(self) -> None:
        for baselines, _ in list(self._tasks.values()):
            baselines.queue.flush(force=True)

    def close(self) -> None:
        for baselines, _ in list(self._tasks.values()):
            baselines.queue.drop_all()

    def _analyzer_for(self, run: RecordedRun) -> RunAnalyzer:
        if (analyzer := self._runs.get(run)) is None:
            private = run.telemetry.capture == "none"
            space = baseline_space(run.task, private=private)
            if space not in self._tasks:
                baselines = Baselines(self._client, run.task, space, run.telemetry.retention)
                self._tasks[space] = baselines, ColumnReader(run.redactor, private=private)
            analyzer = self._runs[run] = RunAnalyzer(run, *self._tasks[space], self._schemas)
        return analyzer

    def _log_error_once(self, run: RecordedRun) -> None:
        if not self._has_failed:
            self._has_failed = True
            logs.log.exception("A step of run %s could not be analysed, and is recorded as it is.", run.id)
