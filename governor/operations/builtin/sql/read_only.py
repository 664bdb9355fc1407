"""How each kind of database is made to keep a statement read-only, and to give it up."""

import math
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection

from governor.operations.builtin.cancellation import Cutoff
from governor.operations.builtin.common import Refused

_READING_PRAGMAS = re.compile(r"(table|index)_(x?info|list)|foreign_key_list")
_ASKED_BY_EXTENSIONS = {"data_version", "page_size"}
"""Full-text search reads these itself."""
_BEYOND_QUERY_ONLY = {
    sqlite3.SQLITE_ATTACH,
    sqlite3.SQLITE_DETACH,
    sqlite3.SQLITE_TRANSACTION,
    sqlite3.SQLITE_SAVEPOINT,
}
_RESETS = re.compile(r'\b(set_config|query_to_xml\w*|ts_stat|ts_rewrite)\b|\bu&"', re.IGNORECASE)
"""Before version 16, PostgreSQL lets `set_config` reset read-only. The others could spell its name unseen."""


@contextmanager
def _sqlite(connection: Connection, query: str, cutoff: Cutoff, read_only: bool) -> Iterator[None]:
    raw: Any = connection.connection.driver_connection
    was = connection.exec_driver_sql("PRAGMA query_only").scalar()
    if read_only:
        connection.exec_driver_sql("PRAGMA query_only = 1")
        raw.set_authorizer(_authorize)
    elif not raw.in_transaction and getattr(raw, "autocommit", None) is not True:
        connection.exec_driver_sql("BEGIN")  # The driver would not, for a write that begins with WITH.
    try:
        with cutoff.watching(raw.interrupt):
            yield
    finally:
        if read_only and not connection.invalidated:  # It may go back to the application's pool.
            raw.set_authorizer(None)
            connection.exec_driver_sql(f"PRAGMA query_only = {was}")


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    """Denies what could switch `query_only` off, or reach another file."""
    if action == sqlite3.SQLITE_PRAGMA:
        pragma = (first or "").lower()
        allowed = bool(_READING_PRAGMAS.fullmatch(pragma)) or (
            pragma in _ASKED_BY_EXTENSIONS and second is None
        )
    elif action == sqlite3.SQLITE_FUNCTION:
        allowed = second != "load_extension"
    else:
        allowed = action not in _BEYOND_QUERY_ONLY
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


@contextmanager
def _postgresql(connection: Connection, query: str, cutoff: Cutoff, read_only: bool) -> Iterator[None]:
    raw: Any = connection.connection.driver_connection
    resettable = read_only and raw.info.server_version < 160_000
    if resettable and (found := _RESETS.search(query)):
        raise Refused(f"A read-only query cannot use {found[0]} before PostgreSQL 16")
    if raw.autocommit:
        connection.execution_options(isolation_level="READ COMMITTED")
    with cutoff.watching(raw.cancel_safe):
        if read_only:
            connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        if (seconds := cutoff.seconds_left) < 86_400:
            # For when this process dies. While it lives, the cutoff comes first, and no query can lift that.
            connection.exec_driver_sql(
                f"SET LOCAL statement_timeout = {math.ceil(max(seconds, 0) + 1) * 1000}"
            )
        yield
        if resettable and connection.exec_driver_sql("SHOW transaction_read_only").scalar() != "on":
            raise Refused("A function in the query switched read-only off, so it was rolled back")


SESSIONS = {"pysqlite": _sqlite, "psycopg": _postgresql}
"""By driver. psycopg2 is not here: it sends `SELECT 1; COMMIT; DELETE ...` as three statements."""
