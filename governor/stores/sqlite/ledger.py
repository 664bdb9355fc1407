"""The ledger and rate limits on SQLite. Each function runs inside one write transaction."""

from collections.abc import Mapping, Sequence
from sqlite3 import Connection

import orjson

from governor.stores.base import Balance, Claim
from governor.stores.common import IDEMPOTENCY_SECONDS, reset_time, window_end

_WHERE_CAP = "task = ? AND key = ? AND window = ? AND ends_at = ?"
_DELETE_EXPIRED = [
    f"DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {expiry} <= ? LIMIT 100)"
    for table, key, expiry in [
        ("holds", "task, id", "claims IS NULL AND expires_at"),
        ("caps", "task, key, window, ends_at", "ends_at > 0 AND ends_at"),
        ("turns", "task, key, id", "expires_at"),
    ]
]


def expire(db: Connection, now: float) -> None:
    """End every hold whose lease has expired, and delete a batch of expired rows."""
    expired = "SELECT task, id, claims FROM holds WHERE claims IS NOT NULL AND expires_at <= ?"
    for task, hold_id, claims in db.execute(expired, (now,)).fetchall():
        _end_hold(db, now, task, hold_id, claims, None)
    for statement in _DELETE_EXPIRED:
        db.execute(statement, (now,))


def hold(
    db: Connection, now: float, task: str, hold_id: str, claims: Sequence[Claim], lease: float
) -> list[Balance] | None:
    if db.execute("SELECT 1 FROM holds WHERE task = ? AND id = ?", (task, hold_id)).fetchone():
        return None
    caps = [(claim.key, claim.window or "", window_end(claim.window, now)) for claim in claims]
    current = []
    for cap, claim in zip(caps, claims, strict=True):
        row = db.execute(f"SELECT spent, held FROM caps WHERE {_WHERE_CAP}", (task, *cap)).fetchone()
        spent, held = row or (0, 0)
        current.append(Balance(claim.key, claim.limit, spent, held, reset_time(cap[2])))
    taken = dict(zip(caps, claims, strict=True))
    if any(b.spent + b.held + claim.amount > b.limit for b, claim in zip(current, claims, strict=True)):
        limits = [(claim.limit, task, *cap) for cap, claim in taken.items()]
        db.executemany(f"UPDATE caps SET cap_limit = ? WHERE {_WHERE_CAP}", limits)
        return current
    db.executemany(
        "INSERT INTO caps VALUES (?, ?, ?, ?, ?, ?, 0, ?) ON CONFLICT (task, key, window, ends_at) "
        "DO UPDATE SET spends = excluded.spends, cap_limit = excluded.cap_limit, held = held + excluded.held",
        [(task, *cap, claim.spends, claim.limit, claim.amount) for cap, claim in taken.items()],
    )
    record = orjson.dumps([(*cap, claim.amount, claim.spends) for cap, claim in taken.items()]).decode()
    db.execute("INSERT INTO holds VALUES (?, ?, ?, ?)", (task, hold_id, record, now + lease))
    return None


def settle(db: Connection, now: float, task: str, hold_id: str, amounts: Mapping[str, int]) -> bool:
    query = "SELECT claims FROM holds WHERE task = ? AND id = ? AND claims IS NOT NULL"
    row = db.execute(query, (task, hold_id)).fetchone()
    if row:
        _end_hold(db, now, task, hold_id, row[0], amounts)
    else:
        db.execute(
            "INSERT OR IGNORE INTO holds VALUES (?, ?, NULL, ?)", (task, hold_id, now + IDEMPOTENCY_SECONDS)
        )
    return row is not None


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


def renew(db: Connection, now: float, task: str, hold_ids: Sequence[str], lease: float) -> None:
    db.executemany(
        "UPDATE holds SET expires_at = ? WHERE task = ? AND id = ? AND claims IS NOT NULL",
        [(now + lease, task, hold_id) for hold_id in hold_ids],
    )


def balances(db: Connection, now: float) -> dict[str, list[Balance]]:
    by_task: dict[str, list[Balance]] = {}
    for task, key, limit, spent, held, ends_at in db.execute(
        "SELECT task, key, cap_limit, spent, held, ends_at FROM caps "
        "WHERE spends AND (ends_at = 0 OR ends_at > ?) ORDER BY task, key, window",
        (now,),
    ):
        by_task.setdefault(task, []).append(Balance(key, limit, spent, held, reset_time(ends_at)))
    return by_task


def reserve_turn(
    db: Connection, now: float, task: str, key: str, turn_id: str, calls: int, period: float, max_wait: float
) -> float:
    turns = "SELECT moment FROM turns WHERE task = ? AND key = ?"
    if reserved := db.execute(f"{turns} AND id = ?", (task, key, turn_id)).fetchone():
        return max(float(reserved[0]) - now, 0.0)
    # Turns are reserved in order, so the next is one period after the `calls`-th most recent.
    earlier = db.execute(
        f"{turns} AND moment > ? ORDER BY moment DESC LIMIT 1 OFFSET ?", (task, key, now - period, calls - 1)
    ).fetchone()
    wait = max(float(earlier[0]) - now + period, 0.0) if earlier else 0.0
    if wait <= max_wait:
        moment = now + wait
        expires_at = moment + max(period, IDEMPOTENCY_SECONDS)
        db.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?)", (task, key, turn_id, moment, expires_at))
    return wait
