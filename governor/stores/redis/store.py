"""The Redis implementation of `Store`. docs/stores.md lists its keys."""

import math
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Self

from governor.clock import Clock
from governor.stores.common import (
    IDEMPOTENCY_SECONDS,
)
from governor.stores.redis import keys
from governor.stores.redis.connection import Argument, RedisConnection
from governor.stores.redis.ledger import RedisLedger
from governor.stores.redis.run_index import RedisRunIndex
from governor.stores.redis.runs import RedisRuns
from governor.stores.redis.url import connection_from_url


class RedisStore(RedisRuns, RedisLedger):
    def __init__(self, server: RedisConnection) -> None:
        self._server = server
        self.index = RedisRunIndex(server)

    @classmethod
    def from_url(cls, scheme: str, rest: str, *, clock: Clock, create: bool) -> Self:
        return cls(connection_from_url(scheme, rest, create=create))

    def __str__(self) -> str:
        return str(self._server)

    def purge(self) -> None:
        """Redis deletes expired keys itself, and its files are its operator's to rewrite."""
        self.index.pending(1)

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
        args = _milliseconds(ttl), keys.RECEIPT_SECONDS, *change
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

    def remove(self, space: str, names: Collection[str]) -> None:
        self._server.pipeline([("HDEL", keys.space(space), name.encode()) for name in names])

    def drop(self, space: str) -> None:
        self._server.call("UNLINK", keys.space(space))

    def spaces(self, prefix: str) -> list[str]:
        return sorted(map(keys.space_name, self._server.scan(keys.space_pattern(prefix))))

    # Rate limits

    def reserve_rate_slot(
        self, task: str, key: str, slot_id: str, *, calls: int, period: float, max_wait: float
    ) -> float:
        args = IDEMPOTENCY_SECONDS, slot_id.encode(), calls, period, max_wait
        return float(self._server.run_script("clock rate_limit", [keys.rate_slots(task, key)], *args))


def _encode_values(values: Mapping[str, bytes | None]) -> Iterable[bytes]:
    return chain.from_iterable((key.encode(), _encode_optional(value)) for key, value in values.items())


def _encode_optional(value: bytes | None) -> bytes:
    return b"" if value is None else b"=" + value


def _milliseconds(seconds: float | None) -> Argument:
    return b"" if seconds is None else math.ceil(seconds * 1000)
