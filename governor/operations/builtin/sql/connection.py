"""A database: connecting to it, running one statement, and wording its errors."""

import re
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from sqlalchemy.pool import NullPool, SingletonThreadPool, StaticPool

from governor.operations.builtin.cancellation import Cutoff
from governor.operations.builtin.common import Refused
from governor.operations.builtin.sql.read_only import SESSIONS
from governor.operations.builtin.sql.statements import rows_of, statement

CONNECT_SECONDS = 10
_BEGINS_AS_A_QUERY = re.compile(r"[\s(]*(select|values|table)\b", re.IGNORECASE)


class DatabaseError(Exception):
    """The driver's words, without the statement's values or a password."""


class Database:
    """Raises ValueError for one that cannot be used. Nothing is opened until the first statement."""

    def __init__(self, given: object, *, read_only: bool) -> None:
        url = given.url if isinstance(given, Engine) else _url(given)
        self._read_only, self.dialect = read_only, url.get_backend_name()
        self._session = SESSIONS.get(_driver(url))
        if read_only and self._session is None:
            raise ValueError(
                f"read-only can be enforced on sqlite:// and postgresql+psycopg://, not on {url.drivername}://. "
                "For another, connect as a user who may only read, and pass read_only=False."
            )
        self._engine = given if isinstance(given, Engine) else _engine_for(url)
        if isinstance(self._engine.pool, SingletonThreadPool):
            raise ValueError(_IN_MEMORY)
        is_file = self.dialect == "sqlite" and not isinstance(given, Engine) and "uri" not in url.query
        self._file = Path(url.database or "").absolute() if is_file else None
        self._passwords = [str(each) for each in (url.password, url.query.get("password")) if each]
        one_connection = isinstance(self._engine.pool, StaticPool)
        self._turn: AbstractContextManager[Any] = threading.Lock() if one_connection else nullcontext()

    def rows(
        self, query: str, params: Mapping[str, Any], max_rows: int, cutoff: Cutoff
    ) -> list[dict[str, Any]]:
        """In a transaction of its own, which is committed only if it may write and all went well in time."""
        clause = statement(query, params)
        # PostgreSQL takes one query for a cursor and nothing else, and sends no row that is not fetched.
        streamed = self._read_only or bool(_BEGINS_AS_A_QUERY.match(query))
        with self._turn, self._connect() as connection:
            try:
                session = (
                    self._session(connection, query, cutoff, self._read_only)
                    if self._session
                    else nullcontext()
                )
                options = {"stream_results": streamed}
                with session, connection.execute(clause, dict(params), execution_options=options) as result:
                    if result.returns_rows:
                        rows = rows_of(result, max_rows)
                    elif self._read_only:
                        raise Refused("The statement gives no rows. Send one SELECT")
                    else:
                        rows = [{"rows_affected": max(result.rowcount, 0)}]
                if not self._read_only:
                    cutoff.check()
                    connection.commit()
            except SQLAlchemyError as error:
                raise self._worded(error, query) from None
        return rows

    def _connect(self) -> Connection:
        if self._file is not None and self._read_only and not self._file.exists():
            raise FileNotFoundError(f"There is no database file {self._file}")  # SQLite would make one.
        try:
            return self._engine.connect()
        except SQLAlchemyError as error:
            kind = DatabaseError if self.dialect == "sqlite" else ConnectionError
            raise kind(self._words(error)) from None

    def _worded(self, error: SQLAlchemyError, query: str) -> Exception:
        words, cause = self._words(error), getattr(error, "orig", None)
        code = getattr(cause, "sqlstate", None) or getattr(cause, "sqlite_errorname", None)
        if isinstance(error, DBAPIError) and error.connection_invalidated:
            return ConnectionError(words)
        if code in ("57014", "SQLITE_INTERRUPT"):
            return TimeoutError(words)
        # To PostgreSQL, a cursor for anything but a query is a syntax error.
        no_query = code in ("42601", "0A000") and not _BEGINS_AS_A_QUERY.match(query)
        if self._read_only and (no_query or code in ("25006", "SQLITE_READONLY", "SQLITE_AUTH")):
            return Refused(f"{words}. The database is read-only here, and takes one SELECT")
        return DatabaseError(words)

    def _words(self, error: SQLAlchemyError) -> str:
        cause = getattr(error, "orig", None) or error
        # PostgreSQL's whole message goes on to quote the cursor's declaration.
        parts = [
            getattr(getattr(cause, "diag", None), f"message_{part}", None) for part in ("primary", "hint")
        ]
        words = ". ".join(filter(None, parts)) or " ".join(str(cause).split())
        for password in self._passwords:
            words = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "[redacted]", words)
        return words


_IN_MEMORY = (
    "a SQLite database in memory would be empty on each thread. Use a file, or an Engine with "
    "poolclass=StaticPool and connect_args={'check_same_thread': False}."
)


def _url(given: object) -> URL:
    """No error quotes it, since it may hold a password."""
    if not isinstance(given, str | URL):
        raise ValueError(f"give a URL such as sqlite:///shop.db or an Engine, not a {type(given).__name__}.")
    try:
        url = make_url(given.strip() if isinstance(given, str) else given)
    except (ArgumentError, ValueError):
        raise ValueError(
            "this is not a URL. Write sqlite:///shop.db or postgresql://user@host/shop."
        ) from None
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:") and not url.host:
            raise ValueError(_IN_MEMORY)
    elif "@" in f"{url.host}{url.database}":
        raise ValueError("its URL has a second @. In a password, write %40.")
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


def _driver(url: URL) -> str:
    try:
        dialect = url.get_dialect()
    except (ArgumentError, ValueError):
        raise ValueError(
            f"SQLAlchemy knows no {url.drivername}://. Check it, or install its dialect."
        ) from None
    if dialect.is_async:
        raise ValueError("its driver is async. Name a sync one, which serves async callers too.")
    return dialect.driver


def _engine_for(url: URL) -> Engine:
    """With no pool, nothing of one statement reaches the next, and no connection goes stale."""
    if url.drivername == "postgresql+psycopg" and "connect_timeout" not in url.query:
        url = url.update_query_dict({"connect_timeout": str(CONNECT_SECONDS)})
    try:
        return create_engine(url, poolclass=NullPool)
    except ImportError as error:
        package = '"psycopg[binary]"' if url.drivername.endswith("+psycopg") else error.name
        raise ValueError(f"its driver is missing. Run: pip install {package}") from None
    except (ArgumentError, ValueError):
        raise ValueError(
            f"SQLAlchemy cannot use this {url.drivername}:// URL. "
            "Write it like sqlite:///shop.db, with three slashes, or postgresql://user@host/shop."
        ) from None
