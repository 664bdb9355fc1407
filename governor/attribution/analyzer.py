"""Judges each step as it ends, off the hot path, and teaches the baselines when its run ends."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

from governor.attribution.argument_provenance import LONGEST_VALUE, NOWHERE, Heard, Value, made_up, values_of
from governor.attribution.baselines import FEWEST, MOST_STEPS, Baseline, Baselines, Entry
from governor.attribution.deviations import compare, staleness, telling
from governor.attribution.profiles import Profile, Profiler
from governor.records import Deviation, Step
from governor.util.text_index import TextIndex, flatten_text

DISTINCTIVE_BYTES = 24
"""Shorter outputs are the same by chance."""
_ERROR = re.compile(r"\s*error\s*:", re.IGNORECASE)


@dataclass(slots=True)
class Content:
    """What the analysis reads of a step, as JSON. A part is `None` if there is none, or it is too large."""

    inside: str
    """The name of the step that it ran in."""
    has_children: bool
    given: bytes | None = None
    """A tool's arguments, or what is new in a model's prompt."""
    output: bytes | None = None
    opening: bytes | None = None
    """The graph's input, with the first step of an invocation."""
    definition: Callable[[], Mapping[str, Any] | None] | None = None
    origins: Mapping[str, tuple[str, ...]] | None = None
    cut: bool = False
    """A part was left out."""


class Schemas(dict[str, TextIndex]):
    """What each tool's definition holds, such as its defaults and enums. It is slow to get, so it is kept."""

    def note(self, name: str, definition: Mapping[str, Any] | None) -> None:
        if definition is not None and len(self) < 10 * MOST_STEPS:
            self[name] = TextIndex([flatten_text(dict(definition))])


class Analysis:
    """Of one run."""

    def __init__(
        self, run_id: str, baselines: Baselines, profiler: Profiler, schemas: Schemas, *, resumed: bool
    ) -> None:
        self._run = hashlib.sha256(run_id.encode()).hexdigest()[:16]
        self._baselines, self._profiler, self._schemas = baselines, profiler, schemas
        self._resumed = resumed
        self._heard = Heard(resumed=resumed)
        self._entries: dict[str, Entry] = {}
        self._models: set[str] = set()
        """The model steps, and the steps that have one inside."""

    def judge(self, step: Step, content: Content, now: float) -> Step:
        """The step with its deviations and the origins of its arguments."""
        try:
            return self._judge(step, content, now)
        except orjson.JSONDecodeError:  # An integer too long for a float: the step goes unjudged.
            self._heard.missed = True
            return step
        except Exception:
            self._heard.missed = True
            raise

    def _judge(self, step: Step, content: Content, now: float) -> Step:
        self._listen(step, content)
        output = _loaded(content.output)
        if step.kind == "node" and content.has_children and isinstance(output, dict) and "messages" in output:
            del output["messages"]  # They are those of the calls inside it, which have been judged.
            if not output:
                return step
        name = f"{content.inside}/{step.name}"
        self._baselines.refresh(now)
        baseline, profile = self._baselines.of(name), Profile()
        update: dict[str, Any] = {}
        found: list[Deviation] = []
        if content.origins is not None:
            update["origins"] = dict(content.origins)
        elif step.kind == "tool" and content.given is not None:
            update["origins"] = self._trace(step, _loaded(content.given), baseline, profile, found)
        if step.status == "ok" and step.output_hash is not None:
            entry = self._entry(name, now)
            if step.kind == "tool" and _reads_as_error(output):
                found.append(Deviation(kind="error", strength=0.7, message="its result reads as an error"))
            else:
                found += self._measure(step, content, output, baseline, profile, entry, now)
            entry.add(profile)
            if len(baseline.entries) >= FEWEST and any(
                each.strong and each.kind != "error" for each in found
            ):
                entry.deviated = True
            if baseline.entries or self._baselines.loaded:
                update["baseline_runs"] = len(baseline.entries)
        self._tell(step, output)
        if found:
            hidden = {"field": None} if self._profiler.private else {}
            update["deviations"] = telling([each.model_copy(update=hidden) for each in found])
        return step.model_copy(update=update) if update else step

    def end(self, now: float) -> None:
        self._baselines.learn(self._run, self._entries, now)
        # A call that was given up on may still end, and must not be judged on an empty memory.
        self._entries, self._heard, self._resumed = {}, Heard(resumed=True), True

    def _listen(self, step: Step, content: Content) -> None:
        self._heard.missed |= content.cut
        if content.opening is not None:
            self._heard.add_input(_loaded(content.opening))
        if step.kind == "model":
            self._models.add(step.id)
            if content.given is not None:
                self._heard.add_prompt(orjson.loads(content.given))
        if step.parent is not None and step.id in self._models and step.kind != "tool":
            self._models.add(step.parent)
        if content.definition is not None and step.name not in self._schemas:
            self._schemas.note(step.name, content.definition())

    def _tell(self, step: Step, output: Any) -> None:
        if output is None:
            return
        if step.kind in ("tool", "retriever"):
            self._heard.add_result(step.id, step.name, output)
        elif step.id not in self._models:
            self._heard.add(step.id, output)

    def _trace(
        self, step: Step, arguments: Any, baseline: Baseline, profile: Profile, found: list[Deviation]
    ) -> dict[str, tuple[str, ...]]:
        origins: dict[str, dict[str, None]] = {}
        schema = self._schemas.get(step.name)
        by_model = any(source in self._models and source not in step.control for source in step.upstream)
        by_caller = step.parent is None and step.upstream == step.control
        for argument, path, value in values_of(arguments, self._profiler):
            start = _start_of(value)
            source = "input" if by_caller else self._heard.find(start)
            if source is None and schema is not None and schema.find(start):
                source = "schema"
            if source is None and not self._heard.complete:
                continue
            origins.setdefault(argument, {})[source or NOWHERE] = None
            if not profile.amounts.get(measure := f"origin {path}"):
                profile.amounts[measure] = int(source is None)
                if source is None and (deviation := made_up(path, value, baseline, by_model=by_model)):
                    found.append(deviation)
        return {argument: tuple(sources) for argument, sources in origins.items()}

    def _measure(
        self,
        step: Step,
        content: Content,
        output: Any,
        baseline: Baseline,
        profile: Profile,
        entry: Entry,
        now: float,
    ) -> list[Deviation]:
        profile.amounts["latency "] = round(step.duration_ms)
        if step.kind == "model":
            # A reply that calls tools is judged by its arguments.
            if isinstance(output, dict) and output.keys() <= {"role", "content", "name"}:
                self._profiler.measure(_parsed(_text_of(output.get("content"))), now, profile)
        else:
            profile.amounts["bytes "] = step.output_size
            if content.output is not None:
                self._profiler.measure(output, now, profile)
        found = compare(profile, baseline, free_text=step.id in self._models)
        # A step with calls inside it repeats itself when they do, and a hash may not cover an opaque value.
        own = step.kind != "model" and not content.has_children and "opaque_output" not in step.marks
        if own and step.output_size >= DISTINCTIVE_BYTES and not any(each.strong for each in found):
            found += staleness(step, profile, baseline, entry)
        return found

    def _entry(self, name: str, now: float) -> Entry:
        entry = self._entries.get(name)
        if entry is None:
            entry = self._baselines.earlier(name, self._run) if self._resumed else None
            entry = entry or Entry(now, {}, {}, {})
            if len(self._entries) < MOST_STEPS:
                self._entries[name] = entry
        return entry


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "".join(str(each.get("text", "") if isinstance(each, dict) else each) for each in content)


def _start_of(value: Value) -> Value:
    if isinstance(value, str) and len(value) > LONGEST_VALUE:
        return value[:LONGEST_VALUE].rsplit(" ", 1)[0]
    return value


def _loaded(data: bytes | None) -> Any:
    return None if data is None else _parsed(orjson.loads(data))


def _parsed(value: Any) -> Any:
    """Tools and models often give their data as JSON text."""
    if isinstance(value, str) and value[:64].lstrip().startswith(("{", "[")):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def _reads_as_error(output: Any) -> bool:
    if isinstance(output, dict):
        # A record that tells of some other thing's error has more to it.
        return len(output) <= 3 and bool(output.get("error"))
    return isinstance(output, str) and _ERROR.match(output) is not None
