"""Ledgers and rate limits on SQLite. Each call is one write transaction. A ledger's name is in `task`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from sqlite3 import Connection

import orjson

from governor.clock import Clock
from governor.stores.base import (
    UNKNOWN_LIMIT,
    Balance,
    BalanceId,
    Claim,
    Crossing,
    LedgerReply,
    SpendEntry,
    SpendTotals,
    Store,
    StoredSpend,
)
from governor.stores.common import IDEMPOTENCY_SECONDS, WRITER_SECONDS, reset_time, window_end
from governor.stores.sqlite.connection import SqliteDatabase
from governor.stores.sqlite.spend import add_to_rows, entry_day, read_rows

_CapRow = tuple[str, str, str, int]
"""A cap's primary key: its ledger, key and window, and the end of that."""

_WHERE_CAP = "task = ? AND key = ? AND window = ? AND ends_at = ?"
_SELECT_BALANCE = (
    "SELECT (SELECT cap_limit FROM overrides WHERE task = ?1 AND key = ?2 AND window = ?3), "
    f"coalesce(cap_limit, {UNKNOWN_LIMIT}), coalesce(spent, 0), coalesce(held, 0) "
    "FROM (SELECT 1) LEFT JOIN caps ON task = ?1 AND key = ?2 AND window = ?3 AND ends_at = ?4"
)
_SELECT_OPEN_HOLDS = (
    "SELECT task, id, claims, details FROM holds LEFT JOIN hold_details USING (task, id) "
    "WHERE claims IS NOT NULL"
)
_DELETE_EXPIRED = [
    f"DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {expiry} <= ? LIMIT 100)"
    for table, key, expiry in [
        ("holds", "task, id", "claims IS NULL AND expires_at"),
        ("caps", "task, key, window, ends_at", "ends_at > 0 AND ends_at"),
        ("turns", "task, key, id", "expires_at"),
    ]
]
_DELETE_EVERY = 20
"""Transactions. Each adds at most one row, and a batch deletes 100."""


def expire_ledger(db: Connection, now: float, *, delete: bool = True) -> None:
    """End every hold whose lease has expired, and with `delete`, delete a batch of expired rows."""
    for row in db.execute(f"{_SELECT_OPEN_HOLDS} AND expires_at <= ?", (now,)).fetchall():
        _OpenHold(db, *row).expire(now)
    for statement in _DELETE_EXPIRED if delete else ():
        db.execute(statement, (now,))


class _OpenHold:
    def __init__(self, db: Connection, ledger: str, hold_id: str, claims: str, details: bytes | None) -> None:
        self._db, self._ledger, self._id = db, ledger, hold_id
        self._claims = orjson.loads(claims)
        self._details = orjson.loads(details or "{}")

    def expire(self, now: float) -> None:
        """Charge it in full. Its thresholds are left to the next call, which can report them."""
        amounts = {key: held for key, _, _, held, _ in self._claims}
        self._end(now, amounts, self._details.get("totals"))

    def settle(self, now: float, amounts: Mapping[str, int], totals: SpendTotals | None) -> LedgerReply:
        self._end(now, amounts, totals)
        balances, crossings = [], []
        for key, window, ends_at, _, spends in sorted(self._claims):
            if spends and not 0 < ends_at <= now:
                cap = self._ledger, key, window, ends_at
                limit, thresholds = self._details.get("limits", {}).get(key, (None, ()))
                balances.append(balance := _read_balance(self._db, cap, limit))
                crossings += _mark_thresholds(self._db, cap, balance, thresholds)
        return LedgerReply(True, balances, crossings)

    def _end(self, now: float, amounts: Mapping[str, int], totals: Sequence[int] | None) -> None:
        db, ledger = self._db, self._ledger
        for key, window, ends_at, held, spends in self._claims:
            db.execute(
                f"UPDATE caps SET held = held - ?, spent = spent + ? WHERE {_WHERE_CAP}",
                (held, amounts.get(key, 0) if spends else 0, ledger, key, window, ends_at),
            )
        if totals and "keys" in self._details:
            add_to_rows(db, ledger, self._details["day"], self._details["keys"], totals)
        db.execute(
            "UPDATE holds SET claims = NULL, expires_at = ? WHERE task = ? AND id = ?",
            (now + IDEMPOTENCY_SECONDS, ledger, self._id),
        )


def _current_cap(ledger: str, key: str, window: str | None, now: float) -> _CapRow:
    return ledger, key, window or "", window_end(window, now)


def _read_balance(db: Connection, cap: _CapRow, limit: int | None = None) -> Balance:
    """Its limit is the override, or else `limit`, or else the one last claimed."""
    override, last_claimed, spent, held = db.execute(_SELECT_BALANCE, cap).fetchone()
    limit = next(each for each in (override, limit, last_claimed) if each is not None)
    return Balance(cap[1], limit, spent, held, reset_time(cap[3]), override is not None)


def _mark_thresholds(db: Connection, cap: _CapRow, balance: Balance, shares: Sequence[int]) -> list[Crossing]:
    """Returns those that it has newly reached."""
    mark = "INSERT OR IGNORE INTO thresholds VALUES (?, ?, ?, ?, ?)"
    reached = filter(balance.has_reached, shares)
    return [Crossing(share, balance) for share in reached if db.execute(mark, (*cap, share)).rowcount]


def _hold_details(claims: Sequence[Claim], spend: SpendEntry | None, now: float) -> bytes:
    details: dict[str, object] = {"limits": {claim.key: (claim.limit, claim.thresholds) for claim in claims}}
    if spend is not None:
        details |= {"day": entry_day(spend, now), "keys": spend.keys, "totals": spend.totals}
    return orjson.dumps(details, default=tuple)


class SqliteLedger(Store):
    """The part of `SqliteStore` that keeps shared caps, spending and rate limits."""

    _database: SqliteDatabase
    _clock: Clock
    _transactions, _deleted_at = 0, 0.0

    def hold(
        self,
        ledger: str,
        hold_id: str,
        claims: Sequence[Claim],
        lease: float,
        spend: SpendEntry | None = None,
    ) -> LedgerReply:
        with self._ledger_transaction() as (db, now):
            by_cap, balances, crossings, fits = {}, [], [], True
            for claim in claims:
                cap = _current_cap(ledger, claim.key, claim.window, now)
                by_cap[cap] = claim
                balances.append(balance := _read_balance(db, cap, claim.limit))
                crossings += _mark_thresholds(db, cap, balance, claim.thresholds)
                fits &= balance.spent + balance.held + claim.amount <= balance.limit
            if db.execute("SELECT 1 FROM holds WHERE task = ? AND id = ?", (ledger, hold_id)).fetchone():
                return LedgerReply(True, balances, crossings)
            if not fits:
                limits = [(claim.limit, *cap) for cap, claim in by_cap.items()]
                db.executemany(f"UPDATE caps SET cap_limit = ? WHERE {_WHERE_CAP}", limits)
                return LedgerReply(False, balances, crossings)
            db.executemany(
                "INSERT INTO caps VALUES (?, ?, ?, ?, ?, ?, 0, ?) ON CONFLICT (task, key, window, ends_at) "
                "DO UPDATE SET spends = excluded.spends, cap_limit = excluded.cap_limit, held = held + excluded.held",
                [(*cap, claim.spends, claim.limit, claim.amount) for cap, claim in by_cap.items()],
            )
            record = orjson.dumps([(*cap[1:], claim.amount, claim.spends) for cap, claim in by_cap.items()])
            db.execute(
                "INSERT INTO holds VALUES (?, ?, ?, ?)", (ledger, hold_id, record.decode(), now + lease)
            )
            details = _hold_details(claims, spend, now)
            db.execute("INSERT INTO hold_details VALUES (?, ?, ?)", (ledger, hold_id, details))
            return LedgerReply(True, balances, crossings)

    def settle(
        self, ledger: str, hold_id: str, amounts: Mapping[str, int], totals: SpendTotals | None = None
    ) -> LedgerReply:
        with self._ledger_transaction() as (db, now):
            if row := db.execute(
                f"{_SELECT_OPEN_HOLDS} AND task = ? AND id = ?", (ledger, hold_id)
            ).fetchone():
                return _OpenHold(db, *row).settle(now, amounts, totals)
            expires_at = now + IDEMPOTENCY_SECONDS
            db.execute("INSERT OR IGNORE INTO holds VALUES (?, ?, NULL, ?)", (ledger, hold_id, expires_at))
            return LedgerReply(False)

    def renew(self, ledger: str, hold_ids: Sequence[str], lease: float) -> None:
        with self._ledger_transaction() as (db, now):
            statement = "UPDATE holds SET expires_at = ? WHERE task = ? AND id = ? AND claims IS NOT NULL"
            db.executemany(statement, [(now + lease, ledger, hold_id) for hold_id in hold_ids])

    def balances(self) -> dict[str, list[Balance]]:
        query = (
            "SELECT task, key, window FROM caps WHERE spends AND (ends_at = 0 OR ends_at > ?) "
            "UNION SELECT task, key, window FROM overrides ORDER BY task, key, window"
        )
        by_ledger: dict[str, list[Balance]] = {}
        with self._reading_ledger() as (db, now):
            for ledger, key, window in db.execute(query, (now,)):
                balance = _read_balance(db, _current_cap(ledger, key, window, now))
                by_ledger.setdefault(ledger, []).append(balance)
        return by_ledger

    def read_balances(self, ledger: str, ids: Sequence[BalanceId]) -> list[Balance]:
        with self._ledger_transaction() as (db, now):
            return [_read_balance(db, _current_cap(ledger, *each, now)) for each in ids]

    # Operators' changes

    def set_override(self, ledger: str, cap: BalanceId, limit: int | None, record: bytes) -> None:
        row = ledger, cap.key, cap.window or ""
        with self._ledger_transaction() as (db, _):
            if db.execute("INSERT OR IGNORE INTO audit VALUES (?)", (record,)).rowcount:
                db.execute("DELETE FROM overrides WHERE task = ? AND key = ? AND window = ?", row)
                if limit is not None:
                    db.execute("INSERT INTO overrides VALUES (?, ?, ?, ?)", (*row, limit))

    def adjust(
        self, ledger: str, ids: Sequence[BalanceId], spend: SpendEntry, record: bytes, *, covered: bool
    ) -> LedgerReply:
        usd = spend.totals.usd
        with self._ledger_transaction() as (db, now):
            caps = [_current_cap(ledger, *each, now) for each in ids]
            repeated = bool(db.execute("SELECT 1 FROM audit WHERE record = ?", (record,)).fetchone())
            applies = not repeated and (not covered or _read_balance(db, caps[0]).spent + usd >= 0)
            if applies:
                db.executemany(
                    "INSERT INTO caps VALUES (?1, ?2, ?3, ?4, 1, ?5, max(?6, 0), 0) "
                    "ON CONFLICT (task, key, window, ends_at) DO UPDATE SET spent = max(spent + ?6, 0)",
                    [(*cap, UNKNOWN_LIMIT, usd) for cap in caps],
                )
                add_to_rows(db, ledger, entry_day(spend, now), spend.keys, spend.totals)
                db.execute("INSERT INTO audit VALUES (?)", (record,))
            return LedgerReply(applies or repeated, [_read_balance(db, cap) for cap in caps])

    def audit_records(self) -> list[bytes]:
        with self._database.transaction(write=False) as db:
            return [record for (record,) in db.execute("SELECT record FROM audit")]

    # Spending

    def add_spend(self, ledger: str, writer: str, sequence: int, entries: Sequence[SpendEntry]) -> None:
        advance = (
            "INSERT INTO spend_writers VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT (task, id) DO UPDATE SET sequence = ?3, expires_at = ?4 WHERE sequence < ?3"
        )
        with self._database.transaction(write=True) as db:
            now = self._clock.now()
            db.execute("DELETE FROM spend_writers WHERE expires_at <= ?", (now,))
            if db.execute(advance, (ledger, writer, sequence, now + WRITER_SECONDS)).rowcount:
                for entry in entries:
                    add_to_rows(db, ledger, entry_day(entry, now), entry.keys, entry.totals)

    def read_spend(self, series: str, first: date, last: date) -> list[StoredSpend]:
        with self._reading_ledger() as (db, _):
            return read_rows(db, series, first, last)

    # Rate limits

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
            self._transactions += 1
            if delete := self._transactions >= _DELETE_EVERY or abs(now - self._deleted_at) >= 1:
                self._transactions, self._deleted_at = 0, now
            expire_ledger(db, now, delete=delete)
            yield db, now

    @contextmanager
    def _reading_ledger(self) -> Iterator[tuple[Connection, float]]:
        """For a long read, during which other processes can write."""
        with self._ledger_transaction() as (_, now):
            pass
        with self._database.transaction(write=False) as db:
            yield db, now
