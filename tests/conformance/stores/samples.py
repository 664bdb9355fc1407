"""Records for the tests of stores."""

import hashlib
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from governor.records import Cost, Failure, RunSummary, Step
from governor.stores.base import RunWrite

START = datetime(2026, 3, 1, 12, 0, 0, 123456, tzinfo=UTC)
DAY = 86400

AWKWARD = [
    "",
    "a",
    "a:b",
    "a%3Ab",
    "{a}",
    "a}b{",
    "{}",
    "a#1",
    "*",
    "[a]?",
    "a\nb",
    "a\0b",
    "a\0c",
    "é 世界 🙂",
    "'\";--\\",
]


def span_of(name):
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def step(number, **fields):
    plain = {
        "id": f"search#{number}",
        "name": "search",
        "kind": "tool",
        "status": "ok",
        "number": number,
        "input_hash": "sha256:" + "a" * 64,
        "started_at": START,
        "ended_at": START + timedelta(seconds=1),
        "duration_ms": 1000.25,
        "cpu_ms": 0.1,
        "cpu_percent": 12.5,
        "memory_bytes": 2**33,
        "trace_id": "0" * 31 + "1",
        "span_id": span_of(f"step {number}"),
    }
    return Step(**plain | fields)


def full_step(number):
    """With its optional fields set, and strings that look like JSON."""
    return step(
        number,
        name="123",
        status="failed",
        attempt=2,
        parent="null",
        upstream=("a:b#1", 'c"#2'),
        control=("a:b#1",),
        output_hash="sha256:" + "b" * 64,
        input_size=3,
        output_size=4,
        input='{"q": "é\\n"}',
        output="",
        cost=Cost(usd=Decimal("0.000000001"), tokens=7, input_tokens=3, output_tokens=4, estimated=True),
        failures=(Failure(code="TIMEOUT", level="ERROR", message="a\nb", step="search#1", action="retry"),),
        marks=("stale",),
    )


def run(run_id="r", steps=(), *, second=0, retention=DAY, **fields):
    plain = {
        "id": run_id,
        "task": "brief",
        "status": "running",
        "started_at": START + timedelta(seconds=second),
        "trace_id": "0" * 31 + "1",
        "span_id": span_of(f"run {run_id}"),
    }
    return RunWrite(RunSummary(**plain | fields), steps, retention)
