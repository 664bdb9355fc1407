"""Deletes expired rows in small batches, since SQLite expires nothing by itself."""

from sqlite3 import Connection

from governor.stores.sqlite.ledger import expire_ledger
from governor.stores.sqlite.run_index import prune_index

_INTERVAL_SECONDS = 60
_ROWS = 1000


class Cleanup:
    def __init__(self) -> None:
        self._due_at = 0.0

    def run_if_due(self, db: Connection, now: float, *, added_rows: int) -> None:
        if now >= self._due_at:
            # More rows than were just added, so that it keeps up with any rate of writing.
            finished = delete_expired(db, now, _ROWS + added_rows)
            self._due_at = now + _INTERVAL_SECONDS if finished else now


def delete_expired(db: Connection, now: float, rows: int = _ROWS) -> bool:
    """Delete up to `rows` expired rows from each table. Returns whether none remain."""
    expire_ledger(db, now)
    finished = prune_index(db, now, rows)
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
