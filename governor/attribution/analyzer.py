"""Analyses each finished step off the caller's thread, and adds a run to the baselines when it ends."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

from governor.attribution.argument_provenance import NOWHERE, ArgumentSources, check_unsourced, sample_values
from governor.attribution.baselines import MAX_STEPS, MIN_RUNS, Baseline, Baselines, BaselineSample, run_key
from governor.attribution.deviations import check_staleness, compare_with_baseline, select_significant
from governor.attribution.profiles import Profile, Profiler
from governor.records import Deviation, Step
from governor.util.text_index import TextIndex, flatten_text

MIN_STALENESS_BYTES = 24
"""Shorter outputs repeat by chance."""
_ERROR_PREFIX = re.compile(r"\s*error\s*:", re.IGNORECASE)
_ERROR_RESULT = Deviation(kind="error", strength=0.7, message="its result reads as an error")


@dataclass(slots=True)
class StepContent:
    """A step's payloads as JSON, and its context. A payload is `None` if it is absent or too large."""

    parent_name: str
    """The name of the enclosing step."""
    has_children: bool
    input: bytes | None = None
    """A tool's arguments, or the new messages in a model's prompt."""
    output: bytes | None = None
    graph_input: bytes | None = None
    """The graph's input. Only the first step of an invocation has it."""
    definition: Callable[[], Mapping[str, Any] | None] | None = None
    origins: Mapping[str, tuple[str, ...]] | None = None
    truncated: bool = False
    """Whether a payload was too large."""


class ToolSchemaCache(dict[str, TextIndex]):
    """A cache of the values in each tool's definition, such as defaults and enums, by tool name."""

    def add(self, name: str, definition: Mapping[str, Any] | None) -> None:
        if definition is not None and len(self) < 10 * MAX_STEPS:
            self[name] = TextIndex([flatten_text(dict(definition))])


class RunAnalyzer:
    """Finds the deviations and argument origins of one run's steps."""

    def __init__(
        self,
        run_id: str,
        baselines: Baselines,
        profiler: Profiler,
        schemas: ToolSchemaCache,
        *,
        resumed: bool,
    ) -> None:
        self._run_key = run_key(run_id)
        self._baselines, self._profiler, self._schemas = baselines, profiler, schemas
        self._resumed = resumed
        self._sources = ArgumentSources(resumed=resumed)
        self._samples: dict[str, BaselineSample] = {}
        self._model_steps: set[str] = set()
        """The ids of model steps, and of the steps that contain one."""

    def analyze(self, step: Step, content: StepContent, now: float) -> Step:
        """Return the step with its deviations and the origins of its arguments."""
        try:
            return self._analyze(step, content, now)
        except Exception as error:
            self._sources.has_gaps = True
            if isinstance(error, orjson.JSONDecodeError):  # An integer too long for a float.
                return step
            raise

    def _analyze(self, step: Step, content: StepContent, now: float) -> Step:
        self._track_inputs(step, content)
        output = _load_json(content.output)
        if step.kind == "node" and content.has_children and isinstance(output, dict) and "messages" in output:
            del output["messages"]  # They come from the calls inside it, which are analysed already.
            if not output:
                return step
        name = f"{content.parent_name}/{step.name}"
        self._baselines.refresh(now)
        baseline, profile = self._baselines.for_step(name), Profile()
        update: dict[str, Any] = {}
        deviations: list[Deviation] = []
        if content.origins is not None:
            update["origins"] = dict(content.origins)
        elif step.kind == "tool" and content.input is not None:
            arguments = _load_json(content.input)
            update["origins"] = self._trace_arguments(step, arguments, baseline, profile, deviations)
        if step.status == "ok" and step.output_hash is not None:
            sample = self._sample_for(name, now)
            if step.kind == "tool" and _looks_like_error(output):
                deviations.append(_ERROR_RESULT)
            else:
                self._measure(step, content, output, profile, now)
                deviations += self._compare(step, content, profile, baseline, sample)
            sample.add(profile)
            if len(baseline.samples) >= MIN_RUNS:
                sample.deviated |= any(each.strong and each.kind != "error" for each in deviations)
            if baseline.samples or self._baselines.loaded:
                update["baseline_runs"] = len(baseline.samples)
        self._track_output(step, output)
        if deviations:
            hidden = {"field": None} if self._profiler.private else {}
            update["deviations"] = select_significant([each.model_copy(update=hidden) for each in deviations])
        return step.model_copy(update=update) if update else step

    def end(self, now: float) -> None:
        self._baselines.add_run(self._run_key, self._samples, now)
        # An abandoned call may still end. Treat the run as resumed, so that its arguments are not flagged.
        self._samples, self._sources, self._resumed = {}, ArgumentSources(resumed=True), True

    def _track_inputs(self, step: Step, content: StepContent) -> None:
        self._sources.has_gaps |= content.truncated
        if content.graph_input is not None:
            self._sources.add_input(_load_json(content.graph_input))
        if step.kind == "model":
            self._model_steps.add(step.id)
            if content.input is not None:
                self._sources.add_prompt(orjson.loads(content.input))
        if step.parent is not None and step.id in self._model_steps and step.kind != "tool":
            self._model_steps.add(step.parent)
        if content.definition is not None and step.name not in self._schemas:
            self._schemas.add(step.name, content.definition())

    def _track_output(self, step: Step, output: Any) -> None:
        if output is None:
            return
        if step.kind in ("tool", "retriever"):
            self._sources.add_result(step.id, step.name, output)
        elif step.id not in self._model_steps:
            self._sources.add(step.id, output)

    def _trace_arguments(
        self, step: Step, arguments: Any, baseline: Baseline, profile: Profile, deviations: list[Deviation]
    ) -> dict[str, tuple[str, ...]]:
        origins: dict[str, dict[str, None]] = {}
        by_model = any(source in self._model_steps and source not in step.control for source in step.upstream)
        by_caller = step.parent is None and step.upstream == step.control
        for argument, path, value in sample_values(arguments, self._profiler):
            source = "input" if by_caller else self._sources.find(value, self._schemas.get(step.name))
            if source is None and not self._sources.is_complete:
                continue
            origins.setdefault(argument, {})[source or NOWHERE] = None
            if not profile.amounts.get(measure := f"origin {path}"):
                profile.amounts[measure] = int(source is None)
                if source is None and (found := check_unsourced(path, value, baseline, by_model=by_model)):
                    deviations.append(found)
        return {argument: tuple(sources) for argument, sources in origins.items()}

    def _measure(self, step: Step, content: StepContent, output: Any, profile: Profile, now: float) -> None:
        profile.amounts["latency "] = round(step.duration_ms)
        if step.kind == "model":
            # A reply that calls tools is covered by the tool steps' arguments.
            if isinstance(output, dict) and output.keys() <= {"role", "content", "name"}:
                self._profiler.measure(_parse_json_text(_content_text(output.get("content"))), now, profile)
        else:
            profile.amounts["bytes "] = step.output_size
            if content.output is not None:
                self._profiler.measure(output, now, profile)

    def _compare(
        self, step: Step, content: StepContent, profile: Profile, baseline: Baseline, sample: BaselineSample
    ) -> list[Deviation]:
        deviations = compare_with_baseline(profile, baseline, free_text=step.id in self._model_steps)
        # A parent step repeats when its children do, and the hash of an opaque value is incomplete.
        comparable = step.kind != "model" and not content.has_children and "opaque_output" not in step.marks
        if comparable and step.output_size >= MIN_STALENESS_BYTES and not any(d.strong for d in deviations):
            deviations += check_staleness(step, profile, baseline, sample)
        return deviations

    def _sample_for(self, name: str, now: float) -> BaselineSample:
        sample = self._samples.get(name)
        if sample is None:
            sample = self._baselines.sample_of_run(name, self._run_key) if self._resumed else None
            sample = sample or BaselineSample(now, {}, {}, {})
            if len(self._samples) < MAX_STEPS:
                self._samples[name] = sample
        return sample


def _content_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "".join(str(each.get("text", "") if isinstance(each, dict) else each) for each in content)


def _load_json(data: bytes | None) -> Any:
    return None if data is None else _parse_json_text(orjson.loads(data))


def _parse_json_text(value: Any) -> Any:
    """Tools and models often return an object or an array as JSON text."""
    if isinstance(value, str) and value[:64].lstrip().startswith(("{", "[")):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def _looks_like_error(output: Any) -> bool:
    if isinstance(output, dict):
        # A larger object is more likely a record about an error than an error itself.
        return len(output) <= 3 and bool(output.get("error"))
    return isinstance(output, str) and _ERROR_PREFIX.match(output) is not None
