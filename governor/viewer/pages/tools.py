"""Each tool's health, as `governor tools` gives it, and its runs in the period."""

from dataclasses import replace
from typing import NamedTuple

from governor.health.pins import accept_command
from governor.health.summary import MAX_RUNS, ToolHealth, overview
from governor.viewer.charts import TrendAxis
from governor.viewer.frame import Frame, Values

PAGE_SIZE = 50
_MAX_TASKS = 100_000


class ToolRow(NamedTuple):
    tool: ToolHealth
    runs: int
    failed_runs: int


def content(frame: Frame) -> Values:
    finder, wanted = frame.finder, frame.wanted
    known = {(tool.task, tool.name): tool for tool in overview(frame.store, task=wanted.task)}
    tasks = [wanted.task] if wanted.task else finder.values("task", limit=_MAX_TASKS)
    runs, failed_runs = (
        {
            (task, name): count
            for task in tasks
            for name, count in finder.counts(replace(wanted, task=task), term).items()
        }
        for term in ("tool", "failed tool")
    )
    rows = [
        ToolRow(known.get(key) or _not_called_lately(*key), runs.get(key, 0), failed_runs.get(key, 0))
        for key in sorted({*known, *runs})
    ]
    rows.sort(key=lambda row: (not row.tool.needs_attention, -row.failed_runs, -row.runs))
    shown, paging = frame.paged(rows, PAGE_SIZE)
    axis = TrendAxis.of(finder, wanted)
    trends = {
        (tool.task, tool.name): finder.histogram(
            replace(wanted, task=tool.task, failed_tool=tool.name), axis.edges
        )
        for tool, _, failed in shown
        if failed
    }
    return {
        "tools": shown,
        "paging": paging,
        "axis": axis,
        "trends": trends,
        "recent_runs": MAX_RUNS,
        "accept_command": accept_command,
    }


def _not_called_lately(task: str, name: str) -> ToolHealth:
    """`overview` leaves out only a tool that has no pin and no finding."""
    return ToolHealth(
        task=task,
        name=name,
        health="ok",
        drift="unpinned",
        calls=0,
        failure_rate=None,
        p95_ms=None,
        reasons=(),
    )
