"""Turns each difference between two runs into a suspect, and says where its arguments came from."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from governor.attribution.comparison.arguments import normalize
from governor.attribution.comparison.run_values import mask_run_values
from governor.attribution.comparison.writes import took_effect
from governor.records import CallPair, RunReport, Step, Suspect
from governor.util.error_text import shorten

MAX_ARGUMENTS_SHOWN = 5
MAX_VALUE_SHOWN = 160
_SOURCES = {
    "user": "the user",
    "prompt": "the system prompt",
    "input": "the run's input",
    "schema": "the tool's definition",
    "earlier": "a result from before this run",
    "plan": "the plan",
    "memory": "the plan's memory",
    "nowhere": "nowhere (it is in no message or result)",
}


class DifferenceEvidence:
    """Describes the differences in one alignment."""

    def __init__(self, report: RunReport, good: RunReport, pairs: Sequence[CallPair]) -> None:
        self._report, self._pairs = report, pairs
        self._steps = {step.id: step for step in report.steps}
        self._good_steps = {step.id: step for step in good.steps}
        self._partners = {pair.step: self._good_steps[pair.good_step] for pair in pairs if pair.good_step}
        self._models = [step for step in report.steps if step.kind == "model"]
        self._failed = {
            step.name: step for step in report.steps if step.kind == "tool" and not took_effect(step)
        }

    def suspects(self) -> list[Suspect]:
        """One for each step that has a difference, the earliest first."""
        evidence: dict[str, list[str]] = {}
        next_write = None
        for pair in reversed(self._pairs):
            if pair.difference is not None:
                step_id, lines = self._describe(pair, next_write)
                evidence[step_id] = [*lines, *evidence.get(step_id, ())]
            if pair.is_write and pair.step:
                next_write = self._steps[pair.step]
        suspects = [
            Suspect(step=self._steps[each], evidence=tuple(lines)) for each, lines in evidence.items()
        ]
        # A wrong write says more than the absence of the right one, which it has often replaced.
        return sorted(suspects, key=lambda each: (each.step.kind != "tool", each.step.number))

    def _describe(self, pair: CallPair, next_write: Step | None) -> tuple[str, list[str]]:
        if pair.step is None:
            return self._describe_missing(self._good_steps[str(pair.good_step)], next_write)
        call = self._steps[pair.step]
        if pair.good_step is None:
            lines = [f"an extra write, which the good run did not make{_preview(call)}"]
            names = list(call.origins)[:MAX_ARGUMENTS_SHOWN]
            return call.id, lines + [f"{name} came from {self._sources(call, name)}" for name in names]
        return call.id, list(self._describe_arguments(call, self._good_steps[pair.good_step], pair.arguments))

    def _describe_missing(self, good: Step, next_write: Step | None) -> tuple[str, list[str]]:
        """It is held against the last failed try at it, or else the model step that went on without it."""
        line = f"a missing write: the good run made {good.id}{_preview(good)}"
        if (failed := self._failed.get(good.name)) is not None:
            return failed.id, [line, f"this call of {good.name} did not succeed"]
        if next_write is not None:
            before = bisect_left(self._models, next_write.number, key=lambda step: step.number)
            return (self._models[before - 1] if before else next_write).id, [line]
        return (self._models or self._report.steps)[-1].id, [line]

    def _describe_arguments(self, call: Step, good: Step, names: Sequence[str]) -> Iterator[str]:
        which = ", ".join(names) or "they are redacted, or were not stored"
        yield f"a write with other arguments than {good.id} in the good run: {which}"
        ours, theirs = _known_arguments(call), _known_arguments(good)
        for name in names[:MAX_ARGUMENTS_SHOWN]:
            if any(name not in known and _is_cut(step) for known, step in ((ours, call), (theirs, good))):
                yield f"{name} is past the end of a preview: `capture: full` would show its values"
            else:
                path, value, good_value = _first_difference(name, ours.get(name), theirs.get(name))
                yield f"{path} is {_show(value)}; in the good run {_show(good_value)}"
            if name in call.origins:
                differs = name in good.origins and good.origins[name] != call.origins[name]
                in_good = f"; in the good run from {_list_sources(good.origins[name])}" if differs else ""
                yield f"{name} came from {self._sources(call, name)}{in_good}"

    def _sources(self, call: Step, name: str) -> str:
        changed = [each for each in call.origins[name] if self._returned_other_data(each)]
        remark = f" ({', '.join(changed)} gave another result for the same arguments)" if changed else ""
        return _list_sources(call.origins[name]) + remark

    def _returned_other_data(self, source: str) -> bool:
        step, good = self._steps.get(source), self._partners.get(source)
        if step is None or good is None:
            return False
        return step.input_hash == good.input_hash and step.output_hash != good.output_hash


def _list_sources(sources: Sequence[str]) -> str:
    return ", ".join(_SOURCES.get(each, each) for each in sources)


def _preview(call: Step) -> str:
    return f": {shorten(call.input, MAX_VALUE_SHOWN)}" if call.input else ""


def _is_cut(call: Step) -> bool:
    return (call.input or "").endswith("…")


def _known_arguments(call: Step) -> dict[str, Any]:
    """The arguments that the preview shows in full."""
    preview = call.input or ""
    try:
        found = from_json(preview.removesuffix("…"), allow_partial="trailing-strings")
    except ValueError:
        return {}
    if not isinstance(found, dict):
        return {}
    whole = list(found.items())[:-1] if _is_cut(call) else found.items()
    return dict(mask_run_values(dict(whole), call))


def _first_difference(path: str, ours: Any, theirs: Any) -> tuple[str, Any, Any]:
    """The innermost part in which two values differ, so that a long value is not cut off before it."""
    parts: list[tuple[str, str, Any, Any]] = []
    if isinstance(ours, dict) and isinstance(theirs, dict):
        keys = [*sorted(ours.keys() & theirs.keys()), *sorted(ours.keys() ^ theirs.keys())]
        parts = [(f"{path}.{key}", key, ours.get(key), theirs.get(key)) for key in keys]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        parts = [(f"{path}[{at}]", path, *both) for at, both in enumerate(zip(ours, theirs, strict=True))]
    for inner, name, value, good_value in parts:
        if normalize(value, name) != normalize(good_value, name):
            return _first_difference(inner, value, good_value)
    return path, ours, theirs


def _show(value: Any) -> str:
    return "absent" if value is None else shorten(json.dumps(value, ensure_ascii=False), MAX_VALUE_SHOWN)
