"""Wraps a redis-py client: replies are always bytes, and every failure is a `StoreError`."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from redis import RedisCluster, exceptions
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError, RedisClusterException, RedisError
from redis.sentinel import MasterNotFoundError

from governor.errors import StoreError
from governor.stores.common import FORMAT_VERSION, check_format
from governor.stores.redis import keys
from governor.stores.redis.eviction import warn_of_eviction
from governor.util.threads import start_daemon

Argument = bytes | int | float
Command = tuple[str, bytes, *tuple[Argument, ...]]

_RAW: dict[str, Any] = {NEVER_DECODE: True}
_EVICTION_CHECK_SECONDS = 1.0
"""The longest that closing waits for it."""


@cache
def _load_script(files: str) -> tuple[bytes, bytes]:
    """Concatenate the Lua files, whose names are separated by spaces. Returns the source and its SHA-1."""
    folder = Path(__file__).with_name("lua")
    source = b"\n".join((folder / f"{name}.lua").read_bytes() for name in files.split())
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()


class RedisConnection:
    def __init__(
        self, name: str, connect: Callable[[], Any], options: dict[str, Any], *, create: bool, owned: bool
    ) -> None:
        """`name` is safe to print. `owned` says that Governor creates the client, and so must close it."""
        self._name, self._connect, self._create, self._owned = name, connect, create, owned
        passwords = (value for option, value in options.items() if "password" in option)
        self._passwords = [value for value in passwords if value and isinstance(value, str)]
        # By process id: a forked child must not use its parent's sockets and locks.
        self._clients: dict[int, Any] = {}
        self._format_checked = False
        self._eviction_check: threading.Thread | None = None
        self._first_use = threading.Lock()
        """Taken once, and never released."""

    def __str__(self) -> str:
        return self._name

    def call(self, name: str, key: bytes, *args: Argument) -> Any:
        with self._client() as client:
            return client.execute_command(name, key, *args, keys=[key], **_RAW)

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """Send the commands in one round trip, not atomically. Only commands on the same key keep their order."""
        with self._client() as client, client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command, keys=[command[1]], **_RAW)
            return list(pipeline.execute())

    def run_script(self, files: str, names: Sequence[bytes], *args: Argument) -> Any:
        source, digest = _load_script(files)
        with self._client() as client:
            try:
                return client.execute_command("EVALSHA", digest, len(names), *names, *args, **_RAW)
            except NoScriptError:  # The server is new, restarted or promoted. EVAL also caches the script.
                return client.execute_command("EVAL", source, len(names), *names, *args, **_RAW)

    def scan(self, pattern: bytes) -> set[bytes]:
        with self._client() as client:
            return set(client.scan_iter(match=pattern, count=5000, **_RAW))

    def read_hash(self, key: bytes) -> Iterator[dict[bytes, bytes]]:
        """Read a hash in batches, since a huge HGETALL would block other clients. A field may repeat."""
        cursor = 0
        while True:
            cursor, fields = self.call("HSCAN", key, cursor, b"COUNT", 10_000)
            yield fields
            if not cursor:
                return

    def close(self) -> None:
        if self._eviction_check is not None:
            self._eviction_check.join(_EVICTION_CHECK_SECONDS)
        client = self._clients.pop(os.getpid(), None)
        if client and self._owned:
            client.close()
            if sentinel := getattr(getattr(client, "connection_pool", None), "sentinel_manager", None):
                for member in sentinel.sentinels:
                    member.close()

    @contextmanager
    def _client(self) -> Iterator[Any]:
        pid = os.getpid()
        try:
            client = self._clients.get(pid) or self._clients.setdefault(pid, self._connect())
            if not self._format_checked:
                self._check_format(client)
                if self._create and self._first_use.acquire(blocking=False):
                    self._eviction_check = start_daemon("eviction", warn_of_eviction, client, self._name)
            yield client
        # redis-py raises AttributeError in a thread that is reading while another closes the client.
        except (RedisError, RedisClusterException, OSError, ValueError, TypeError, AttributeError) as error:
            if isinstance(self._clients.get(pid), RedisCluster):
                # Its slot map may be stale. The next call reconnects from the URL.
                self._clients.pop(pid, None)
            # Not chained: the driver's error may quote a password.
            raise StoreError(f"Cannot use the store {self}: {self._describe_error(error)}.") from None

    def _describe_error(self, error: Exception) -> str:
        if isinstance(error, MasterNotFoundError):  # Its own text lists every option of every sentinel.
            return "no sentinel names a master. Check their addresses, the service and sentinel_password"
        reason = str(error).rstrip(".")
        for password in self._passwords:
            reason = reason.replace(password, "***")
        unreachable = type(error) in (exceptions.ConnectionError, exceptions.TimeoutError)
        return f"{reason}. Check that it is running, and that this is its address" if unreachable else reason

    def _check_format(self, client: Any) -> None:
        found = client.execute_command("GET", keys.FORMAT, keys=[keys.FORMAT], **_RAW)
        if found is not None:
            check_format(found.decode(errors="replace"), self)
        elif self._create:
            client.set(keys.FORMAT, FORMAT_VERSION, nx=True)
        self._format_checked = True
