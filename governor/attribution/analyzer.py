"""Analyses each finished step off the caller's thread, and adds a run to the baselines when it ends."""

from typing import Any

import orjson

from governor.attribution.argument_provenance import NOWHERE, ArgumentSources, check_unsourced, sample_values
from governor.attribution.baseline import MIN_RUNS, Baseline, BaselineSample
from governor.attribution.baselines import MAX_STEPS, Baselines
from governor.attribution.columns import ColumnReader
from governor.attribution.deviations import check_staleness, select_significant
from governor.attribution.error_results import says_nothing_found
from governor.attribution.output_checks import UNREAD, MeasuredCall, OutputChecker, check_error
from governor.attribution.profiles import Profile
from governor.attribution.sampling import load_json, load_sample, parse_json_text
from governor.attribution.verdicts import run_key
from governor.records import Deviation, Step
from governor.telemetry.step_record import RecordedRun, StepRecord
from governor.util.serialization import Payload
from governor.util.text_index import TextIndex, flatten_text

MAX_ANALYZED_BYTES = 2**20
"""A larger payload is compared by its size alone."""
MAX_SCHEMAS = 2000


class RunAnalyzer:
    """Finds the deviations and argument origins of one run's steps."""

    def __init__(
        self, run: RecordedRun, baselines: Baselines, reader: ColumnReader, schemas: dict[str, TextIndex]
    ) -> None:
        """`schemas` caches the values in each tool's definition, such as defaults and enums, by tool name."""
        self._run_key, self._resumed = run_key(run.id), run.resumed
        self._baselines, self._reader, self._schemas = baselines, reader, schemas
        self._outputs = OutputChecker(baselines, reader)
        self._sources = ArgumentSources(resumed=run.resumed)
        self._samples: dict[str, BaselineSample] = {}
        self._model_steps: set[str] = set()
        """The ids of model steps, and of the steps that contain one."""

    def analyze(self, step: Step, record: StepRecord, now: float) -> dict[str, Any]:
        """The step's fields for its deviations and the origins of its arguments."""
        try:
            return self._analyze(step, record, now)
        except Exception as error:
            self._sources.has_gaps = True
            if isinstance(error, orjson.JSONDecodeError):  # An integer too long for a float.
                return {}
            raise

    def _analyze(self, step: Step, record: StepRecord, now: float) -> dict[str, Any]:
        input_data = self._data_of(record.input if step.kind in ("tool", "model") else None)
        output_data = self._data_of(record.output if step.status == "ok" else None)
        self._track_inputs(step, record, input_data)
        if output_data is not None and step.kind == "node" and record.has_children:
            output_data = _without_messages(output_data, record.output.keys if record.output else ())
            if output_data is None:
                return {}
        output = None if output_data is None else load_sample(output_data)
        name = f"{record.role}/{step.name}"
        self._baselines.refresh(now)
        baseline, profile = self._baselines.for_step(name), Profile()
        update: dict[str, Any] = {}
        deviations: list[Deviation] = []
        arguments = load_json(input_data) if step.kind == "tool" and input_data else None
        if record.origins is not None:
            update["origins"] = dict(record.origins)
        elif step.kind == "tool" and input_data is not None:
            update["origins"] = self._trace_arguments(step, arguments, baseline, profile, deviations)
        if step.status == "ok" and step.output_hash is not None:
            sample = self._sample_for(name, now)
            if step.kind == "tool" and (error := check_error(step, output, profile, baseline)):
                deviations.append(error)
            else:
                data = _measured_data(step, output) if output_data is not None else UNREAD
                call = MeasuredCall(
                    step, name, arguments, data, step.id in self._model_steps, record.has_children
                )
                found = self._outputs.check(call, profile, sample, now)
                # A parent step repeats when its children do, and "not found" is the same for any input.
                may_repeat = record.has_children or says_nothing_found(data)
                if not may_repeat and not any(each.strong for each in found):
                    found += check_staleness(step, profile, baseline, sample)
                deviations += found
            sample.add(profile)
            if len(baseline.samples) >= MIN_RUNS:
                sample.deviated |= any(each.strong and each.kind != "error" for each in deviations)
            if baseline.samples or self._baselines.loaded:
                update["baseline_runs"] = len(baseline.samples)
        if output_data is not None and output is not None:
            if step.kind in ("tool", "retriever"):
                self._sources.add_result(step.id, step.name, output, output_data)
            elif step.id not in self._model_steps:
                self._sources.add_output(step.id, output, output_data)
        if deviations:
            if self._reader.private:
                deviations = [each.model_copy(update={"field": None}) for each in deviations]
            update["deviations"] = select_significant(deviations)
        return update

    def end(self, now: float) -> None:
        self._baselines.add_run(self._run_key, self._samples, now)
        # An abandoned call may still end. Treat the run as resumed, so that its arguments are not flagged.
        self._samples, self._sources, self._resumed = {}, ArgumentSources(resumed=True), True
        self._outputs = OutputChecker(self._baselines, self._reader)

    def _data_of(self, payload: Payload | None) -> bytes | None:
        """A payload's JSON, or `None` if it is absent or too large."""
        if payload is not None and (payload.data is None or len(payload.data) > MAX_ANALYZED_BYTES):
            self._sources.has_gaps = True
            return None
        return payload.data if payload else None

    def _track_inputs(self, step: Step, record: StepRecord, input_data: bytes | None) -> None:
        if (graph_input := self._data_of(record.invocation_input)) is not None:
            self._sources.add_input(graph_input)
        if step.kind == "model":
            self._model_steps.add(step.id)
            if input_data is not None:
                self._sources.add_prompt(input_data)
        if step.parent is not None and step.id in self._model_steps and step.kind != "tool":
            self._model_steps.add(step.parent)
        if record.definition and step.name not in self._schemas and len(self._schemas) < MAX_SCHEMAS:
            self._schemas[step.name] = TextIndex([flatten_text(dict(record.definition()))])

    def _trace_arguments(
        self, step: Step, arguments: Any, baseline: Baseline, profile: Profile, deviations: list[Deviation]
    ) -> dict[str, tuple[str, ...]]:
        origins: dict[str, dict[str, None]] = {}
        by_model = any(source in self._model_steps and source not in step.control for source in step.upstream)
        by_caller = step.parent is None and step.upstream == step.control
        for argument, path, value in sample_values(arguments, self._reader):
            source = "input" if by_caller else self._sources.find(value, self._schemas.get(step.name))
            if source is None and not self._sources.is_complete_for(value):
                continue
            origins.setdefault(argument, {})[source or NOWHERE] = None
            if not profile.amounts.get(measure := f"origin {path}"):
                profile.amounts[measure] = int(source is None)
                if source is None and (found := check_unsourced(path, value, baseline, by_model=by_model)):
                    deviations.append(found)
        return {argument: tuple(sources) for argument, sources in origins.items()}

    def _sample_for(self, name: str, now: float) -> BaselineSample:
        if (sample := self._samples.get(name)) is None:
            sample = self._baselines.sample_of_run(name, self._run_key) if self._resumed else None
            sample = sample or BaselineSample(now, {}, {}, {})
            if len(self._samples) < MAX_STEPS:
                self._samples[name] = sample
        return sample


def _without_messages(data: bytes, keys: tuple[str, ...]) -> bytes | None:
    """A node's output without what comes from the calls inside it, or `None` if that is all. `keys` may be unknown."""
    if keys and "messages" not in keys:
        return data
    if len(keys) == 1:
        return None
    if not isinstance(output := load_json(data), dict) or "messages" not in output:
        return data
    del output["messages"]
    return orjson.dumps(output) if output else None


def _measured_data(step: Step, output: Any) -> Any:
    """The step's output, or the text or JSON that a model replied with."""
    if step.kind != "model":
        return output
    # A reply that calls tools is covered by the tool steps' arguments.
    if not isinstance(output, dict) or not output.keys() <= {"role", "content", "name"}:
        return UNREAD
    content = output.get("content")
    if isinstance(content, list):
        content = "".join(str(each.get("text", "") if isinstance(each, dict) else each) for each in content)
    return parse_json_text(content)
