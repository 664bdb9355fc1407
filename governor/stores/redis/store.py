"""The store on Redis's keys. docs/stores.md lists them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import orjson

from governor.records import RunReport, RunSummary
from governor.stores.base import Balance, Claim, RunWrite, Store
from governor.stores.common import FORMAT, REPEAT_SECONDS, check_format, decoding, reset_time
from governor.stores.redis import keys, run_hash
from governor.stores.redis.connection import Command, Server, Word

_STEPS_AT_ONCE = 250
_RECEIPT_SECONDS = 120


class RedisStore(Store):
    def __init__(self, server: Server) -> None:
        self._server = server

    def __str__(self) -> str:
        return str(self._server)

    def close(self) -> None:
        self._server.close()

    # Run graphs

    def write(self, runs: Sequence[RunWrite]) -> None:
        by_task: defaultdict[str, list[Word]] = defaultdict(list)
        for run in runs:
            for start in range(0, len(run.steps) or 1, _STEPS_AT_ONCE):
                self._write_part(run, start)
            summary = run.summary
            by_task[summary.task] += summary.id.encode(), summary.started_at.timestamp(), run.retention
        # Last, so that a run in an index can always be read.
        for task, entries in by_task.items():
            self._server.run("clock index index_add", keys.index(None) + keys.index(task), *entries)

    def _write_part(self, run: RunWrite, start: int) -> None:
        summary, steps = run.summary, run.steps[start : start + _STEPS_AT_ONCE]
        key, run_id, lifetime = keys.run(summary.id), summary.id.encode(), _milliseconds(run.retention)
        fields = run_hash.encode(steps)
        spans = [summary.span_id, *(step.span_id for step in steps)]
        pairs: Iterable[bytes] = chain.from_iterable(fields.items())
        commands: list[Command] = [("HSET", key, *pairs)] if steps else []
        commands += [
            ("HSET", key, b"format", FORMAT, b"run", summary.model_dump_json(exclude_defaults=True).encode()),
            ("PEXPIRE", key, lifetime),
            *(("PSETEX", keys.span(span_id), lifetime, run_id) for span_id in spans),
        ]
        added = self._server.call_all(commands)[0]
        # A step that was there already may have had fields that this one leaves at their default.
        if steps and added < len(fields):
            self._server.call("HDEL", key, *run_hash.unused(steps, fields))

    def summary(self, run_id: str) -> RunSummary | None:
        return self._summary(*self._server.call("HMGET", keys.run(run_id), b"format", b"run"))

    def _summary(self, version: bytes | None, text: bytes | None) -> RunSummary | None:
        with decoding(self):
            if version is not None:
                check_format(version.decode(), self)
            return RunSummary.model_validate_json(text) if text else None

    def report(self, run_id: str) -> RunReport | None:
        if not (summary := self.summary(run_id)):
            return None
        with decoding(self):
            return RunReport.of(summary, run_hash.decode(self._server.read_hash(keys.run(run_id))))

    def summaries(self, limit: int, *, task: str | None = None, offset: int = 0) -> list[RunSummary]:
        index = keys.index(task)
        while limit > 0:
            ids = self._server.run("clock index index_page", index, offset, offset + limit - 1)
            if not isinstance(ids, list):
                continue
            rows = self._server.call_all(
                [("HMGET", keys.run(run_id.decode()), b"format", b"run") for run_id in ids]
            )
            found = {
                run_id: summary
                for run_id, row in zip(ids, rows, strict=True)
                if (summary := self._summary(*row)) and task in (None, summary.task)
            }
            if len(found) == len(ids):
                return list(found.values())
            # Deleted or evicted behind our back, or its id now names a run of another task.
            self._server.call("ZREM", index[0], *(set(ids) - found.keys()))
        return []

    def run_of_span(self, span_id: str) -> str | None:
        found: bytes | None = self._server.call("GET", keys.span(span_id))
        if found is None or not self._server.call("EXISTS", keys.run(found.decode())):
            return None
        return found.decode()

    # Working records

    def get(self, space: str, key: str) -> bytes | None:
        value: bytes | None = self._server.call("HGET", keys.space(space), key.encode())
        return value

    def get_all(self, space: str) -> dict[str, bytes]:
        values = self._server.call("HGETALL", keys.space(space))
        return {key.decode(): value for key, value in values.items()}

    def put(self, space: str, values: Mapping[str, bytes | None], ttl: float | None = None) -> None:
        pairs = chain.from_iterable((key.encode(), _optional(value)) for key, value in values.items())
        self._server.run("space put", [keys.space(space)], _milliseconds(ttl), *pairs)

    def swap(
        self, space: str, key: str, old: bytes | None, new: bytes | None, ttl: float | None = None
    ) -> bool:
        name = keys.space(space)
        words = _milliseconds(ttl), _RECEIPT_SECONDS, _optional(old), key.encode(), _optional(new)
        return bool(self._server.run("space swap", [name, keys.receipt(name)], *words))

    def drop(self, space: str) -> None:
        self._server.call("UNLINK", keys.space(space))

    def spaces(self, prefix: str) -> list[str]:
        return sorted(map(keys.space_of, self._server.scan(keys.spaces(prefix))))

    # The ledger and rate limits. Amounts travel as strings, which Lua's JSON would not round.

    def hold(self, task: str, hold_id: str, claims: Sequence[Claim], lease: float) -> list[Balance] | None:
        sent = [
            {
                "key": claim.key,
                "amount": str(claim.amount),
                "limit": str(claim.limit),
                "window": claim.window or "",
                "spends": "1" if claim.spends else "0",
            }
            for claim in claims
        ]
        rows = self._ledger("calendar hold", keys.ledger(task), hold_id.encode(), lease, orjson.dumps(sent))
        if not rows:
            return None
        return [
            Balance(claim.key, claim.limit, int(spent), int(held), reset_time(int(ends_at)))
            for claim, (spent, held, ends_at) in zip(claims, rows, strict=True)
        ]

    def settle(self, task: str, hold_id: str, amounts: Mapping[str, int]) -> bool:
        ledger = keys.ledger(task)
        sent = orjson.dumps({key: str(amount) for key, amount in amounts.items()})
        return bool(
            self._ledger(
                "settle", [*ledger, keys.receipt(ledger[0])], _RECEIPT_SECONDS, hold_id.encode(), sent
            )
        )

    def renew(self, task: str, hold_ids: Sequence[str], lease: float) -> None:
        self._ledger("renew", keys.ledger(task), lease, *map(str.encode, hold_ids))

    def balances(self) -> dict[str, list[Balance]]:
        # Found by a scan: a list of tasks would lie in another slot, and cost each hold a second round trip.
        tasks = map(keys.task_of, self._server.scan(keys.ALL_CAPS))
        return {task: balances for task in sorted(tasks) if (balances := self._balances(task))}

    def _balances(self, task: str) -> list[Balance]:
        ledger = keys.ledger(task)
        now = self._ledger("renew", ledger, 0)  # Renewing nothing still ends the holds that have expired.
        found = {}
        for part in self._server.read_hash(ledger[0]):
            for name, text in part.items():
                window, end, key = name.decode().split(":", 2)
                spent, held, limit, spends = map(int, text.split())
                if spends and not 0 < int(end) <= now:
                    found[key, window] = Balance(key, limit, spent, held, reset_time(int(end)))
        return [found[cap] for cap in sorted(found)]

    def _ledger(self, script: str, ledger: Sequence[bytes], *words: Word) -> Any:
        return self._server.run(f"clock ledger {script}", ledger, REPEAT_SECONDS, *words)

    def take_turn(
        self, task: str, key: str, turn_id: str, *, calls: int, period: float, max_wait: float
    ) -> float:
        words = REPEAT_SECONDS, turn_id.encode(), calls, period, max_wait
        return float(self._server.run("clock turn", [keys.turns(task, key)], *words))


def _optional(value: bytes | None) -> bytes:
    return b"" if value is None else b"=" + value


def _milliseconds(seconds: float | None) -> Word:
    return b"" if seconds is None else math.ceil(seconds * 1000)
