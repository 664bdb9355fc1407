"""The index of runs on Redis. lua/index.lua describes its keys."""

import re
import struct
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

from governor.records import Feedback
from governor.stores.base import RunWrite
from governor.stores.redis import keys
from governor.stores.redis.connection import Argument, RedisConnection
from governor.stores.run_index import (
    BLOCK_BYTES,
    Bitmap,
    BlockBounds,
    IndexEntry,
    PendingRun,
    RunIndex,
    feedback_term,
)

_RUNS_PER_SCRIPT = 200
_IDS_PER_READ = 100
_SEPARATOR, _LAST_BYTE = b"\xfe", b"\xff"
_BITMAP_BLOCK = struct.Struct(f">Ix{BLOCK_BYTES}s")
_BOUNDS = struct.Struct(">Iddd")


class RedisRunIndex(RunIndex):
    def __init__(self, server: RedisConnection) -> None:
        self._server = server

    def pending(self, limit: int) -> list[PendingRun]:
        reply = self._run_after_pruning("pending", limit)
        return [
            PendingRun(run_id.decode(), float(expiry))
            for run_id, expiry in zip(reply[::2], reply[1::2], strict=True)
        ]

    def add(self, entries: Sequence[tuple[PendingRun, IndexEntry | None]]) -> None:
        args = (
            each for run, entry in entries for each in (run.id.encode(), run.version, *_encode_entry(entry))
        )
        self._run("backfill", *args)

    def bitmaps(self, terms: Collection[str]) -> list[Bitmap]:
        return [
            {block: int.from_bytes(bits, "little") for block, bits in _BITMAP_BLOCK.iter_unpack(blocks)}
            for blocks in self._run("bitmaps", *map(str.encode, terms))
        ]

    def bounds(self) -> dict[int, BlockBounds]:
        return {row[0]: BlockBounds(*row[1:]) for row in _BOUNDS.iter_unpack(self._run("bounds"))}

    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        return [
            IndexEntry.parse(data) for data in self._server.call("HMGET", keys.RUN_ENTRIES, *numbers) if data
        ]

    def terms(self, prefix: str, limit: int) -> list[str]:
        return [term.decode() for term in self._run("terms", prefix.encode(), limit)]

    # For `RedisRuns`

    def add_written(self, task: str, runs: Sequence[RunWrite]) -> None:
        for start in range(0, len(runs), _RUNS_PER_SCRIPT):
            args: list[Argument] = []
            for run in runs[start : start + _RUNS_PER_SCRIPT]:
                entry = None if run.terms is None else IndexEntry.of(run.summary, run.terms)
                args += run.summary.id.encode(), run.summary.started_at.timestamp(), run.retention
                args += _encode_entry(entry)
            self._run("add", *args, task=task)

    def set_feedback(self, run_id: str, feedback: Feedback, ttl: float) -> None:
        self._run("feedback", run_id.encode(), feedback_term(feedback.ok).encode(), ttl)

    def remove(self, task: str, run_id: str) -> None:
        self._run("remove", run_id.encode(), task=task)

    def newest_ids(self, task: str | None, offset: int, limit: int) -> list[str]:
        return [
            each.decode() for each in self._run_after_pruning("page", offset, offset + limit - 1, task=task)
        ]

    def ids_with_prefix(self, prefix: str) -> Iterator[str]:
        """Their runs may be gone, and one may come twice."""
        start = prefix.encode(errors="surrogatepass")
        return map(bytes.decode, chain(self._indexed_ids(start), self._pending_ids(start)))

    def _indexed_ids(self, prefix: bytes) -> Iterator[bytes]:
        low, high = b"[" + prefix, b"(" + prefix + _LAST_BYTE
        while members := self._server.call(
            "ZRANGEBYLEX", keys.RUN_NUMBERS, low, high, b"LIMIT", 0, _IDS_PER_READ
        ):
            yield from (member.partition(_SEPARATOR)[0] for member in members)
            low = b"(" + members[-1]

    def _pending_ids(self, prefix: bytes) -> Iterator[bytes]:
        cursor, pattern = 0, re.sub(rb"[*?\[\\]", rb"\\\g<0>", prefix) + b"*"
        while True:
            cursor, found = self._server.call(
                "ZSCAN", keys.RUNS_PENDING, cursor, b"MATCH", pattern, b"COUNT", 10_000
            )
            yield from (run_id for run_id, _ in found)
            if not cursor:
                return

    def _run(self, name: str, *args: Argument, task: str | None = None) -> Any:
        """Run lua/index_<name>.lua. It gets the keys of `task` after those of the index."""
        names = [*keys.RUN_INDEX, *([] if task is None else keys.task_runs(task))]
        return self._server.run_script(f"clock index index_{name}", names, *args)

    def _run_after_pruning(self, name: str, *args: Argument, task: str | None = None) -> list[bytes]:
        """Run a script that returns nil for as long as expired runs remain."""
        while not isinstance(reply := self._run(name, *args, task=task), list):
            pass
        return reply


def _encode_entry(entry: IndexEntry | None) -> tuple[Argument, ...]:
    """The last three arguments of `put_entry` in index.lua."""
    return (b"", 0, 0) if entry is None else (entry.dump(), entry.started_at, entry.usd)
