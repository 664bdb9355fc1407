"""Runs the checks that apply to one step's output."""

from typing import Any, NamedTuple

from governor.attribution.agreement import RunRecords
from governor.attribution.baseline import FEW_RUNS, MIN_RUNS, Baseline, BaselineSample
from governor.attribution.baselines import Baselines
from governor.attribution.columns import MAX_KEYS, Column, ColumnReader
from governor.attribution.deviations import WEAK, check_empty_lists, check_units, compare_ranges
from governor.attribution.error_results import classify_result, says_nothing_found
from governor.attribution.inclusions import check_inclusions
from governor.attribution.invariants import InvariantCheck
from governor.attribution.profiles import Profile, measure
from governor.attribution.structure import StructureCheck
from governor.attribution.totals import check_totals
from governor.attribution.uniqueness import check_uniqueness
from governor.records import Deviation, Step

MIN_ROWS, MIN_TOOL_ROWS = 3, 5
"""How long a list must usually be for a short one to be a fault. Tools' short lists differ much by customer."""
UNREAD: Any = object()
"""Stands for an output that is compared by its size and latency alone."""


class MeasuredCall(NamedTuple):
    step: Step
    baseline_name: str
    arguments: Any
    output: Any
    by_model: bool
    has_children: bool


def check_error(step: Step, output: Any, profile: Profile, baseline: Baseline) -> Deviation | None:
    """A deviation if a tool's result reports an error."""
    kind = classify_result(output)
    profile.checks["no error"] = kind is None
    if kind is None:
        return None
    if kind == "outage":
        return Deviation(kind=kind, strength=0.8, message="its result says that the service failed")
    # A model or the user's own loop can act on an error. A node may take it for data, unless it is used to them.
    is_read = step.call_id is not None or step.parent is None
    is_ordinary = is_read or not baseline.check_support("no error").nearly_always
    return Deviation(kind=kind, strength=WEAK if is_ordinary else 0.7, message="its result reads as an error")


class OutputChecker:
    """Checks the outputs of one run."""

    def __init__(self, baselines: Baselines, reader: ColumnReader) -> None:
        self._baselines, self._reader = baselines, reader
        self._records = RunRecords()
        self._has_many_rows = False
        self._cleared_keys: set[str] = set()

    def check(
        self, call: MeasuredCall, profile: Profile, sample: BaselineSample, now: float
    ) -> list[Deviation]:
        """Add the output's measures to `profile`, and return its deviations. `sample` is this run's so far."""
        step, own = call.step, self._baselines.for_step(call.baseline_name)
        profile.amounts["latency "] = round(step.duration_ms)
        if step.kind != "model":
            profile.amounts["bytes "] = step.output_size
        is_tool = step.kind in ("tool", "retriever")
        min_rows = MIN_TOOL_ROWS if step.kind == "tool" or call.has_children else MIN_ROWS
        if is_tool and says_nothing_found(call.output):
            usual = own.range("rows ")
            if usual is None or usual.low < min_rows:
                return []
        columns = [] if call.output is UNREAD else self._reader.read(call.output)
        measure(columns, now, profile, private=self._reader.private)
        found = list(compare_ranges(profile, own, free_text=call.by_model, min_rows=min_rows))
        if found:
            self._allow_for_many_rows(profile, own, found)
        if not columns:
            return found
        if not is_tool:
            return [*StructureCheck(profile, own, MIN_RUNS).deviations(columns), *found]
        shared = own
        if len(own.samples) < MIN_RUNS:
            shared = self._baselines.with_similar(call.baseline_name, list(columns[0].fields.values()))
        arguments = self._reader.read(call.arguments)
        structure = StructureCheck(profile, shared, FEW_RUNS).deviations(columns)
        cleared = self._cleared_paths(arguments, columns)
        found += (each for each in structure if each.kind != "empty" or each.field not in cleared)
        found += check_units(profile, shared, FEW_RUNS)
        found += check_empty_lists(columns, shared, 2 * FEW_RUNS)
        check = InvariantCheck(profile, own, shared, sample.checks)
        if len(columns) > 1:
            check_inclusions(arguments, columns, check)
            check_uniqueness(columns, check, summed=check_totals(columns, check))
        self._records.check(step, arguments, columns, check, keep=not any(each.strong for each in found))
        return found + check.deviations

    def _cleared_paths(self, arguments: list[Column], result: list[Column]) -> set[str]:
        """The fields of a record that this call, or an earlier one of the run, was asked to leave empty."""
        if len(self._cleared_keys) < MAX_KEYS:
            self._cleared_keys.update(each.key for each in arguments[1:] if each.values in ([""], [None]))
        return {each.path for each in result if each.key in self._cleared_keys and not each.in_rows}

    def _allow_for_many_rows(self, profile: Profile, baseline: Baseline, found: list[Deviation]) -> None:
        """Once a run has met an unusually long list, as of a large customer, large totals are no evidence."""

        def is_above(metric: str, deviation: Deviation) -> bool:
            usual = baseline.range(measure := f"{metric} {deviation.field or ''}")
            return usual is not None and profile.amounts[measure] > usual.high

        self._has_many_rows |= any(each.kind == "rows" and is_above("rows", each) for each in found)
        for at, each in enumerate(found if self._has_many_rows else ()):
            if each.kind == "range" and "[]" not in (each.field or "") and is_above("value", each):
                found[at] = each.model_copy(update={"strength": WEAK})
