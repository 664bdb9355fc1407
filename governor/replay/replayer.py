"""A replay in progress. It answers calls from the recording, and notes where it cannot."""

import threading
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from governor.adapter.calls import NOTHING, Call
from governor.adapter.context import Stop
from governor.engine.engine import Engine
from governor.engine.guards.conditions import RequireApproval
from governor.engine.guards.rate_limits import ConcurrencyLimit, RateLimitGuard
from governor.engine.interceptor import CallInterceptor, Interception
from governor.engine.journal import load_outcome
from governor.engine.run import Run
from governor.engine.run_manager import ReplaySandbox, RunManager
from governor.errors import GovernorError
from governor.records import Failure, RunReport, Step
from governor.replay.recording import Recording, call_key
from governor.stores import Store, open_store
from governor.stores.client import StoreClient
from governor.telemetry.spans import Span
from governor.util.drivers import Outcome
from governor.util.serialization import Payload

_REDACTED = "[redacted]"
_EXTERNAL_GUARDS = (RequireApproval.id, RateLimitGuard.id, ConcurrencyLimit.id)
"""A node has passed these once, and they would reach outside the replay."""


class Replayer(ReplaySandbox):
    def __init__(self, store: Store, report: RunReport, changes: Mapping[str, Any], *, live: bool) -> None:
        self.recorded, self.live = report, live
        self.recording = Recording.read(store, report.id)
        if not self.recording.turns:
            raise GovernorError(
                f"Run {report.id} has no recording to replay. Put `telemetry: {{capture: full}}` in the "
                "protocol, and run the application again."
            )
        self.client = StoreClient(open_store("memory://"))
        self.expected_call_ids = [step.call_id for step in report.steps if step.call_id]
        self.runs: dict[Engine, Run] = {}
        self.live_calls: list[str] = []
        self.stop_reason: str | None = None
        self.resumed = self.redacted = False
        self._steps = {step.id: step for step in report.steps}
        self._changes = {self._step_to_change(name).id: value for name, value in changes.items()}
        self._lock = threading.Lock()
        self._last_served: dict[str, Step] = {}
        self._queues: dict[str, deque[Step]] = defaultdict(deque)
        for step in report.steps:
            if (entry := self.recording.calls.get(step.id)) is not None:
                self._queues[entry["cue"]].append(step)

    def run_for(self, engine: Engine) -> Run:
        with self._lock:
            if engine not in self.runs:
                run = self.runs[engine] = Run(engine, RunManager.new_id(), self.recorded.labels)
                run.sandboxed, run.span = True, Span(self.recorded.trace_id, self.recorded.span_id)
                run.interceptors.append(ReplayInterceptor(self, run))
            return self.runs[engine]

    def on_ungoverned_call(self, name: str) -> None:
        """A call that no Governor sees was not recorded either."""
        if not self.live:
            reason = f"{name} is called outside any governed step, so it was not recorded"
            self.stop_reason = self.stop_reason or reason
            raise GovernorError(self.stop_reason)
        self.live_calls.append(name)

    def answer(self, run: Run, call: Call, step_id: str, input: Payload) -> Interception | None:
        """The recorded outcome, or none for a call that is really to be made."""
        if run.stop is not None:
            return None
        if call.kind == "node":
            for step in map(self._steps.__getitem__, self._changes):
                if (step.kind, step.name, step.input_hash) == ("node", call.name, input.hash):
                    return self._changed(call, step)
            return Interception(skipped_guards=_EXTERNAL_GUARDS)
        found = None if call.observed else self._next_recorded(run, call, input)
        if found is not None and found.id in self._changes:
            return self._changed(call, found)
        entry = self.recording.calls[found.id] if found else {}
        if found is None or not ("outcome" in entry or "stop" in entry):
            self._on_miss(run, step_id, found)
            return None
        self.redacted = self.redacted or _REDACTED in (found.output or "")
        if "stop" in entry:
            run.set_stop(Stop.load(entry["stop"]))
        if "outcome" not in entry:
            return None
        return Interception(load_outcome(entry["outcome"]), "replayed", found.status, bool(found.output_hash))

    def _next_recorded(self, run: Run, call: Call, input: Payload) -> Step | None:
        key = call_key(call, input.hash)
        with self._lock:
            if not self._queues.get(key) and self.redacted:
                # A result with a secret taken out changes the hashes after it, but not their redacted text.
                text = run.redactor.redact_json(input.data or b"null", None)
                heads = ((each, queue[0]) for each, queue in self._queues.items() if queue)
                key = next(
                    (each for each, step in heads if (step.name, step.input) == (call.name, text)), key
                )
            if self._queues.get(key):
                self._last_served[key] = self._queues[key].popleft()
                return self._last_served[key]
            # A node that is resumed makes its calls again, and the journal answered those.
            return self._last_served.get(key) if self.resumed else None

    def _on_miss(self, run: Run, step_id: str, found: Step | None) -> None:
        if self.live:
            self.live_calls.append(step_id)
            return
        why = "its result was not kept" if found else "no recorded call had this input"
        reason = f"The recording cannot answer {step_id}: {why}"
        self.stop_reason = self.stop_reason or reason
        failure = Failure(
            code="REPLAY_ENDED", level="FATAL", message=reason, step=step_id, action="stop_and_report"
        )
        run.set_stop(Stop(reason, failure, finish=False), even_in_shadow=True)

    def _changed(self, call: Call, step: Step) -> Interception:
        if (result := call.result_of(self._changes[step.id])) is NOTHING:
            raise GovernorError(f"The result of {step.id} cannot be set.")
        return Interception(Outcome(result), "set")

    def _step_to_change(self, name: str) -> Step:
        named = [step for step in self._steps.values() if name in (step.id, step.name)]
        step = next((each for each in named if each.kind == "node" or each.id in self.recording.calls), None)
        if step is None or (name != step.id and sum(each.attempt == 1 for each in named) > 1):
            options = ", ".join(each.id for each in named or list(self._steps.values())[:20])
            problem = "ran more than once" if step else "was retried or paused; set the attempt that ended it"
            problem = problem if named else "is not a step of this run"
            raise GovernorError(f"{name!r} {problem}. Steps: {options}.")
        outer = step
        while outer.parent is not None and (outer := self._steps[outer.parent]):
            if outer.kind != "node":
                raise GovernorError(
                    f"{step.id} ran inside {outer.id}, which a replay does not enter. Set {outer.id}."
                )
        return step


class ReplayInterceptor(CallInterceptor):
    def __init__(self, replayer: Replayer, run: Run) -> None:
        self._replayer, self._run = replayer, run

    def before_admit(self, call: Call, step_id: str, input: Payload) -> Interception | None:
        return self._replayer.answer(self._run, call, step_id, input)
