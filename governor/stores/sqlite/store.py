"""The SQLite implementation of `Store`. schema.sql has its tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Self

from governor.clock import Clock
from governor.records import Feedback, RunReport, RunSummary, Step
from governor.stores.base import RunWrite
from governor.stores.common import dump_summary, parse_summary, translate_decode_errors
from governor.stores.sqlite.connection import SqliteDatabase
from governor.stores.sqlite.ledger import SqliteLedger, expire_ledger

_CLEANUP_INTERVAL_SECONDS = 60
_CLEANUP_ROWS = 1000
# In these, ?1 is the current time.
_WHERE_LIVE_SPACE = "space = ?2 AND NOT EXISTS (SELECT 1 FROM spaces WHERE space = ?2 AND expires_at <= ?1)"
_RUNS = "runs LEFT JOIN feedback ON run = number"
_SELECT_RUN = f"SELECT number, summary, feedback FROM {_RUNS} WHERE id = ?2 AND expires_at > ?1"
_SELECT_VALUE = f"SELECT value FROM records WHERE {_WHERE_LIVE_SPACE} AND key = ?3"


class SqliteStore(SqliteLedger):
    def __init__(self, database: SqliteDatabase, clock: Clock) -> None:
        self.blocking = database.path is not None
        self._database = database
        self._clock = clock
        self._next_cleanup = 0.0

    @classmethod
    def from_url(cls, scheme: str, rest: str, *, clock: Clock, create: bool) -> Self:
        if scheme == "sqlite" and rest != "/:memory:":
            return cls(SqliteDatabase(_parse_path(rest), create=create), clock)
        if rest:
            raise ValueError("write just memory:// for a store in memory.")
        return cls(SqliteDatabase(), clock)

    @classmethod
    def default(cls, *, clock: Clock, create: bool) -> Self:
        """The store that is used when none is configured."""
        path = Path(".governor/governor.db").absolute()
        return cls(SqliteDatabase(path, create=create, git_ignored=True), clock)

    def __str__(self) -> str:
        return str(self._database)

    def close(self) -> None:
        self._database.close()

    def _select(self, query: str, *params: object) -> list[Any]:
        """Run a query whose parameters are the current time and then `params`."""
        with self._database.transaction(write=False) as db:
            return db.execute(query, (self._clock.now(), *params)).fetchall()

    # Run graphs

    def write(self, runs: Sequence[RunWrite]) -> None:
        # Serialise first, to keep the write transaction short.
        texts = [[step.model_dump_json(exclude_defaults=True) for step in run.steps] for run in runs]
        with self._database.transaction(write=True) as db:
            now = self._clock.now()
            for run, steps in zip(runs, texts, strict=True):
                number = _write_summary(db, now, run.summary, run.retention)
                db.executemany(
                    "INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?)",
                    [(number, s.id, s.span_id, text) for s, text in zip(run.steps, steps, strict=True)],
                )
            if now >= self._next_cleanup:
                # More rows than were just added, so that cleanup keeps up with any rate of writing.
                finished = _delete_expired(db, now, _CLEANUP_ROWS + len(runs) + sum(map(len, texts)))
                self._next_cleanup = now + _CLEANUP_INTERVAL_SECONDS if finished else now

    def summary(self, run_id: str) -> RunSummary | None:
        rows = self._select(_SELECT_RUN, run_id)
        with translate_decode_errors(self):
            return parse_summary(*rows[0][1:]) if rows else None

    def report(self, run_id: str) -> RunReport | None:
        with self._database.transaction(write=False) as db:
            if not (row := db.execute(_SELECT_RUN, (self._clock.now(), run_id)).fetchone()):
                return None
            texts = db.execute("SELECT step FROM steps WHERE run = ?", (row[0],)).fetchall()
        with translate_decode_errors(self):
            steps = [Step.model_validate_json(text) for (text,) in texts]
            return RunReport.of(parse_summary(*row[1:]), steps)

    def summaries(self, limit: int, *, task: str | None = None, offset: int = 0) -> list[RunSummary]:
        query = (
            f"SELECT summary, feedback FROM {_RUNS} WHERE {'' if task is None else 'task = ?2 AND'} +expires_at > ?1 "
            "ORDER BY started_at DESC, id DESC LIMIT ?3 OFFSET ?4"
        )
        rows = self._select(query, task, max(limit, 0), offset)
        with translate_decode_errors(self):
            return [parse_summary(*row) for row in rows]

    def set_feedback(self, run_id: str, feedback: Feedback) -> bool:
        statement = "REPLACE INTO feedback SELECT number, ? FROM runs WHERE id = ? AND expires_at > ?"
        with self._database.transaction(write=True) as db:
            return db.execute(statement, (feedback.model_dump_json(), run_id, self._clock.now())).rowcount > 0

    def find_run_by_span(self, span_id: str) -> str | None:
        has_span = "span_id = ?2 OR number IN (SELECT run FROM steps WHERE span_id = ?2)"
        rows = self._select(f"SELECT id FROM runs WHERE +expires_at > ?1 AND ({has_span}) LIMIT 1", span_id)
        return rows[0][0] if rows else None

    # Working records

    def get(self, space: str, key: str) -> bytes | None:
        rows = self._select(_SELECT_VALUE, space, key)
        return rows[0][0] if rows else None

    def get_all(self, space: str) -> dict[str, bytes]:
        return dict(self._select(f"SELECT key, value FROM records WHERE {_WHERE_LIVE_SPACE}", space))

    def put(self, space: str, values: Mapping[str, bytes | None], ttl: float | None = None) -> None:
        with self._database.transaction(write=True) as db:
            _put(db, self._clock.now(), space, values, ttl)

    def swap(
        self, space: str, key: str, old: bytes | None, new: bytes | None, ttl: float | None = None
    ) -> bool:
        return self.put_if(space, key, old, {key: new}, ttl) == old

    def put_if(
        self,
        space: str,
        key: str,
        expected: bytes | None,
        values: Mapping[str, bytes | None],
        ttl: float | None = None,
    ) -> bytes | None:
        with self._database.transaction(write=True) as db:
            now = self._clock.now()
            current: bytes | None
            (current,) = db.execute(_SELECT_VALUE, (now, space, key)).fetchone() or (None,)
            if current == expected:
                _put(db, now, space, values, ttl)
            return current

    def drop(self, space: str) -> None:
        with self._database.transaction(write=True) as db:
            db.execute("DELETE FROM records WHERE space = ?", (space,))
            db.execute("DELETE FROM spaces WHERE space = ?", (space,))

    def spaces(self, prefix: str) -> list[str]:
        query = (
            "SELECT DISTINCT space FROM records WHERE space >= ?2 AND space < ?2 || x'ff' AND NOT EXISTS "
            "(SELECT 1 FROM spaces WHERE spaces.space = records.space AND expires_at <= ?1) ORDER BY space"
        )
        return [name for (name,) in self._select(query, prefix)]


def _parse_path(rest: str) -> Path:
    if not rest.startswith("/") or rest.endswith("/") or "\0" in rest:
        raise ValueError("write sqlite:///relative.db, or sqlite:////absolute.db with four slashes.")
    try:
        return Path(rest[1:]).expanduser().absolute()
    except RuntimeError:
        raise ValueError("its ~ names no home folder. Write the whole path.") from None


def _write_summary(db: Connection, now: float, summary: RunSummary, retention: float) -> int:
    """Returns the run's row number, which its steps refer to."""
    query = "SELECT number, expires_at FROM runs WHERE id = ?"
    number, expires_at = db.execute(query, (summary.id,)).fetchone() or (None, now)
    if number and expires_at <= now:  # Expired but not yet deleted: its old steps must not reappear.
        db.execute("DELETE FROM steps WHERE run = ?", (number,))
        db.execute("DELETE FROM feedback WHERE run = ?", (number,))
    text = dump_summary(summary)
    started_at = summary.started_at.timestamp()
    row = (number, summary.id, summary.task, summary.span_id, started_at, now + retention, text)
    cursor = db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    assert cursor.lastrowid
    return cursor.lastrowid


def _put(
    db: Connection, now: float, space: str, values: Mapping[str, bytes | None], ttl: float | None
) -> None:
    if db.execute("SELECT 1 FROM spaces WHERE space = ? AND expires_at <= ?", (space, now)).fetchone():
        db.execute("DELETE FROM records WHERE space = ?", (space,))
    for key, value in values.items():
        if value is None:
            db.execute("DELETE FROM records WHERE space = ? AND key = ?", (space, key))
        else:
            db.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", (space, key, value))
    if ttl is None:
        db.execute("DELETE FROM spaces WHERE space = ?", (space,))
    else:
        db.execute("INSERT OR REPLACE INTO spaces VALUES (?, ?)", (space, now + ttl))


def _delete_expired(db: Connection, now: float, rows: int) -> bool:
    """Delete up to `rows` expired rows from each table. Returns whether none remain."""
    expire_ledger(db, now)
    finished = True
    for parents, key, children, foreign_key in (
        ("runs", "number", "steps", "run"),
        ("spaces", "space", "records", "space"),
    ):
        batch = f"SELECT {key} FROM {parents} WHERE expires_at <= ?1 ORDER BY expires_at LIMIT ?2"
        child_rows = f"SELECT rowid FROM {children} WHERE {foreign_key} IN ({batch}) LIMIT ?2"
        for statement in (
            f"DELETE FROM {children} WHERE rowid IN ({child_rows})",
            f"DELETE FROM {parents} WHERE {key} IN ({batch}) "
            f"AND NOT EXISTS (SELECT 1 FROM {children} WHERE {children}.{foreign_key} = {parents}.{key})",
        ):
            finished &= db.execute(statement, (now, rows)).rowcount < rows
    return finished
