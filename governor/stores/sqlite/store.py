"""The SQLite implementation of `Store`. schema.sql has its tables."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from sqlite3 import Connection
from typing import Self

from governor.clock import Clock
from governor.records import RunReport, RunSummary, Step
from governor.stores.base import Balance, Claim, RunWrite, Store
from governor.stores.common import translate_decode_errors
from governor.stores.sqlite import ledger
from governor.stores.sqlite.connection import SqliteDatabase, SqliteFileDatabase

_CLEANUP_INTERVAL_SECONDS = 60
_CLEANUP_ROWS = 1000
_WHERE_LIVE_SPACE = "space = ?1 AND NOT EXISTS (SELECT 1 FROM spaces WHERE space = ?1 AND expires_at <= ?2)"


class SqliteStore(Store):
    def __init__(self, database: SqliteDatabase, clock: Clock) -> None:
        self.blocking = isinstance(database, SqliteFileDatabase)
        self._database = database
        self._clock = clock
        self._next_cleanup = 0.0

    @classmethod
    def from_url(cls, scheme: str, rest: str, *, clock: Clock, create: bool) -> Self:
        if scheme == "sqlite" and rest != "/:memory:":
            return cls(SqliteFileDatabase(_parse_path(rest), create=create), clock)
        if rest:
            raise ValueError("write just memory:// for a store in memory.")
        return cls(SqliteDatabase(), clock)

    @classmethod
    def default(cls, *, clock: Clock, create: bool) -> Self:
        """The store that is used when none is configured."""
        path = Path(".governor/governor.db").absolute()
        return cls(SqliteFileDatabase(path, create=create, git_ignored=True), clock)

    def __str__(self) -> str:
        return str(self._database)

    def close(self) -> None:
        self._database.close()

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
        with self._database.transaction(write=False) as db:
            row = self._find_run_row(db, run_id)
        with translate_decode_errors(self):
            return RunSummary.model_validate_json(row[1]) if row else None

    def report(self, run_id: str) -> RunReport | None:
        with self._database.transaction(write=False) as db:
            if not (row := self._find_run_row(db, run_id)):
                return None
            texts = db.execute("SELECT step FROM steps WHERE run = ?", (row[0],)).fetchall()
        with translate_decode_errors(self):
            steps = [Step.model_validate_json(text) for (text,) in texts]
            return RunReport.of(RunSummary.model_validate_json(row[1]), steps)

    def _find_run_row(self, db: Connection, run_id: str) -> tuple[int, str] | None:
        query = "SELECT number, summary FROM runs WHERE id = ? AND expires_at > ?"
        row: tuple[int, str] | None = db.execute(query, (run_id, self._clock.now())).fetchone()
        return row

    def summaries(self, limit: int, *, task: str | None = None, offset: int = 0) -> list[RunSummary]:
        with self._database.transaction(write=False) as db:
            texts = db.execute(
                f"SELECT summary FROM runs WHERE {'' if task is None else 'task = ?1 AND'} +expires_at > ?2 "
                "ORDER BY started_at DESC, id DESC LIMIT ?3 OFFSET ?4",
                (task, self._clock.now(), max(limit, 0), offset),
            ).fetchall()
        with translate_decode_errors(self):
            return [RunSummary.model_validate_json(text) for (text,) in texts]

    def find_run_by_span(self, span_id: str) -> str | None:
        with self._database.transaction(write=False) as db:
            row = db.execute(
                "SELECT id FROM runs WHERE +expires_at > ?2 AND "
                "(span_id = ?1 OR number IN (SELECT run FROM steps WHERE span_id = ?1))",
                (span_id, self._clock.now()),
            ).fetchone()
        return row[0] if row else None

    # Working records

    def get(self, space: str, key: str) -> bytes | None:
        with self._database.transaction(write=False) as db:
            return _get(db, self._clock.now(), space, key)

    def get_all(self, space: str) -> dict[str, bytes]:
        with self._database.transaction(write=False) as db:
            query = f"SELECT key, value FROM records WHERE {_WHERE_LIVE_SPACE}"
            return dict(db.execute(query, (space, self._clock.now())))

    def put(self, space: str, values: Mapping[str, bytes | None], ttl: float | None = None) -> None:
        with self._database.transaction(write=True) as db:
            _put(db, self._clock.now(), space, values, ttl)

    def swap(
        self, space: str, key: str, old: bytes | None, new: bytes | None, ttl: float | None = None
    ) -> bool:
        with self._database.transaction(write=True) as db:
            now = self._clock.now()
            if unchanged := _get(db, now, space, key) == old:
                _put(db, now, space, {key: new}, ttl)
            return unchanged

    def drop(self, space: str) -> None:
        with self._database.transaction(write=True) as db:
            db.execute("DELETE FROM records WHERE space = ?", (space,))
            db.execute("DELETE FROM spaces WHERE space = ?", (space,))

    def spaces(self, prefix: str) -> list[str]:
        with self._database.transaction(write=False) as db:
            rows = db.execute(
                "SELECT DISTINCT space FROM records WHERE space >= ?1 AND space < ?1 || x'ff' AND NOT EXISTS "
                "(SELECT 1 FROM spaces WHERE spaces.space = records.space AND expires_at <= ?2) ORDER BY space",
                (prefix, self._clock.now()),
            )
            return [name for (name,) in rows]

    # The ledger and rate limits

    def hold(self, task: str, hold_id: str, claims: Sequence[Claim], lease: float) -> list[Balance] | None:
        with self._ledger_transaction() as (db, now):
            return ledger.hold(db, now, task, hold_id, claims, lease)

    def settle(self, task: str, hold_id: str, amounts: Mapping[str, int]) -> bool:
        with self._ledger_transaction() as (db, now):
            return ledger.settle(db, now, task, hold_id, amounts)

    def renew(self, task: str, hold_ids: Sequence[str], lease: float) -> None:
        with self._ledger_transaction() as (db, now):
            ledger.renew(db, now, task, hold_ids, lease)

    def balances(self) -> dict[str, list[Balance]]:
        with self._ledger_transaction() as (db, now):
            return ledger.balances(db, now)

    def reserve_turn(
        self, task: str, key: str, turn_id: str, *, calls: int, period: float, max_wait: float
    ) -> float:
        with self._ledger_transaction() as (db, now):
            return ledger.reserve_turn(db, now, task, key, turn_id, calls, period, max_wait)

    @contextmanager
    def _ledger_transaction(self) -> Iterator[tuple[Connection, float]]:
        with self._database.transaction(write=True) as db:
            now = self._clock.now()
            ledger.expire(db, now)
            yield db, now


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
    text = summary.model_dump_json(exclude_defaults=True)
    started_at = summary.started_at.timestamp()
    row = (number, summary.id, summary.task, summary.span_id, started_at, now + retention, text)
    cursor = db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    assert cursor.lastrowid
    return cursor.lastrowid


def _get(db: Connection, now: float, space: str, key: str) -> bytes | None:
    query = f"SELECT value FROM records WHERE {_WHERE_LIVE_SPACE} AND key = ?3"
    row = db.execute(query, (space, now, key)).fetchone()
    return row[0] if row else None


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
    ledger.expire(db, now)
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
