"""Storage for runs, working records and shared limits."""

from __future__ import annotations

import os
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from governor.clock import Clock
from governor.errors import ProtocolError
from governor.stores.base import Store
from governor.stores.sqlite.store import SqliteStore

if TYPE_CHECKING:
    from redis import Redis, RedisCluster

__all__ = ["Store", "open_store"]

_STORE_BY_SCHEME = {
    "memory": "governor.stores.sqlite.store:SqliteStore",
    "sqlite": "governor.stores.sqlite.store:SqliteStore",
    "redis": "governor.stores.redis.store:RedisStore",
    "rediss": "governor.stores.redis.store:RedisStore",
    "redis+sentinel": "governor.stores.redis.store:RedisStore",
    "redis+cluster": "governor.stores.redis.store:RedisStore",
}
"""To add a store, subclass `Store` and add its URL scheme here. Classes load on demand: drivers import slowly."""


def open_store(
    store: str | Redis | RedisCluster | None = None, *, clock: Clock | None = None, create: bool = True
) -> Store:
    """Return the store for a URL or a redis-py client. It connects on first use.

    `store` defaults to GOVERNOR_STORE, then to .governor/governor.db. Without `create`, a SQLite file must
    already exist. Redis ignores `clock` and uses the server's. Raises `ProtocolError` for an invalid URL.
    """
    clock, origin = clock or Clock(), "store"
    if store is None:
        origin, store = "GOVERNOR_STORE", os.environ.get("GOVERNOR_STORE", "").strip()
        if not store:
            return SqliteStore.default(clock=clock, create=create)
    try:
        return _open(store, clock, create)
    except ValueError as error:
        raise ProtocolError(f"Cannot use this {origin}: {error}") from None


def _open(store: object, clock: Clock, create: bool) -> Store:
    if isinstance(store, str):
        scheme, _, rest = store.strip().partition("://")
        if class_path := _STORE_BY_SCHEME.get(scheme.lower()):
            store_class: type[Store] = resolve_name(class_path)
            return store_class.from_url(scheme.lower(), rest, clock=clock, create=create)
    else:
        from governor.stores.redis.store import RedisStore
        from governor.stores.redis.url import connection_from_client

        if connection := connection_from_client(store, create=create):
            return RedisStore(connection)
    schemes = ", ".join(f"{scheme}://" for scheme in _STORE_BY_SCHEME)
    raise ValueError(f"it must be a URL such as sqlite:///runs.db, or a redis-py client. Schemes: {schemes}.")
