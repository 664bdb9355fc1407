"""For each driver, a context manager that keeps a statement read-only and cancels it at its deadline."""

import math
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection

from governor.operations.builtin.cancellation import Canceller
from governor.operations.builtin.common import CallNotAllowed

_SCHEMA_PRAGMAS = re.compile(r"(table|index)_(x?info|list)|foreign_key_list")
_EXTENSION_PRAGMAS = {"data_version", "page_size"}
"""Full-text search reads these itself."""
_DENIED_ACTIONS = {
    sqlite3.SQLITE_ATTACH,
    sqlite3.SQLITE_DETACH,
    sqlite3.SQLITE_TRANSACTION,
    sqlite3.SQLITE_SAVEPOINT,
}
_MAY_RESET_READ_ONLY = re.compile(r'\b(set_config|query_to_xml\w*|ts_stat|ts_rewrite)\b|\bu&"', re.IGNORECASE)
"""Before version 16, PostgreSQL lets `set_config` reset read-only. The others could hide a call to it."""


@contextmanager
def _sqlite_session(
    connection: Connection, query: str, canceller: Canceller, read_only: bool
) -> Iterator[None]:
    raw: Any = connection.connection.driver_connection
    previous = connection.exec_driver_sql("PRAGMA query_only").scalar()
    if read_only:
        connection.exec_driver_sql("PRAGMA query_only = 1")
        raw.set_authorizer(_authorize)
    elif not raw.in_transaction and getattr(raw, "autocommit", None) is not True:
        connection.exec_driver_sql("BEGIN")  # The driver would not, for a write that begins with WITH.
    try:
        with canceller.interrupting(raw.interrupt):
            yield
    finally:
        if read_only and not connection.invalidated:  # It may go back to the application's pool.
            raw.set_authorizer(None)
            connection.exec_driver_sql(f"PRAGMA query_only = {previous}")


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    """Denies what could switch `query_only` off, or reach another file."""
    if action == sqlite3.SQLITE_PRAGMA:
        pragma = (first or "").lower()
        allowed = bool(_SCHEMA_PRAGMAS.fullmatch(pragma)) or (pragma in _EXTENSION_PRAGMAS and second is None)
    elif action == sqlite3.SQLITE_FUNCTION:
        allowed = second != "load_extension"
    else:
        allowed = action not in _DENIED_ACTIONS
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


@contextmanager
def _postgresql_session(
    connection: Connection, query: str, canceller: Canceller, read_only: bool
) -> Iterator[None]:
    raw: Any = connection.connection.driver_connection
    resettable = read_only and raw.info.server_version < 160_000
    if resettable and (found := _MAY_RESET_READ_ONLY.search(query)):
        raise CallNotAllowed(f"A read-only query cannot use {found[0]} before PostgreSQL 16")
    if raw.autocommit:
        connection.execution_options(isolation_level="READ COMMITTED")
    with canceller.interrupting(raw.cancel_safe):
        if read_only:
            connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        if (seconds := canceller.seconds_left) < 86_400:
            # A backstop in case this process dies. Otherwise the canceller fires first, and no query can disable it.
            timeout_ms = math.ceil(max(seconds, 0) + 1) * 1000
            connection.exec_driver_sql(f"SET LOCAL statement_timeout = {timeout_ms}")
        yield
        if resettable and connection.exec_driver_sql("SHOW transaction_read_only").scalar() != "on":
            raise CallNotAllowed("A function in the query switched read-only off, so it was rolled back")


SESSION_BY_DRIVER = {"pysqlite": _sqlite_session, "psycopg": _postgresql_session}
"""psycopg2 is not supported: it sends `SELECT 1; COMMIT; DELETE ...` as three statements."""
