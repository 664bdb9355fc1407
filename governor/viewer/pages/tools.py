"""Each tool's health, as `governor tools` gives it, and its runs in the period."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from governor.health.pins import accept_command
from governor.health.summary import MAX_RUNS, ToolHealth, overview
from governor.viewer.charts import HistogramBar, TrendAxis, latency_bars
from governor.viewer.frame import Frame, Values

PAGE_SIZE = 50
_MAX_TASKS = 100_000


class ToolRow(NamedTuple):
    tool: ToolHealth
    runs: int
    failed_runs: int
    latencies: list[HistogramBar]


def content(frame: Frame) -> Values:
    finder, wanted = frame.finder, frame.wanted
    known = overview(frame.store, task=wanted.task)
    tasks = [wanted.task] if wanted.task else finder.values("task", limit=_MAX_TASKS)
    rows = [
        row
        for task in sorted({*tasks, *(tool.task for tool in known)})
        for row in _rows(frame, task, {tool.name: tool for tool in known if tool.task == task})
    ]
    rows.sort(key=lambda row: (not row.tool.needs_attention, -row.failed_runs, -row.runs))
    shown, paging = frame.paged(rows, PAGE_SIZE)
    axis = TrendAxis.of(finder, wanted)
    trends = {
        (task, name): finder.histogram(replace(wanted, task=task, failed_tool=name), axis.edges)
        for task, name in ((row.tool.task, row.tool.name) for row in shown if row.failed_runs)
    }
    return {
        "tools": shown,
        "paging": paging,
        "axis": axis,
        "trends": trends,
        "recent_runs": MAX_RUNS,
        "accept_command": accept_command,
    }


def _rows(frame: Frame, task: str, known: dict[str, ToolHealth]) -> Iterator[ToolRow]:
    finder, wanted = frame.finder, replace(frame.wanted, task=task)
    runs, failed_runs = finder.counts(wanted, "tool"), finder.counts(wanted, "failed tool")
    by_band: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for (name, band), (count,) in finder.histograms(wanted, (), "latency").items():
        by_band[name][int(band)] = count
    for name in sorted({*known, *runs}):
        tool = known.get(name) or _not_called_lately(task, name)
        latencies = latency_bars(name, by_band[name], frame.runs.changed(task=task))
        yield ToolRow(tool, runs.get(name, 0), failed_runs.get(name, 0), latencies)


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
