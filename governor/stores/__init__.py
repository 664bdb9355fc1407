"""Where runs, working records and shared limits are kept."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from governor.clock import Clock
from governor.errors import ProtocolError
from governor.stores.base import Store
from governor.stores.sqlite.connection import Database, DatabaseFile
from governor.stores.sqlite.store import SqliteStore

if TYPE_CHECKING:
    from redis import Redis, RedisCluster

__all__ = ["Store", "open_store"]

_REDIS_SCHEMES = ("redis", "rediss", "redis+sentinel", "redis+cluster")
_DEFAULT_FILE = Path(".governor/governor.db")


def open_store(
    store: str | Redis | RedisCluster | None = None, *, clock: Clock | None = None, create: bool = True
) -> Store:
    """The store that a URL or a redis-py client names. Nothing is touched until its first use.

    Without `create`, a SQLite file must exist already. Redis goes by its own clock.
    """
    clock = clock or Clock()
    origin = "store"
    if store is None:
        origin, store = "GOVERNOR_STORE", os.environ.get("GOVERNOR_STORE", "").strip()
        if not store:
            return SqliteStore(DatabaseFile(_DEFAULT_FILE.absolute(), create=create, git_ignored=True), clock)
    try:
        return _open(store, clock, create)
    except ValueError as error:
        raise ProtocolError(f"Cannot use this {origin}: {error}") from None


def _open(store: object, clock: Clock, create: bool) -> Store:
    """Its errors never quote the URL, which may hold a password."""
    scheme, _, rest = store.strip().partition("://") if isinstance(store, str) else ("", "", "")
    scheme = scheme.lower()
    if scheme == "memory" and not rest:
        return SqliteStore(Database(), clock)
    if scheme == "sqlite":
        return SqliteStore(DatabaseFile(_sqlite_path(rest), create=create), clock)
    if scheme in _REDIS_SCHEMES or not isinstance(store, str):
        # Only here, since redis-py is slow to import.
        from governor.stores.redis.connection import Server
        from governor.stores.redis.store import RedisStore
        from governor.stores.redis.url import of_client, of_url

        if address := of_url(scheme, rest) if scheme else of_client(store):
            return RedisStore(Server(address, create=create))
    raise ValueError(
        "it must be a URL that starts with sqlite:/// (then the path of a file), redis://, rediss://, "
        "redis+sentinel:// or redis+cluster://, or just memory://, or a redis-py client."
    )


def _sqlite_path(rest: str) -> Path:
    if rest == "/:memory:":
        raise ValueError("write memory:// for a store in memory.")
    if not rest.startswith("/") or rest.endswith("/") or "\0" in rest:
        raise ValueError(
            "write sqlite:///relative/file.db, or sqlite:////absolute/file.db with four slashes."
        )
    try:
        return Path(rest[1:]).expanduser().absolute()
    except RuntimeError:
        raise ValueError("its ~ names no home folder. Write the whole path.") from None
