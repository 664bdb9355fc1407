"""The Redis implementation of `Store`. docs/stores.md lists its keys."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Self

import orjson

from governor.clock import Clock
from governor.stores.base import Balance, Claim
from governor.stores.common import (
    IDEMPOTENCY_SECONDS,
    reset_time,
)
from governor.stores.redis import keys
from governor.stores.redis.connection import Argument, RedisConnection
from governor.stores.redis.run_index import RedisRunIndex
from governor.stores.redis.runs import RedisRuns
from governor.stores.redis.url import connection_from_url

_RECEIPT_SECONDS = 120


class RedisStore(RedisRuns):
    def __init__(self, server: RedisConnection) -> None:
        self._server = server
        self.index = RedisRunIndex(server)

    @classmethod
    def from_url(cls, scheme: str, rest: str, *, clock: Clock, create: bool) -> Self:
        return cls(connection_from_url(scheme, rest, create=create))

    def __str__(self) -> str:
        return str(self._server)

    def close(self) -> None:
        self._server.close()

    # Working records

    def get(self, space: str, key: str) -> bytes | None:
        value: bytes | None = self._server.call("HGET", keys.space(space), key.encode())
        return value

    def get_all(self, space: str) -> dict[str, bytes]:
        values = self._server.call("HGETALL", keys.space(space))
        return {key.decode(): value for key, value in values.items()}

    def put(self, space: str, values: Mapping[str, bytes | None], ttl: float | None = None) -> None:
        self._server.run_script("space put", [keys.space(space)], _milliseconds(ttl), *_encode_values(values))

    def swap(
        self, space: str, key: str, old: bytes | None, new: bytes | None, ttl: float | None = None
    ) -> bool:
        name = keys.space(space)
        change = _encode_optional(old), key.encode(), _encode_optional(new)
        args = _milliseconds(ttl), _RECEIPT_SECONDS, *change
        return bool(self._server.run_script("space swap", [name, keys.receipt(name)], *args))

    def put_if(
        self,
        space: str,
        key: str,
        expected: bytes | None,
        values: Mapping[str, bytes | None],
        ttl: float | None = None,
    ) -> bytes | None:
        args = _milliseconds(ttl), _encode_optional(expected), key.encode(), *_encode_values(values)
        found: bytes | None = self._server.run_script("space put_if", [keys.space(space)], *args)
        return found

    def drop(self, space: str) -> None:
        self._server.call("UNLINK", keys.space(space))

    def spaces(self, prefix: str) -> list[str]:
        return sorted(map(keys.space_name, self._server.scan(keys.space_pattern(prefix))))

    # The ledger and rate limits. Amounts are sent as strings, since Lua's JSON library rounds numbers.

    def hold(self, task: str, hold_id: str, claims: Sequence[Claim], lease: float) -> list[Balance] | None:
        payload = orjson.dumps([_encode_claim(claim) for claim in claims])
        rows = self._ledger_script("calendar hold", keys.ledger(task), hold_id.encode(), lease, payload)
        if not rows:
            return None
        return [
            Balance(claim.key, claim.limit, int(spent), int(held), reset_time(int(ends_at)))
            for claim, (spent, held, ends_at) in zip(claims, rows, strict=True)
        ]

    def settle(self, task: str, hold_id: str, amounts: Mapping[str, int]) -> bool:
        ledger = keys.ledger(task)
        payload = orjson.dumps({key: str(amount) for key, amount in amounts.items()})
        names = [*ledger, keys.receipt(ledger[0])]
        return bool(self._ledger_script("settle", names, _RECEIPT_SECONDS, hold_id.encode(), payload))

    def renew(self, task: str, hold_ids: Sequence[str], lease: float) -> None:
        self._ledger_script("renew", keys.ledger(task), lease, *map(str.encode, hold_ids))

    def balances(self) -> dict[str, list[Balance]]:
        # Scan for tasks: a list of them would be in another hash slot, and cost each hold a second round trip.
        tasks = map(keys.task_name, self._server.scan(keys.CAPS_PATTERN))
        return {task: balances for task in sorted(tasks) if (balances := self._task_balances(task))}

    def _task_balances(self, task: str) -> list[Balance]:
        ledger = keys.ledger(task)
        now = self._ledger_script("renew", ledger, 0)  # Renews nothing, but ends expired holds.
        found = {}
        for part in self._server.read_hash(ledger[0]):
            for name, text in part.items():
                window, end, key = name.decode().split(":", 2)
                spent, held, limit, spends = map(int, text.split())
                if spends and not 0 < int(end) <= now:
                    found[key, window] = Balance(key, limit, spent, held, reset_time(int(end)))
        return [found[cap] for cap in sorted(found)]

    def _ledger_script(self, script: str, ledger: Sequence[bytes], *args: Argument) -> Any:
        return self._server.run_script(f"clock ledger {script}", ledger, IDEMPOTENCY_SECONDS, *args)

    def reserve_rate_slot(
        self, task: str, key: str, slot_id: str, *, calls: int, period: float, max_wait: float
    ) -> float:
        args = IDEMPOTENCY_SECONDS, slot_id.encode(), calls, period, max_wait
        return float(self._server.run_script("clock rate_limit", [keys.rate_slots(task, key)], *args))


def _encode_claim(claim: Claim) -> dict[str, str]:
    numbers = {"amount": str(claim.amount), "limit": str(claim.limit), "spends": str(int(claim.spends))}
    return {"key": claim.key, "window": claim.window or "", **numbers}


def _encode_values(values: Mapping[str, bytes | None]) -> Iterable[bytes]:
    return chain.from_iterable((key.encode(), _encode_optional(value)) for key, value in values.items())


def _encode_optional(value: bytes | None) -> bytes:
    return b"" if value is None else b"=" + value


def _milliseconds(seconds: float | None) -> Argument:
    return b"" if seconds is None else math.ceil(seconds * 1000)
