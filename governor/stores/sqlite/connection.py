"""A SQLite connection, shared by the threads of a process."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from governor.errors import StoreError
from governor.stores.common import check_format
from governor.stores.sqlite import schema

_BUSY_TIMEOUT_SECONDS = 15
_EMPTY_IDENTITY = (0, 0, 0)


class SqliteDatabase:
    """A SQLite database in a file, which processes can share, or without a `path` in memory."""

    def __init__(self, path: Path | None = None, *, create: bool = True, git_ignored: bool = False) -> None:
        self.path = path
        self._create = create
        self._git_ignored = git_ignored
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        with _fork_lock:
            _databases.add(self)

    def __str__(self) -> str:
        return f"sqlite:///{self.path}" if self.path else "memory://"

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()

    def for_reading(self) -> "SqliteDatabase":
        """Another connection to the file, so that a read does not queue behind a write that waits for its lock."""
        return (
            SqliteDatabase(self.path, create=self._create, git_ignored=self._git_ignored)
            if self.path
            else self
        )

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        with self._connected() as db:
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with db:
                yield db

    def vacuum(self) -> None:
        """Rewrite the file and empty its write-ahead log, since both keep the bytes of deleted rows."""
        with self._connected() as db:
            db.execute("VACUUM")
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise StoreError(
                    f"Deleted data is still in the files of {self}, because another process is in the middle of "
                    "reading it. Try again when that has ended."
                )

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        # Without a timeout here, each queued thread would in turn wait the full time for another process's lock.
        if not self._lock.acquire(timeout=_BUSY_TIMEOUT_SECONDS):
            raise StoreError(f"Cannot use the store {self}: database is locked.")
        try:
            self._connection = self._connection or self._connect()
            yield self._connection
        except (sqlite3.Error, OSError, OverflowError, UnicodeError) as error:
            raise StoreError(f"Cannot use the store {self}: {error}.") from error
        finally:
            self._lock.release()

    def select(self, query: str, *params: object) -> list[Any]:
        with self.transaction(write=False) as db:
            return db.execute(query, params).fetchall()

    def close(self) -> None:
        with self._lock:
            if self._connection and self.path:  # A database in memory would lose its data.
                self._connection.close()
                self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if self.path:
            self._prepare_path(self.path)
        name = self.path or ":memory:"
        db = sqlite3.connect(
            name, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            self._initialize(db)
        except BaseException:
            db.close()
            raise
        return db

    def _prepare_path(self, path: Path) -> None:
        if path.is_dir():
            raise StoreError(f"The store {self} is a folder. Name a file in it, such as governor.db.")
        if path.exists():
            return
        if not self._create:
            raise StoreError(
                f"There is no store at {path}. Run a governed agent first, "
                "or name its store with --store or GOVERNOR_STORE."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        ignore = path.with_name(".gitignore")
        if self._git_ignored and not ignore.exists():
            ignore.write_text("*\n")

    def _initialize(self, db: sqlite3.Connection) -> None:
        # SQLite treats any one-byte file as an empty database.
        one_byte = self.path and self.path.stat().st_size == 1
        if self._create and not one_byte and _read_identity(db) == _EMPTY_IDENTITY:
            db.execute("BEGIN IMMEDIATE")
            with db:
                if _read_identity(db) == _EMPTY_IDENTITY:  # Another process may have created them.
                    schema.create_tables(db)
        application, version, _ = _read_identity(db)
        if application != schema.APPLICATION_ID:
            raise StoreError(f"The file {self.path} is not a Governor store. Name another file.")
        check_format(version, self)
        _switch_to_wal(db)
        db.execute("PRAGMA synchronous = NORMAL")
        schema.upgrade(db)


def _read_identity(db: sqlite3.Connection) -> tuple[int, ...]:
    """The file's application id, its format version, and how many tables and indexes it has."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    try:
        return tuple(db.execute(query).fetchone())
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
            raise
        return -1, -1, -1


def _switch_to_wal(db: sqlite3.Connection) -> None:
    """The switch upgrades a read lock, and for that SQLite reports a busy file without waiting."""
    deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


# A child inherits SQLite's record of the file locks it holds, but not the locks, and could then corrupt
# the file even through a new connection. So no file is open, and no transaction under way, during a fork.
_databases: weakref.WeakSet[SqliteDatabase] = weakref.WeakSet()
_locked_for_fork = ExitStack()
_fork_lock = threading.RLock()


def _before_fork() -> None:
    _fork_lock.acquire()
    for database in list(_databases):
        _locked_for_fork.enter_context(database._lock)
        database.close()


def _after_fork() -> None:
    _locked_for_fork.close()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
