"""Run graphs on SQLite."""

from collections.abc import Collection, Sequence
from sqlite3 import Connection

from governor.clock import Clock
from governor.records import Feedback, RunReport, RunSummary, Step
from governor.stores.base import RunWrite, Store
from governor.stores.common import dump_summary, parse_summary, translate_decode_errors
from governor.stores.run_index import IndexEntry
from governor.stores.sqlite.cleanup import Cleanup
from governor.stores.sqlite.connection import SqliteDatabase
from governor.stores.sqlite.run_index import read_entry, update_index

_RUNS = "runs LEFT JOIN feedback ON run = number"
_SELECT_RUN = f"SELECT number, summary, feedback FROM {_RUNS} WHERE id = ? AND expires_at > ?"


class SqliteRuns(Store):
    """The part of `SqliteStore` that keeps runs."""

    _database: SqliteDatabase
    _clock: Clock
    _cleanup: Cleanup

    def write(self, runs: Sequence[RunWrite]) -> None:
        # Serialise first, to keep the write transaction short.
        texts = [[step.model_dump_json(exclude_defaults=True) for step in run.steps] for run in runs]
        with self._database.transaction(write=True) as db:
            now, entries = self._clock.now(), {}
            for run, steps in zip(runs, texts, strict=True):
                number, feedback = _write_summary(db, now, run.summary, run.retention)
                db.executemany(
                    "INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?)",
                    [(number, s.id, s.span_id, text) for s, text in zip(run.steps, steps, strict=True)],
                )
                if run.terms is not None:
                    entries[number] = IndexEntry.of(run.summary, run.terms).with_feedback(feedback)
                    db.execute("DELETE FROM pending_runs WHERE run = ?", (number,))
            update_index(db, entries)
            self._cleanup.run_if_due(db, now, added_rows=len(runs) + sum(map(len, texts)))

    def summary(self, run_id: str) -> RunSummary | None:
        rows = self._database.select(_SELECT_RUN, run_id, self._clock.now())
        with translate_decode_errors(self):
            return parse_summary(*rows[0][1:]) if rows else None

    def report(self, run_id: str) -> RunReport | None:
        with self._database.transaction(write=False) as db:
            if not (row := db.execute(_SELECT_RUN, (run_id, self._clock.now())).fetchone()):
                return None
            texts = db.execute("SELECT step FROM steps WHERE run = ?", (row[0],)).fetchall()
        with translate_decode_errors(self):
            steps = [Step.model_validate_json(text) for (text,) in texts]
            return RunReport.of(parse_summary(*row[1:]), steps)

    def summaries(self, limit: int, *, task: str | None = None, offset: int = 0) -> list[RunSummary]:
        query = (
            f"SELECT summary, feedback FROM {_RUNS} WHERE {'' if task is None else 'task = ?2 AND'} "
            "+expires_at > ?1 ORDER BY started_at DESC, id DESC LIMIT ?3 OFFSET ?4"
        )
        rows = self._database.select(query, self._clock.now(), task, max(limit, 0), offset)
        with translate_decode_errors(self):
            return [parse_summary(*row) for row in rows]

    def run_ids(self, prefix: str, limit: int) -> list[str]:
        query = "SELECT id FROM runs WHERE id >= ?1 AND id < ?1 || x'ff' AND +expires_at > ?2 ORDER BY id LIMIT ?3"
        return [run_id for (run_id,) in self._database.select(query, prefix, self._clock.now(), limit)]

    def find_run_by_span(self, span_id: str) -> str | None:
        has_span = "span_id = ?2 OR number IN (SELECT run FROM steps WHERE span_id = ?2)"
        query = f"SELECT id FROM runs WHERE +expires_at > ?1 AND ({has_span}) LIMIT 1"
        rows = self._database.select(query, self._clock.now(), span_id)
        return rows[0][0] if rows else None

    def set_feedback(self, run_id: str, feedback: Feedback) -> bool:
        with self._database.transaction(write=True) as db:
            if not (row := db.execute(_SELECT_RUN, (run_id, self._clock.now())).fetchone()):
                return False
            number = row[0]
            db.execute("REPLACE INTO feedback VALUES (?, ?)", (number, feedback.model_dump_json()))
            db.execute("UPDATE pending_runs SET version = random() WHERE run = ?", (number,))
            if entry := read_entry(db, number):
                update_index(db, {number: entry.with_feedback(feedback)})
            return True

    def delete_runs(self, run_ids: Collection[str]) -> None:
        with self._database.transaction(write=True) as db:
            rows = (
                db.execute("SELECT number FROM runs WHERE id = ?", (each,)).fetchone() for each in run_ids
            )
            numbers = [row for row in rows if row]
            update_index(db, {number: None for (number,) in numbers})
            db.executemany("DELETE FROM steps WHERE run = ?", numbers)
            db.executemany("DELETE FROM runs WHERE number = ?", numbers)


def _write_summary(
    db: Connection, now: float, summary: RunSummary, retention: float
) -> tuple[int, Feedback | None]:
    """Returns the run's row number, which its steps refer to, and the feedback that it has."""
    query = f"SELECT number, expires_at, feedback FROM {_RUNS} WHERE id = ?"
    number, expires_at, feedback = db.execute(query, (summary.id,)).fetchone() or (None, now, None)
    if number and expires_at <= now:  # Expired but not yet deleted: nothing of it must reappear.
        db.execute("DELETE FROM steps WHERE run = ?", (number,))
        db.execute("DELETE FROM feedback WHERE run = ?", (number,))
        feedback = None
    started_at = summary.started_at.timestamp()
    row = (
        number,
        summary.id,
        summary.task,
        summary.span_id,
        started_at,
        now + retention,
        dump_summary(summary),
    )
    cursor = db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    assert cursor.lastrowid
    return cursor.lastrowid, Feedback.model_validate_json(feedback) if feedback else None
