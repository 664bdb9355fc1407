"""Connects to a SQL database, runs one statement, and translates the driver's errors."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from sqlalchemy.pool import NullPool, SingletonThreadPool, StaticPool

from governor.detectors.scanner import SECRET_WORDS, Scanner
from governor.operations.builtin.cancellation import Canceller
from governor.operations.builtin.common import CallNotAllowed
from governor.operations.builtin.echoes import EchoMask
from governor.operations.builtin.sql.read_only import SESSION_BY_DRIVER
from governor.operations.builtin.sql.statements import bind_statement, fetch_rows

CONNECT_TIMEOUT_SECONDS = 10
_STARTS_LIKE_QUERY = re.compile(r"[\s(]*(select|values|table)\b", re.IGNORECASE)


class DatabaseError(Exception):
    """The driver's message, without the statement's values or a password."""


class SqlDatabase:
    """A database given by URL or Engine. Raises ValueError if it is unsupported. Connects on first use."""

    def __init__(self, target: object, *, read_only: bool) -> None:
        url = target.url if isinstance(target, Engine) else _parse_url(target)
        self._read_only, self.dialect = read_only, url.get_backend_name()
        driver = _driver_name(url)
        self._session = SESSION_BY_DRIVER.get(driver, lambda *_: nullcontext())
        if read_only and driver not in SESSION_BY_DRIVER:
            raise ValueError(
                f"read-only can be enforced on sqlite:// and postgresql+psycopg://, not on {url.drivername}://. "
                "For another, connect as a user who may only read, and pass read_only=False."
            )
        self._engine = target if isinstance(target, Engine) else _create_engine(url)
        if isinstance(self._engine.pool, SingletonThreadPool):
            raise ValueError(_IN_MEMORY_ERROR)
        is_file = self.dialect == "sqlite" and not isinstance(target, Engine) and "uri" not in url.query
        self._file = Path(url.database or "").absolute() if is_file else None
        self._echoes = EchoMask(_secrets_in(url))
        one_connection = isinstance(self._engine.pool, StaticPool)
        self._lock: AbstractContextManager[Any] = threading.Lock() if one_connection else nullcontext()

    def execute(
        self, query: str, params: Mapping[str, Any], max_rows: int, canceller: Canceller
    ) -> list[dict[str, Any]]:
        """Run one statement in its own transaction. Commits only if writes are allowed and it finished in time."""
        clause = bind_statement(query, params)
        # A PostgreSQL cursor accepts exactly one query, and sends only the rows that are fetched.
        streamed = self._read_only or bool(_STARTS_LIKE_QUERY.match(query))
        with self._lock, self._connect() as connection:
            try:
                session = self._session(connection, query, canceller, self._read_only)
                options = {"stream_results": streamed}
                with session, connection.execute(clause, dict(params), execution_options=options) as result:
                    if result.returns_rows:
                        rows = fetch_rows(result, max_rows)
                    elif self._read_only:
                        raise CallNotAllowed("The statement returns no rows. Send one SELECT")
                    else:
                        rows = [{"rows_affected": max(result.rowcount, 0)}]
                if not self._read_only:
                    if canceller.seconds_left <= 0:
                        raise TimeoutError("The statement was cancelled, and nothing was committed")
                    connection.commit()
            except SQLAlchemyError as error:
                raise self._translate_error(error, query) from None
        return rows

    def _connect(self) -> Connection:
        if self._file is not None and self._read_only and not self._file.exists():
            raise FileNotFoundError(f"There is no database file {self._file}")  # SQLite would create it.
        try:
            return self._engine.connect()
        except SQLAlchemyError as error:
            kind = DatabaseError if self.dialect == "sqlite" else ConnectionError
            raise kind(self._error_message(error)) from None

    def _translate_error(self, error: SQLAlchemyError, query: str) -> Exception:
        message, cause = self._error_message(error), getattr(error, "orig", None)
        code = getattr(cause, "sqlstate", None) or getattr(cause, "sqlite_errorname", None)
        if isinstance(error, DBAPIError) and error.connection_invalidated:
            return ConnectionError(message)
        if code in ("57014", "SQLITE_INTERRUPT"):
            return TimeoutError(message)
        # To PostgreSQL, a cursor for anything but a query is a syntax error.
        not_a_query = code in ("42601", "0A000") and not _STARTS_LIKE_QUERY.match(query)
        if self._read_only and (not_a_query or code in ("25006", "SQLITE_READONLY", "SQLITE_AUTH")):
            return CallNotAllowed(f"{message}. The database is read-only here, and takes one SELECT")
        return DatabaseError(message)

    def _error_message(self, error: SQLAlchemyError) -> str:
        cause = getattr(error, "orig", None) or error
        # PostgreSQL's full message also quotes the cursor's declaration.
        diagnostics = getattr(cause, "diag", None)
        parts = [getattr(diagnostics, f"message_{part}", None) for part in ("primary", "hint")]
        return self._echoes.text(". ".join(filter(None, parts)) or " ".join(str(cause).split()))


_IN_MEMORY_ERROR = (
    "a SQLite database in memory would be empty on each thread. Use a file, or an Engine with "
    "poolclass=StaticPool and connect_args={'check_same_thread': False}."
)


def _parse_url(target: object) -> URL:
    """No error quotes the URL, since it may contain a password."""
    if not isinstance(target, str | URL):
        raise ValueError(f"give a URL such as sqlite:///shop.db or an Engine, not a {type(target).__name__}.")
    try:
        url = make_url(target.strip() if isinstance(target, str) else target)
    except (ArgumentError, ValueError):
        raise ValueError(
            "this is not a URL. Write sqlite:///shop.db or postgresql://user@host/shop."
        ) from None
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:") and not url.host:
            raise ValueError(_IN_MEMORY_ERROR)
    elif "@" in f"{url.host}{url.database}":
        raise ValueError("its URL has a second @. In a password, write %40.")
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


def _secrets_in(url: URL) -> Iterator[str]:
    """Its password, and the secrets in its query, such as `sslpassword` or the `PWD` in `odbc_connect`."""
    yield str(url.password or "")
    scanner = Scanner(secret_words=SECRET_WORDS)
    for name, values in url.query.items():  # `normalized_query` is broken in SQLAlchemy 2.0.0.
        for value in [values] if isinstance(values, str) else values:
            if scanner.find(f"{name}=x"):
                yield value
            yield from (value[start:end].strip("{}") for start, end, _ in scanner.find(value))


def _driver_name(url: URL) -> str:
    try:
        dialect = url.get_dialect()
    except (ArgumentError, ValueError):
        raise ValueError(
            f"SQLAlchemy knows no {url.drivername}://. Check it, or install its dialect."
        ) from None
    if dialect.is_async:
        raise ValueError("its driver is async. Name a sync one, which serves async callers too.")
    return dialect.driver


def _create_engine(url: URL) -> Engine:
    """Without a pool, no session state leaks from one statement to the next, and no connection goes stale."""
    if url.drivername == "postgresql+psycopg" and "connect_timeout" not in url.query:
        url = url.update_query_dict({"connect_timeout": str(CONNECT_TIMEOUT_SECONDS)})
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
