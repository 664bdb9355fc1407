"""Each tool's health, from the store alone: for `governor tools` and the viewer."""

import math
from collections import defaultdict
from typing import Literal

from governor.health.circuit_breaker import (
    breaker_repository,
    failed_probe_repository,
    model_breaker_repository,
)
from governor.health.pins import pin_repository
from governor.health.repository import tasks_with_records
from governor.health.slo import window_repository
from governor.records import Record, Step
from governor.stores.base import Store

MAX_RUNS, MAX_STEPS = 200, 50_000
"""Statistics come from the newest runs, up to whichever limit is reached first."""


class ToolHealth(Record):
    task: str
    name: str
    health: Literal["ok", "degraded", "down"]
    """`degraded` is a breached slo; `down` is an open breaker or a failed probe."""
    drift: Literal["unpinned", "none", "compatible", "breaking"]
    calls: int
    failure_rate: float | None
    p95_ms: float | None
    reasons: tuple[str, ...]
    kind: Literal["tool", "model"] = "tool"

    @property
    def needs_attention(self) -> bool:
        return self.health != "ok" or self.drift == "breaking"


def overview(store: Store, *, task: str | None = None) -> list[ToolHealth]:
    """The health of every known tool, sorted by task and name."""
    calls = _recent_calls(store, task)
    tasks = sorted({*calls, *tasks_with_records(store)}) if task is None else [task]
    return [tool for each in tasks for tool in _task_health(store, each, calls[each])]


def unavailable_models(store: Store, *, task: str | None = None) -> list[ToolHealth]:
    """Each model whose breaker is open, sorted by task and name."""
    return [
        ToolHealth(
            task=each,
            name=name,
            kind="model",
            health="down",
            drift="unpinned",
            calls=0,
            failure_rate=None,
            p95_ms=None,
            reasons=(breaker.reason,),
        )
        for each in (sorted(tasks_with_records(store)) if task is None else [task])
        for name, breaker in sorted(model_breaker_repository(store, each).all().items())
        if breaker.open_until is not None
    ]


def _recent_calls(store: Store, task: str | None) -> dict[str, dict[str, list[Step]]]:
    calls: dict[str, dict[str, list[Step]]] = defaultdict(lambda: defaultdict(list))
    steps_read = 0
    for summary in store.summaries(MAX_RUNS, task=task):
        report = store.report(summary.id) if steps_read < MAX_STEPS else None
        steps_read += summary.step_count
        for step in report.steps if report else ():
            if step.kind == "tool" and step.status in ("ok", "failed"):
                calls[summary.task][step.name].append(step)
    return calls


def _task_health(store: Store, task: str, calls: dict[str, list[Step]]) -> list[ToolHealth]:
    pins, windows = pin_repository(store, task).all(), window_repository(store, task).all()
    probes, breakers = failed_probe_repository(store, task).all(), breaker_repository(store, task).all()
    tools = []
    for name in sorted({*calls, *pins, *windows, *probes, *breakers}):
        down = [probes[name].reason] if name in probes else []
        if name in breakers and breakers[name].open_until is not None:
            down.append(breakers[name].reason)
        breaches = list(windows[name].breaches.values()) if name in windows else []
        change = pins[name].verdict if name in pins else None
        steps = calls.get(name, [])
        durations = sorted(step.duration_ms for step in steps)
        row = {
            "task": task,
            "name": name,
            "health": "down" if down else "degraded" if breaches else "ok",
            "drift": "unpinned" if change is None else "none" if change.verdict == "ok" else change.verdict,
            "calls": len(steps),
            "failure_rate": sum(step.status == "failed" for step in steps) / len(steps) if steps else None,
            "p95_ms": durations[math.ceil(0.95 * len(durations)) - 1] if durations else None,
            "reasons": (*down, *breaches, *(change.reasons if change else ())),
        }
        tools.append(ToolHealth.model_validate(row))
    return tools
