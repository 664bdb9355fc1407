"""The index of runs on SQLite. A run's number is that of its row in `runs`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from sqlite3 import Connection

import orjson

from governor.clock import Clock
from governor.stores.run_index import (
    ANY_RUN,
    BLOCK_BYTES,
    BLOCK_SIZE,
    Bitmap,
    BlockBounds,
    IndexEntry,
    PendingRun,
    RunIndex,
)
from governor.stores.sqlite.connection import SqliteDatabase

_PRUNE_ROWS = 1000
_SELECT_EXPIRED = "SELECT run FROM run_entries WHERE expires_at <= ? LIMIT ?"
# It goes from each term straight to the next, where DISTINCT would read all their blocks.
_SELECT_TERMS = """
    WITH RECURSIVE found (term) AS (
        SELECT min(term) FROM run_terms WHERE term >= ?1
        UNION ALL
        SELECT (SELECT min(term) FROM run_terms WHERE term > found.term) FROM found WHERE term < ?1 || x'ff'
        LIMIT ?2
    )
    SELECT term FROM found WHERE term < ?1 || x'ff'
"""
_SAVE_ENTRY = "REPLACE INTO run_entries SELECT number, expires_at, ?2 FROM runs WHERE number = ?1"
_WIDEN_BOUNDS = (
    "INSERT INTO run_blocks VALUES (?1, ?2, ?2, ?3) ON CONFLICT (block) DO UPDATE SET "
    "first_start = min(first_start, ?2), last_start = max(last_start, ?2), max_usd = max(max_usd, ?3)"
)


class SqliteRunIndex(RunIndex):
    def __init__(self, database: SqliteDatabase, clock: Clock) -> None:
        self._database, self._clock = database, clock

    def pending(self, limit: int) -> list[PendingRun]:
        now = self._clock.now()
        while self._database.select(_SELECT_EXPIRED, now, 1):
            with self._database.transaction(write=True) as db:
                prune_index(db, now, _PRUNE_ROWS)
        query = "SELECT id, version FROM pending_runs CROSS JOIN runs ON run = number WHERE +expires_at > ? LIMIT ?"
        return [PendingRun(*row) for row in self._database.select(query, now, limit)]

    def add(self, entries: Sequence[tuple[PendingRun, IndexEntry | None]]) -> None:
        query = "SELECT run FROM runs JOIN pending_runs ON run = number WHERE id = ?"
        with self._database.transaction(write=True) as db:
            by_number = {}
            for run, entry in entries:
                if row := db.execute(query, (run.id,)).fetchone():
                    by_number[row[0]] = entry
                    db.execute(
                        "DELETE FROM pending_runs WHERE run = ? AND version = ?", (row[0], run.version)
                    )
            update_index(db, by_number)

    def bitmaps(self, terms: Collection[str]) -> list[Bitmap]:
        query = "SELECT block, bits FROM run_terms WHERE term = ?"
        with self._database.transaction(write=False) as db:
            return [
                {block: int.from_bytes(bits, "little") for block, bits in db.execute(query, (term,))}
                for term in terms
            ]

    def bounds(self) -> dict[int, BlockBounds]:
        return {row[0]: BlockBounds(*row[1:]) for row in self._database.select("SELECT * FROM run_blocks")}

    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        query = "SELECT entry FROM json_each(?) CROSS JOIN run_entries ON run = value"
        rows = self._database.select(query, orjson.dumps(numbers).decode())
        return [IndexEntry.parse(data) for (data,) in rows]

    def terms(self, prefix: str, limit: int) -> list[str]:
        return [term for (term,) in self._database.select(_SELECT_TERMS, prefix, limit)]


def read_entry(db: Connection, number: int) -> IndexEntry | None:
    row = db.execute("SELECT entry FROM run_entries WHERE run = ?", (number,)).fetchone()
    return IndexEntry.parse(row[0]) if row else None


def update_index(db: Connection, entries: Mapping[int, IndexEntry | None]) -> None:
    """Replace the entries of these runs. `None` removes one."""
    flipped: defaultdict[tuple[str, int], int] = defaultdict(int)
    for number, entry in entries.items():
        if entry == (old := read_entry(db, number)):
            continue
        block, bit = divmod(number, BLOCK_SIZE)
        for term in (old.terms if old else set()) ^ (entry.terms if entry else set()):
            flipped[term, block] |= 1 << bit
        if entry is None:
            db.execute("DELETE FROM run_entries WHERE run = ?", (number,))
        else:
            db.execute(_SAVE_ENTRY, (number, entry.dump()))
            db.execute(_WIDEN_BOUNDS, (block, entry.started_at, entry.usd))
    for (term, block), mask in flipped.items():
        _flip_bits(db, term, block, mask)


def prune_index(db: Connection, now: float, rows: int) -> bool:
    """Remove up to `rows` entries of runs that have expired or were deleted. Returns whether none remain."""
    expired = db.execute(_SELECT_EXPIRED, (now, rows)).fetchall()
    update_index(db, {number: None for (number,) in expired})
    return len(expired) < rows


def _flip_bits(db: Connection, term: str, block: int, mask: int) -> None:
    row = db.execute("SELECT bits FROM run_terms WHERE term = ? AND block = ?", (term, block)).fetchone()
    if bits := mask ^ int.from_bytes(row[0] if row else b"", "little"):
        db.execute(
            "REPLACE INTO run_terms VALUES (?, ?, ?)", (term, block, bits.to_bytes(BLOCK_BYTES, "little"))
        )
        return
    db.execute("DELETE FROM run_terms WHERE term = ? AND block = ?", (term, block))
    if term == ANY_RUN:
        db.execute("DELETE FROM run_blocks WHERE block = ?", (block,))
