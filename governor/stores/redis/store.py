"""The Redis implementation of `Store`. docs/stores.md lists its keys."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Self

import orjson

from governor.clock import Clock
from governor.records import Feedback, RunReport, RunSummary
from governor.stores.base import Balance, Claim, RunWrite, Store
from governor.stores.common import (
    FORMAT_VERSION,
    IDEMPOTENCY_SECONDS,
    check_format,
    dump_summary,
    parse_summary,
    reset_time,
    translate_decode_errors,
)
from governor.stores.redis import keys, run_hash
from governor.stores.redis.connection import Argument, Command, RedisConnection
from governor.stores.redis.url import connection_from_url

_STEPS_PER_BATCH = 250
_RECEIPT_SECONDS = 120
_SUMMARY_FIELDS = b"format", b"run", b"feedback"


class RedisStore(Store):
    def __init__(self, server: RedisConnection) -> None:
        self._server = server

    @classmethod
    def from_url(cls, scheme: str, rest: str, *, clock: Clock, create: bool) -> Self:
        return cls(connection_from_url(scheme, rest, create=create))

    def __str__(self) -> str:
        return str(self._server)

    def close(self) -> None:
        self._server.close()

    # Run graphs

    def write(self, runs: Sequence[RunWrite]) -> None:
        by_task: defaultdict[str, list[Argument]] = defaultdict(list)
        for run in runs:
            for start in range(0, len(run.steps) or 1, _STEPS_PER_BATCH):
                self._write_batch(run, start)
            summary = run.summary
            by_task[summary.task] += summary.id.encode(), summary.started_at.timestamp(), run.retention
        # Indexed last, so that a run in an index can always be read.
        for task, entries in by_task.items():
            self._server.run_script("clock index index_add", keys.index(None) + keys.index(task), *entries)

    def _write_batch(self, run: RunWrite, start: int) -> None:
        summary, steps = run.summary, run.steps[start : start + _STEPS_PER_BATCH]
        key, run_id, ttl_ms = keys.run(summary.id), summary.id.encode(), _milliseconds(run.retention)
        fields = run_hash.encode(steps)
        spans = [summary.span_id, *(step.span_id for step in steps)]
        summary_json = dump_summary(summary).encode()
        commands: list[Command] = [("HSET", key, *chain.from_iterable(fields.items()))] if steps else []
        commands += [
            ("HSET", key, b"format", FORMAT_VERSION, b"run", summary_json),
            ("PEXPIRE", key, ttl_ms),
            *(("PSETEX", keys.span(span_id), ttl_ms, run_id) for span_id in spans),
        ]
        added = self._server.pipeline(commands)[0]
        # An earlier version of a step may have stored fields that this one leaves at their default.
        if steps and added < len(fields):
            self._server.call("HDEL", key, *run_hash.absent_fields(steps, fields))

    def summary(self, run_id: str) -> RunSummary | None:
        return self._parse_summary(*self._server.call("HMGET", keys.run(run_id), *_SUMMARY_FIELDS))

    def _parse_summary(
        self, version: bytes | None, text: bytes | None, feedback: bytes | None
    ) -> RunSummary | None:
        with translate_decode_errors(self):
            if version is not None:
                check_format(version.decode(), self)
            return parse_summary(text, feedback) if text else None

    def report(self, run_id: str) -> RunReport | None:
        if not (summary := self.summary(run_id)):
            return None
        with translate_decode_errors(self):
            return RunReport.of(summary, run_hash.decode(self._server.read_hash(keys.run(run_id))))

    def summaries(self, limit: int, *, task: str | None = None, offset: int = 0) -> list[RunSummary]:
        index = keys.index(task)
        while limit > 0:
            ids = self._server.run_script("clock index index_page", index, offset, offset + limit - 1)
            if not isinstance(ids, list):
                continue
            rows = self._server.pipeline(
                [("HMGET", keys.run(run_id.decode()), *_SUMMARY_FIELDS) for run_id in ids]
            )
            found = {
                run_id: summary
                for run_id, row in zip(ids, rows, strict=True)
                if (summary := self._parse_summary(*row)) and task in (None, summary.task)
            }
            if len(found) == len(ids):
                return list(found.values())
            # The run was deleted or evicted, or its id now names a run of another task.
            self._server.call("ZREM", index[0], *(set(ids) - found.keys()))
        return []

    def set_feedback(self, run_id: str, feedback: Feedback) -> bool:
        return bool(
            self._server.run_script("feedback", [keys.run(run_id)], feedback.model_dump_json().encode())
        )

    def find_run_by_span(self, span_id: str) -> str | None:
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
