"""Failures and suspects, grouped by cause."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from governor.attribution.diagnosis import diagnose
from governor.queries.terms import SUSPECT, Cause
from governor.stores.base import Store
from governor.viewer.address import Address
from governor.viewer.charts import HistogramBar, TrendAxis
from governor.viewer.frame import Frame, Values

PAGE_SIZE = 20
MAX_EXAMPLE_STEPS = 500
"""A longer run is not read for the sake of one message."""
_CUSTOMER_WORDS = ("tenant", "customer", "org", "account", "client", "user")


class ProblemRow(NamedTuple):
    cause: Cause
    runs: Address
    runs_count: int
    trend: list[HistogramBar]
    first: tuple[str, datetime]
    """The id of its first run, and when that started."""
    last: tuple[str, datetime]
    example: str | None
    customers: list[tuple[str, int]]
    """Each with its number of runs, the most affected first."""


def content(frame: Frame) -> Values:
    finder, wanted = frame.finder, replace(frame.wanted, has_cause=True)
    label = frame.address.get("by") or _customer_label(frame.label_names())
    axis = TrendAxis.of(finder, wanted)
    trends = finder.histograms(wanted, axis.edges, "cause")
    if wanted.cause:  # Its runs may have other causes too.
        trends = {key: counts for key, counts in trends.items() if key == wanted.cause}
    causes, paging = frame.paged(list(trends), PAGE_SIZE)
    rows = [row for key in causes if (row := _row(frame, Cause(*key), trends[key], axis, label))]
    customers, customer_paging = frame.paged(
        rows[0].customers if rows and wanted.cause else [], PAGE_SIZE, "customer_page"
    )
    return {
        "problems": rows,
        "customers": customers,
        "customer_paging": customer_paging,
        "paging": paging,
        "axis": axis,
        "label": label,
        "with_problem": finder.count(wanted),
        "all_runs": finder.count(frame.wanted),
        "with_suspect": finder.count(replace(frame.wanted, suspect=True)),
    }


def _customer_label(names: list[str]) -> str | None:
    likely = (name for word in _CUSTOMER_WORDS for name in names if word in name.lower())
    return next(likely, names[0] if names else None)


def _row(
    frame: Frame, cause: Cause, counts: list[int], axis: TrendAxis, label: str | None
) -> ProblemRow | None:
    """`None` if its runs have expired meanwhile."""
    finder, wanted = frame.finder, replace(frame.wanted, cause=cause)
    oldest, newest = next(finder.entries(wanted, order="oldest"), None), next(finder.entries(wanted), None)
    if oldest is None or newest is None:
        return None
    first, last = ((each.id, datetime.fromtimestamp(each.started_at, UTC)) for each in (oldest, newest))
    customers = [] if label is None else list(finder.counts(wanted, "label", label).items())
    runs = frame.runs.changed(cause=cause.code, step=cause.step)
    example = _example(frame.store, newest.id, cause)
    return ProblemRow(cause, runs, sum(counts), axis.bars(counts, runs), first, last, example, customers)


def _example(store: Store, run_id: str, cause: Cause) -> str | None:
    """What one run says of the cause."""
    summary = store.summary(run_id)
    if summary is None or summary.step_count > MAX_EXAMPLE_STEPS or (report := store.report(run_id)) is None:
        return None
    if cause.code == SUSPECT:
        return next((text for suspect in diagnose(report).suspects for text in suspect.evidence), None)
    failures = [failure for step in report.steps if step.name == cause.step for failure in step.failures]
    return next(
        (each.message for each in (*failures, report.stopped_by) if each and each.code == cause.code), None
    )
