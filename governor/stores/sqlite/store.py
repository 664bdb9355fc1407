"""The SQLite implementation of `Store`. schema.sql has its tables."""

from collections.abc import Collection, Mapping
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Self

from governor.clock import Clock
from governor.stores.sqlite.cleanup import Cleanup, delete_expired
from governor.stores.sqlite.connection import SqliteDatabase
from governor.stores.sqlite.ledger import SqliteLedger
from governor.stores.sqlite.run_index import SqliteRunIndex
from governor.stores.sqlite.runs import SqliteRuns

# In these, ?1 is the current time.
_WHERE_LIVE_SPACE = "space = ?2 AND NOT EXISTS (SELECT 1 FROM spaces WHERE space = ?2 AND expires_at <= ?1)"
_SELECT_VALUE = f"SELECT value FROM records WHERE {_WHERE_LIVE_SPACE} AND key = ?3"


class SqliteStore(SqliteRuns, SqliteLedger):
    def __init__(self, database: SqliteDatabase, clock: Clock) -> None:
        self.blocking = database.path is not None
        self._database = database
        self._reader = database.for_reading()
        self._clock = clock
        self._cleanup = Cleanup()
        self.index = SqliteRunIndex(database, clock)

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

    def purge(self) -> None:
        finished = False
        while not finished:
            with self._database.transaction(write=True) as db:
                finished = delete_expired(db, self._clock.now())
        self._database.vacuum()

    def close(self) -> None:
        self._reader.close()
        self._database.close()

    def _select(self, query: str, *params: object) -> list[Any]:
        """Run a query whose parameters are the current time and then `params`."""
        return self._reader.select(query, self._clock.now(), *params)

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

    def remove(self, space: str, names: Collection[str]) -> None:
        with self._database.transaction(write=True) as db:
            db.executemany("DELETE FROM records WHERE space = ? AND key = ?", [(space, key) for key in names])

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
