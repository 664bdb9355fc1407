"""Ledgers on Redis. Each change is one script. Amounts are sent as strings, since Lua's JSON library rounds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import orjson

from governor.stores import base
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
from governor.stores.common import (
    IDEMPOTENCY_SECONDS,
    WRITER_SECONDS,
    day_from_number,
    day_number,
    reset_time,
    window_end,
)
from governor.stores.redis import keys
from governor.stores.redis.connection import Argument, RedisConnection

_PRELUDE = "clock calendar ledger_keys spend ledger"
_ROWS_PER_PAGE = 2000


class RedisLedger(Store):
    """The part of `RedisStore` that keeps shared caps and spending."""

    _server: RedisConnection

    def hold(
        self,
        ledger: str,
        hold_id: str,
        claims: Sequence[Claim],
        lease: float,
        spend: SpendEntry | None = None,
    ) -> LedgerReply:
        payload = orjson.dumps([_encode_claim(claim) for claim in claims])
        args = hold_id.encode(), lease, payload, orjson.dumps(_encode_entry(spend)) if spend else b""
        reply = self._run("thresholds hold", ledger, *args, more_keys=[_crossings_key(ledger, hold_id)])
        return self._parse(reply, adds_spend_to=ledger if spend else None)

    def settle(
        self, ledger: str, hold_id: str, amounts: Mapping[str, int], totals: SpendTotals | None = None
    ) -> LedgerReply:
        payload = orjson.dumps({key: str(amount) for key, amount in amounts.items()})
        sums = orjson.dumps([*map(str, totals)]) if totals else b""
        names = [_crossings_key(ledger, hold_id), keys.receipt(keys.ledger_part(ledger, "caps"))]
        args = keys.RECEIPT_SECONDS, hold_id.encode(), payload, sums
        reply = self._parse(self._run("thresholds settle", ledger, *args, more_keys=names))
        return reply._replace(balances=sorted(reply.balances, key=lambda each: each.key))

    def renew(self, ledger: str, hold_ids: Sequence[str], lease: float) -> None:
        self._run("renew", ledger, lease, *map(str.encode, hold_ids))

    def balances(self) -> dict[str, list[Balance]]:
        # The first release kept no set of ledgers.
        names = {*map(keys.task_name, self._server.scan(keys.CAPS_PATTERN)), *self._listed_ledgers()}
        return {name: balances for name in sorted(names) if (balances := self._ledger_balances(name))}

    def _ledger_balances(self, ledger: str) -> list[Balance]:
        now, found = self._end_expired_holds(ledger), {}
        for name, text in self._fields(ledger, "caps"):
            window, end, key = name.split(":", 2)
            spent, held, limit, spends = map(int, text.split())
            if spends and not 0 < int(end) <= now:
                found[key, window] = Balance(key, limit, spent, held, reset_time(int(end)))
        for name, text in self._fields(ledger, "overrides"):
            window, key = name.split(":", 1)
            unused = Balance(key, UNKNOWN_LIMIT, 0, 0, reset_time(window_end(window, now)))
            found[key, window] = replace(found.get((key, window), unused), limit=int(text), overridden=True)
        return [found[cap] for cap in sorted(found)]

    def read_balances(self, ledger: str, ids: Sequence[BalanceId]) -> list[Balance]:
        return list(self._parse(self._run("read_balances", ledger, _encode_ids(ids))).balances)

    # Operators' changes

    def set_override(self, ledger: str, cap: BalanceId, limit: int | None, record: bytes) -> None:
        self._list_ledger(ledger)
        name = f"{cap.window or ''}:{cap.key}".encode()
        self._run("override", ledger, record, name, b"" if limit is None else limit)

    def adjust(
        self, ledger: str, ids: Sequence[BalanceId], spend: SpendEntry, record: bytes, *, covered: bool
    ) -> LedgerReply:
        self._list_ledger(ledger)
        entry = orjson.dumps(_encode_entry(spend))
        return self._parse(self._run("adjust", ledger, record, _encode_ids(ids), entry, int(covered)))

    def audit_records(self) -> list[bytes]:
        names = (keys.ledger_part(ledger, "audit") for ledger in self._listed_ledgers())
        return [record for name in names for record in self._server.call("SMEMBERS", name)]

    # Spending

    def add_spend(self, ledger: str, writer: str, sequence: int, entries: Sequence[SpendEntry]) -> None:
        args = WRITER_SECONDS, sequence, orjson.dumps([_encode_entry(entry) for entry in entries])
        reply = self._run(
            "add_spend", ledger, *args, more_keys=[keys.ledger_part(ledger, f"writer:{writer}")]
        )
        self._parse(reply, adds_spend_to=ledger)

    def read_spend(self, series: str, first: date, last: date) -> list[StoredSpend]:
        return [row for name in self._listed_ledgers() for row in self._spend_rows(name, series, first, last)]

    def _spend_rows(self, ledger: str, series: str, first: date, last: date) -> Iterator[StoredSpend]:
        self._end_expired_holds(ledger)
        name = keys.ledger_part(ledger, "spend")
        start = f"[{series}\n{_encode_day(first)}".encode()
        end = f"({series}\n{_encode_day(last)}".encode() + b"\xff"
        while members := self._server.call("ZRANGEBYLEX", name, start, end, b"LIMIT", 0, _ROWS_PER_PAGE):
            for member in members:
                _, day, row, totals = member.decode().split("\n")
                yield StoredSpend(
                    ledger, day_from_number(int(day)), row, SpendTotals(*map(int, totals.split()))
                )
            # Past the last row whatever its totals, which may have changed by now.
            start = b"(" + members[-1].rpartition(b"\n")[0] + b"\n\xff"

    # The set of ledgers, which spares a report a scan of the database. It is in a hash slot of its own, so a
    # script can only say whether its ledger still has to be added.

    def _listed_ledgers(self) -> list[str]:
        return [name.decode() for name in self._server.call("SMEMBERS", keys.LEDGERS)]

    def _list_ledger(self, ledger: str) -> None:
        self._server.call("SADD", keys.LEDGERS, ledger.encode())
        self._server.call("SET", keys.ledger_part(ledger, "listed"), 1)

    def _run(self, script: str, ledger: str, *args: Argument, more_keys: Sequence[bytes] = ()) -> Any:
        names = [*keys.ledger(ledger), *more_keys]
        return self._server.run_script(f"{_PRELUDE} {script}", names, IDEMPOTENCY_SECONDS, *args)

    def _parse(self, text: bytes, *, adds_spend_to: str | None = None) -> LedgerReply:
        reply = orjson.loads(text)
        if adds_spend_to is not None and not reply["listed"]:
            self._list_ledger(adds_spend_to)
        crossings = [Crossing(share, _decode_balance(**balance)) for share, balance in reply["crossings"]]
        return LedgerReply(reply["ok"], [_decode_balance(**each) for each in reply["balances"]], crossings)

    def _end_expired_holds(self, ledger: str) -> int:
        """Returns the server's time."""
        return int(self._run("renew", ledger, 0))

    def _fields(self, ledger: str, part: str) -> Iterator[tuple[str, bytes]]:
        for batch in self._server.read_hash(keys.ledger_part(ledger, part)):
            yield from ((name.decode(), value) for name, value in batch.items())


def _crossings_key(ledger: str, hold_id: str) -> bytes:
    return keys.ledger_part(ledger, f"crossings:{hold_id}")


def _encode_claim(claim: Claim) -> dict[str, object]:
    numbers = {"amount": str(claim.amount), "limit": str(claim.limit), "spends": str(int(claim.spends))}
    return {"key": claim.key, "window": claim.window or "", "thresholds": claim.thresholds, **numbers}


def _encode_ids(ids: Sequence[BalanceId]) -> bytes:
    return orjson.dumps([(key, window or "") for key, window in ids])


def _encode_entry(entry: SpendEntry) -> dict[str, object]:
    rows = [(series, row, overflow_row or False) for series, row, overflow_row in entry.keys]
    day = {} if entry.day is None else {"day": _encode_day(entry.day)}
    return {"keys": rows, "max_rows": base.MAX_BOUNDED_ROWS, "totals": [*map(str, entry.totals)], **day}


def _encode_day(day: date) -> str:
    """Padded, so that days sort as text."""
    return f"{max(day_number(day), 0):07}"


def _decode_balance(key: str, limit: str, spent: str, held: str, ends_at: str, overridden: bool) -> Balance:
    return Balance(key, int(limit), int(spent), int(held), reset_time(int(ends_at)), overridden)
