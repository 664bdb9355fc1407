"""The ledger and rate limits on SQLite. Each call is one write transaction."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from sqlite3 import Connection

import orjson

from governor.clock import Clock
from governor.stores.base import Balance, Claim, Store
from governor.stores.common import IDEMPOTENCY_SECONDS, reset_time, window_end
from governor.stores.sqlite.connection import SqliteDatabase

_WHERE_CAP = "task = ? AND key = ? AND window = ? AND ends_at = ?"
_DELETE_EXPIRED = [
    f"DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {expiry} <= ? LIMIT 100)"
    for table, key, expiry in [
        ("holds", "task, id", "claims IS NULL AND expires_at"),
        ("caps", "task, key, window, ends_at", "ends_at > 0 AND ends_at"),
        ("turns", "task, key, id", "expires_at"),
    ]
]


def expire_ledger(db: Connection, now: float) -> None:
    """End every hold whose lease has expired, and delete a batch of expired rows."""
    expired = "SELECT task, id, claims FROM holds WHERE claims IS NOT NULL AND expires_at <= ?"
    for task, hold_id, claims in db.execute(expired, (now,)).fetchall():
        _end_hold(db, now, task, hold_id, claims, None)
    for statement in _DELETE_EXPIRED:
        db.execute(statement, (now,))


def _end_hold(
    db: Connection, now: float, task: str, hold_id: str, claims: str, amounts: Mapping[str, int] | None
) -> None:
    """With no `amounts`, the hold is charged in full."""
    for key, window, ends_at, held, spends in orjson.loads(claims):
        charge = held if amounts is None else amounts.get(key, 0)
        db.execute(
            f"UPDATE caps SET held = held - ?, spent = spent + ? WHERE {_WHERE_CAP}",
            (held, charge if spends else 0, task, key, window, ends_at),
        )
    db.execute(
        "UPDATE holds SET claims = NULL, expires_at = ? WHERE task = ? AND id = ?",
        (now + IDEMPOTENCY_SECONDS, task, hold_id),
    )


class SqliteLedger(Store):
    """The part of `SqliteStore` that keeps shared caps and rate limits."""

    _database: SqliteDatabase
    _clock: Clock

    def hold(self, task: str, hold_id: str, claims: Sequence[Claim], lease: float) -> list[Balance] | None:
        with self._ledger_transaction() as (db, now):
            if db.execute("SELECT 1 FROM holds WHERE task = ? AND id = ?", (task, hold_id)).fetchone():
                return None
            by_cap, current, fits = {}, [], True
            for claim in claims:
                cap = claim.key, claim.window or "", window_end(claim.window, now)
                row = db.execute(f"SELECT spent, held FROM caps WHERE {_WHERE_CAP}", (task, *cap)).fetchone()
                spent, held = row or (0, 0)
                by_cap[cap] = claim
                current.append(Balance(claim.key, claim.limit, spent, held, reset_time(cap[2])))
                fits &= spent + held + claim.amount <= claim.limit
            if not fits:
                limits = [(claim.limit, task, *cap) for cap, claim in by_cap.items()]
                db.executemany(f"UPDATE caps SET cap_limit = ? WHERE {_WHERE_CAP}", limits)
                return current
            db.executemany(
                "INSERT INTO caps VALUES (?, ?, ?, ?, ?, ?, 0, ?) ON CONFLICT (task, key, window, ends_at) "
                "DO UPDATE SET spends = excluded.spends, cap_limit = excluded.cap_limit, held = held + excluded.held",
                [(task, *cap, claim.spends, claim.limit, claim.amount) for cap, claim in by_cap.items()],
            )
            record = orjson.dumps([(*cap, claim.amount, claim.spends) for cap, claim in by_cap.items()])
            db.execute("INSERT INTO holds VALUES (?, ?, ?, ?)", (task, hold_id, record.decode(), now + lease))
            return None

    def settle(self, task: str, hold_id: str, amounts: Mapping[str, int]) -> bool:
        with self._ledger_transaction() as (db, now):
            query = "SELECT claims FROM holds WHERE task = ? AND id = ? AND claims IS NOT NULL"
            if row := db.execute(query, (task, hold_id)).fetchone():
                _end_hold(db, now, task, hold_id, row[0], amounts)
            else:
                expires_at = now + IDEMPOTENCY_SECONDS
                db.execute("INSERT OR IGNORE INTO holds VALUES (?, ?, NULL, ?)", (task, hold_id, expires_at))
            return row is not None

    def renew(self, task: str, hold_ids: Sequence[str], lease: float) -> None:
        with self._ledger_transaction() as (db, now):
            statement = "UPDATE holds SET expires_at = ? WHERE task = ? AND id = ? AND claims IS NOT NULL"
            db.executemany(statement, [(now + lease, task, hold_id) for hold_id in hold_ids])

    def balances(self) -> dict[str, list[Balance]]:
        by_task: dict[str, list[Balance]] = {}
        with self._ledger_transaction() as (db, now):
            for task, key, limit, spent, held, ends_at in db.execute(
                "SELECT task, key, cap_limit, spent, held, ends_at FROM caps "
                "WHERE spends AND (ends_at = 0 OR ends_at > ?) ORDER BY task, key, window",
                (now,),
            ):
                by_task.setdefault(task, []).append(Balance(key, limit, spent, held, reset_time(ends_at)))
        return by_task

    def reserve_rate_slot(
        self, task: str, key: str, slot_id: str, *, calls: int, period: float, max_wait: float
    ) -> float:
        with self._ledger_transaction() as (db, now):
            turns = "SELECT moment FROM turns WHERE task = ? AND key = ?"
            if reserved := db.execute(f"{turns} AND id = ?", (task, key, slot_id)).fetchone():
                return max(float(reserved[0]) - now, 0.0)
            # Turns are reserved in order, so the next is one period after the `calls`-th most recent.
            query = f"{turns} AND moment > ? ORDER BY moment DESC LIMIT 1 OFFSET ?"
            earlier = db.execute(query, (task, key, now - period, calls - 1)).fetchone()
            wait = max(float(earlier[0]) - now + period, 0.0) if earlier else 0.0
            if wait <= max_wait:
                moment = now + wait
                row = task, key, slot_id, moment, moment + max(period, IDEMPOTENCY_SECONDS)
                db.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?)", row)
            return wait

    @contextmanager
    def _ledger_transaction(self) -> Iterator[tuple[Connection, float]]:
        with self._database.transaction(write=True) as db:
            now = self._clock.now()
            expire_ledger(db, now)
            yield db, now
