"""Creates a store's tables, and upgrades those of an earlier release.

A revision only adds to the format, so that workers of an earlier release can go on using the file.
"""

import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from governor.stores.common import FORMAT_VERSION

APPLICATION_ID = int.from_bytes(b"GVNR")
REVISION = 2
"""schema.sql is revision 1, and revision_<n>.sql makes revision n of the one before."""
_CREATE = re.compile(r"^CREATE (?=TABLE|TRIGGER)", re.MULTILINE)


def create_tables(db: sqlite3.Connection) -> None:
    """Make an empty database a store at revision 1, in the caller's transaction."""
    for statement in _statements("schema.sql"):
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def upgrade(db: sqlite3.Connection) -> None:
    """Apply the revisions that the store lacks, in one transaction. A read-only file gets temporary tables."""
    if _read_revision(db) >= REVISION:
        return
    try:
        _apply_revisions(db, temporary=False)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_READONLY:
            raise
        _apply_revisions(db, temporary=True)


def _apply_revisions(db: sqlite3.Connection, *, temporary: bool) -> None:
    db.execute("BEGIN" if temporary else "BEGIN IMMEDIATE")
    with db:
        for revision in range(_read_revision(db) + 1, REVISION + 1):  # Another process may have come first.
            for statement in _statements(f"revision_{revision}.sql"):
                db.execute(_CREATE.sub("CREATE TEMP ", statement) if temporary else statement)
            db.execute("INSERT INTO revisions VALUES (?)", (revision,))


def _read_revision(db: sqlite3.Connection) -> int:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'revisions'").fetchall():
        return 1
    return int(db.execute("SELECT max(number) FROM revisions").fetchall()[0][0])


def _statements(name: str) -> Iterator[str]:
    """One at a time, since `executescript` would commit the transaction that keeps other processes out."""
    statement = ""
    for line in Path(__file__).with_name(name).read_text().splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
