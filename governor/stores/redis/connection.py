"""Talking to Redis: bytes in and out however the client is set up, and only `StoreError` for a failure."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from redis import RedisCluster, exceptions
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError, RedisClusterException, RedisError
from redis.sentinel import MasterNotFoundError

from governor.errors import StoreError
from governor.stores.common import FORMAT, check_format
from governor.stores.redis import keys
from governor.stores.redis.url import Address

Word = bytes | int | float
Command = tuple[str, bytes, *tuple[Word, ...]]

_RAW: dict[str, Any] = {NEVER_DECODE: True}


@cache
def _script(parts: str) -> tuple[bytes, bytes]:
    """The source and the digest of the script that is made of these Lua files, in order."""
    folder = Path(__file__).with_name("lua")
    source = b"\n".join((folder / f"{part}.lua").read_bytes() for part in parts.split())
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()


class Server:
    def __init__(self, address: Address, *, create: bool) -> None:
        self._address = address
        self._create = create
        # By process: a forked child leaves its parent's sockets and locks alone.
        self._clients: dict[int, Any] = {}
        self._checked = False

    def __str__(self) -> str:
        return self._address.name

    def call(self, name: str, key: bytes, *words: Word) -> Any:
        with self._client() as client:
            return client.execute_command(name, key, *words, keys=[key], **_RAW)

    def call_all(self, commands: Sequence[Command]) -> list[Any]:
        """In one round trip, but not atomically. Only commands on one key keep their order."""
        with self._client() as client, client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command, keys=[command[1]], **_RAW)
            return list(pipeline.execute())

    def run(self, parts: str, names: Sequence[bytes], *words: Word) -> Any:
        source, digest = _script(parts)
        with self._client() as client:
            try:
                return client.execute_command("EVALSHA", digest, len(names), *names, *words, **_RAW)
            except NoScriptError:  # A server that is new, restarted or promoted. This also teaches it.
                return client.execute_command("EVAL", source, len(names), *names, *words, **_RAW)

    def scan(self, pattern: bytes) -> set[bytes]:
        with self._client() as client:
            return set(client.scan_iter(match=pattern, count=5000, **_RAW))

    def read_hash(self, key: bytes) -> Iterator[dict[bytes, bytes]]:
        """In parts, since HGETALL of a huge hash would stall every other client. A field may come twice."""
        cursor = 0
        while True:
            cursor, fields = self.call("HSCAN", key, cursor, b"COUNT", 10_000)
            yield fields
            if not cursor:
                return

    def close(self) -> None:
        client = self._clients.pop(os.getpid(), None)
        if client and self._address.owned:
            client.close()
            if sentinel := getattr(getattr(client, "connection_pool", None), "sentinel_manager", None):
                for member in sentinel.sentinels:
                    member.close()

    @contextmanager
    def _client(self) -> Iterator[Any]:
        process = os.getpid()
        try:
            client = self._clients.get(process) or self._clients.setdefault(process, self._address.connect())
            if not self._checked:
                self._check_format(client)
            yield client
        except (RedisError, RedisClusterException, OSError, ValueError, TypeError) as error:
            if isinstance(self._clients.get(process), RedisCluster):
                # Its map of the nodes may be wrong by now. The next call starts again from the URL.
                self._clients.pop(process, None)
            # Not chained: the driver's error may quote a password.
            raise StoreError(f"Cannot use the store {self}: {self._reason(error)}.") from None

    def _reason(self, error: Exception) -> str:
        if isinstance(error, MasterNotFoundError):  # Its own text lists every option of every sentinel.
            return "no sentinel names a master. Check their addresses, the service and sentinel_password"
        reason = str(error).rstrip(".")
        for secret in self._address.secrets:
            reason = reason.replace(secret, "***")
        unreached = type(error) in (exceptions.ConnectionError, exceptions.TimeoutError)
        return f"{reason}. Check that it is running, and that this is its address" if unreached else reason

    def _check_format(self, client: Any) -> None:
        found = client.execute_command("GET", keys.FORMAT, keys=[keys.FORMAT], **_RAW)
        if found is not None:
            check_format(found.decode(errors="replace"), self)
        elif self._create:
            client.set(keys.FORMAT, FORMAT, nx=True)
        self._checked = True
