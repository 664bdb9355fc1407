"""Run graphs on Redis."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain

from governor.records import Feedback, RunReport, RunSummary, Step
from governor.stores.base import RunWrite, Store
from governor.stores.common import (
    FORMAT_VERSION,
    check_format,
    dump_summary,
    parse_summary,
    translate_decode_errors,
)
from governor.stores.redis import keys, run_hash
from governor.stores.redis.connection import Command, RedisConnection
from governor.stores.redis.run_index import RedisRunIndex

_STEPS_PER_BATCH = 250
_SUMMARY_FIELDS = b"format", b"run", b"feedback"


class RedisRuns(Store):
    """The part of `RedisStore` that keeps runs."""

    _server: RedisConnection
    index: RedisRunIndex

    def write(self, runs: Sequence[RunWrite]) -> None:
        by_task: defaultdict[str, list[RunWrite]] = defaultdict(list)
        parts: list[tuple[RunWrite, Sequence[Step]]] = []
        size = 0
        for run in runs:
            by_task[run.summary.task].append(run)
            for start in range(0, len(run.steps) or 1, _STEPS_PER_BATCH):
                parts.append((run, run.steps[start : start + _STEPS_PER_BATCH]))
                if (size := size + (len(parts[-1][1]) or 1)) >= _STEPS_PER_BATCH:
                    self._write_batch(parts)
                    parts, size = [], 0
        if parts:
            self._write_batch(parts)
        # Indexed last, so that a run in an index can always be read.
        for task, task_runs in by_task.items():
            self.index.add_written(task, task_runs)

    def _write_batch(self, parts: Sequence[tuple[RunWrite, Sequence[Step]]]) -> None:
        """Write some steps of each of these runs, in one round trip."""
        commands: list[Command] = []
        written = []
        for run, steps in parts:
            summary, ttl_ms = run.summary, math.ceil(run.retention * 1000)
            key, run_id, fields = keys.run(summary.id), summary.id.encode(), run_hash.encode(steps)
            spans = [summary.span_id, *(step.span_id for step in steps)]
            if steps:
                written.append((len(commands), key, steps, fields))
                commands.append(("HSET", key, *chain.from_iterable(fields.items())))
            commands += [
                ("HSET", key, b"format", FORMAT_VERSION, b"run", dump_summary(summary).encode()),
                ("PEXPIRE", key, ttl_ms),
                *(("PSETEX", keys.span(span_id), ttl_ms, run_id) for span_id in spans),
            ]
        replies = self._server.pipeline(commands)
        for at, key, steps, fields in written:
            # An earlier version of a step may have stored fields that this one leaves at their default.
            if replies[at] < len(fields):
                self._server.call("HDEL", key, *run_hash.absent_fields(steps, fields))

    def summary(self, run_id: str) -> RunSummary | None:
        return self._parse_summary(*self._server.call("HMGET", keys.run(run_id), *_SUMMARY_FIELDS))

    def summaries_of(self, run_ids: Sequence[str]) -> list[RunSummary | None]:
        rows = self._server.pipeline([("HMGET", keys.run(run_id), *_SUMMARY_FIELDS) for run_id in run_ids])
        return [self._parse_summary(*row) for row in rows]

    def _parse_summary(
        self, version: bytes | None, text: bytes | None, feedback: bytes | None
    ) -> RunSummary | None:
        with translate_decode_errors(self):
            if version is not None:
                check_format(version.decode(), self)
            return parse_summary(text, feedback) if text else None

    def report(self, run_id: str) -> RunReport | None:
        if not (summary := self.summary(run_id)):
            return None
        with translate_decode_errors(self):
            return RunReport.of(summary, run_hash.decode(self._server.read_hash(keys.run(run_id))))

    def summaries(self, limit: int, *, task: str | None = None, offset: int = 0) -> list[RunSummary]:
        while limit > 0:
            ids = self.index.newest_ids(task, offset, limit)
            found = {each.id: each for each in self.summaries_of(ids) if each and task in (None, each.task)}
            if len(found) == len(ids):
                return list(found.values())
            # The run was deleted or evicted, or its id now names a run of another task.
            started = keys.RUNS_STARTED if task is None else keys.task_runs(task)[0]
            self._server.call("ZREM", started, *(each.encode() for each in ids if each not in found))
        return []

    def run_ids(self, prefix: str, limit: int) -> list[str]:
        found: set[str] = set()
        for run_id in self.index.ids_with_prefix(prefix):
            if len(found) == limit:
                break
            if self._server.call("EXISTS", keys.run(run_id)):
                found.add(run_id)
        return sorted(found)

    def find_run_by_span(self, span_id: str) -> str | None:
        found: bytes | None = self._server.call("GET", keys.span(span_id))
        if found is None or not self._server.call("EXISTS", keys.run(found.decode())):
            return None
        return found.decode()

    def set_feedback(self, run_id: str, feedback: Feedback) -> bool:
        ttl_ms = self._server.run_script("feedback", [keys.run(run_id)], feedback.model_dump_json().encode())
        if ttl_ms is not None:
            self.index.set_feedback(run_id, feedback, ttl_ms / 1000)
        return ttl_ms is not None

    def delete_runs(self, run_ids: Collection[str]) -> None:
        for report in filter(None, map(self.report, run_ids)):
            spans = [report.span_id, *(step.span_id for step in report.steps)]
            self._server.pipeline([("UNLINK", keys.span(span_id)) for span_id in spans])
            self._server.call("UNLINK", keys.run(report.id))
            self.index.remove(report.task, report.id)
