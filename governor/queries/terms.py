"""The terms that a run is indexed by. Their parts are stored data."""

import functools
import math
from bisect import bisect
from collections.abc import Iterator
from typing import NamedTuple

from governor.attribution.diagnosis import diagnose
from governor.attribution.evidence import may_have_suspects
from governor.records import RunReport, Step, Suspect
from governor.stores.keys import make_key
from governor.telemetry.logs import log


class Cause(NamedTuple):
    """What went wrong in a run, and the name of the step where it did."""

    code: str
    """A failure code, or `SUSPECT` for a first suspect that has no failure."""
    step: str


SUSPECT = "suspect"
LATENCY_BANDS = (0, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 60_000)
"""The milliseconds at which each band begins."""


class Latency(NamedTuple):
    """A tool, and the band of its slowest call in a run."""

    tool: str
    band: int


_term = functools.lru_cache(maxsize=256)(make_key)


def index_terms(report: RunReport) -> set[str]:
    """All the terms of a run, but for its feedback, which the store adds."""
    return {_term(*parts) for parts in _term_parts(report)}


def cost_band(usd: float) -> str:
    """Bands are about 2% wide, and sort as their costs do."""
    return f"{max(0, 1000 + math.floor(32 * math.log2(usd))) if usd > 0 else 0:05}"


def _term_parts(report: RunReport) -> Iterator[tuple[str, ...]]:
    yield "task", report.task
    yield "status", report.status
    yield "cost", cost_band(float(report.spent.usd))
    if report.thread is not None:
        yield "thread", report.thread
    for name, value in report.labels.items():
        yield "label name", name
        yield "label", name, value
    calls = [step for step in report.steps if step.kind != "node"]
    tools = [step for step in calls if step.kind == "tool"]
    yield from {(step.kind, step.name) for step in calls if step.kind != "retriever"}
    yield from {("failed tool", step.name) for step in tools if step.status == "failed"}
    yield from (("latency", tool, str(band)) for tool, band in _latencies(tools))
    causes = {Cause(each.code, step.name) for step in report.steps if step.failures for each in step.failures}
    if (stop := report.stopped_by) is not None:
        causes.add(Cause(stop.code, next((s.name for s in report.steps if s.id == stop.step), stop.step)))
    for code in {*report.failure_counts, *(cause.code for cause in causes)}:
        yield "failure", code
    suspects = _suspects(report)
    yield "has suspect", "yes" if suspects else "no"
    if suspects:
        yield "suspect", suspects[0].step.name
        if not suspects[0].step.failures:
            causes.add(Cause(SUSPECT, suspects[0].step.name))
    for cause in causes:
        yield "cause", *cause
    yield "has cause", "yes" if causes else "no"


def _suspects(report: RunReport) -> tuple[Suspect, ...]:
    """Every query first indexes the runs that lack terms, so an error in one run would fail them all."""
    try:
        return diagnose(report).suspects if may_have_suspects(report) else ()
    except Exception:
        log.exception("Run %s could not be diagnosed, and is indexed without a suspect.", report.id)
        return ()


def _latencies(tools: list[Step]) -> Iterator[Latency]:
    slowest: dict[str, float] = {}
    for step in tools:
        if step.status in ("ok", "failed"):
            slowest[step.name] = max(step.duration_ms, slowest.get(step.name, 0))
    return (Latency(tool, LATENCY_BANDS[bisect(LATENCY_BANDS, ms) - 1]) for tool, ms in slowest.items())
