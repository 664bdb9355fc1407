"""A replay in progress. It answers calls from the recording, and notes where it cannot."""

import threading
from collections.abc import Mapping
from typing import Any, Literal

from governor.adapter.calls import NOTHING, Call, RequestCall
from governor.adapter.context import Stop
from governor.engine.engine import Engine
from governor.engine.guards.conditions import RequireApproval
from governor.engine.guards.rate_limits import ConcurrencyLimit, RateLimitGuard
from governor.engine.interceptor import CallInterceptor, Interception
from governor.engine.journal import load_outcome
from governor.engine.run import Run
from governor.engine.run_manager import ReplaySandbox, RunManager
from governor.errors import GovernorError
from governor.records import Failure, Kind, Step
from governor.replay.recorded_calls import CallQuery, RecordedCalls
from governor.replay.saved_run import SavedRun
from governor.stores import open_store
from governor.stores.client import StoreClient
from governor.telemetry.spans import Span
from governor.util.drivers import Outcome
from governor.util.serialization import Payload

Live = bool | Literal["models"]

_EXTERNAL_GUARDS = (RequireApproval.id, RateLimitGuard.id, ConcurrencyLimit.id)
"""A node has passed these once, and they would reach outside the replay."""


class Replayer(ReplaySandbox):
    def __init__(self, saved: SavedRun, changes: Mapping[str, Any], *, live: Live) -> None:
        if isinstance(live, str) and live != "models":
            raise GovernorError(f'live must be False, True or "models", not {live!r}.')
        self.recorded, self.calls = saved.report, RecordedCalls(saved)
        self.client = StoreClient(open_store("memory://"))
        self.expected_call_ids = [step.call_id for step in saved.report.steps if step.call_id]
        self.runs: dict[Engine, Run] = {}
        self.live_calls: list[str] = []
        self.stop_reason: str | None = None
        self._live = live
        self._changes = {self._step_to_change(name).id: value for name, value in changes.items()}
        self._lock = threading.Lock()

    def run_for(self, engine: Engine) -> Run:
        with self._lock:
            if engine not in self.runs:
                run = self.runs[engine] = Run(engine, RunManager.new_id(), self.recorded.labels)
                run.sandboxed, run.span = True, Span(self.recorded.trace_id, self.recorded.span_id)
                run.add_interceptor(ReplayInterceptor(self, run))
            return self.runs[engine]

    def allows(self, kind: Kind) -> bool:
        return kind == "model" if self._live == "models" else bool(self._live)

    def on_ungoverned_call(self, kind: Kind, name: str) -> None:
        if not self.allows(kind):
            hint = "" if self.runs else ". Give the application that gov.wrap returned"
            self.note_stop(f"{name} is called outside any governed step, so it was not recorded{hint}")
            raise GovernorError(self.stop_reason)
        self.live_calls.append(name)

    def note_stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def stop(self, run: Run, step_id: str, why: str) -> None:
        self.note_stop(reason := f"The recording cannot answer {step_id}: {why}")
        failure = Failure(
            code="REPLAY_ENDED", level="FATAL", message=reason, step=step_id, action="stop_and_report"
        )
        run.set_stop(Stop(reason, failure, finish=False), even_in_shadow=True)

    def answer(self, run: Run, call: Call, step_id: str, input: Payload) -> Interception | None:
        """The recorded outcome, or none for a call that is really to be made."""
        if run.stop is not None:
            return None
        query = CallQuery(call, input, run.redactor)
        if call.kind == "node":
            return self._answer_node(run, query, step_id, input)
        found = self.calls.take(query) if isinstance(call, RequestCall) or not call.observed else None
        if found is not None and found.id in self._changes:
            return self._changed(call, found)
        is_made_again = self._live == "models" and call.kind == "model"
        if (
            found
            and not is_made_again
            and self.calls.entries[found.id].keys() & {"outcome", "response", "stop"}
        ):
            return self._recorded(run, call, step_id, found)
        if self.allows(call.kind):
            self.live_calls.append(step_id)
        else:
            self.stop(run, step_id, "its result was not kept" if found else self.calls.why_missing(query))
        return None

    def _answer_node(self, run: Run, query: CallQuery, step_id: str, input: Payload) -> Interception | None:
        for step in map(self.calls.steps.__getitem__, self._changes):
            if (step.kind, step.name, step.input_hash) == ("node", query.call.name, input.hash):
                return self._changed(query.call, step)
        if (declined := self.calls.take(query)) is not None:
            return self._recorded(run, query.call, step_id, declined)
        return Interception(skipped_guards=_EXTERNAL_GUARDS)

    def _recorded(self, run: Run, call: Call, step_id: str, step: Step) -> Interception | None:
        entry, outcome = self.calls.entries[step.id], None
        try:
            if "response" in entry and isinstance(call, RequestCall):
                outcome = Outcome(call.load_response(entry["response"]))
            elif "outcome" in entry:
                outcome = load_outcome(entry["outcome"])
                outcome.value = call.reuse_result(outcome.value, step.call_id)
            if "stop" in entry:
                run.set_stop(Stop.load(entry["stop"]))
        except Exception as error:  # It must not reach the application as the call's own error.
            why = str(error) if isinstance(error, GovernorError) else f"its entry is damaged ({error!r})"
            self.stop(run, step_id, why.removesuffix("."))
            return None
        if outcome is not None:
            return Interception(outcome, "replayed", step.status, bool(step.output_hash))
        if run.stop is None:  # Only a stop keeps a call with no answer from being made.
            self.stop(run, step_id, "its result was not kept")
        return None

    def _changed(self, call: Call, step: Step) -> Interception:
        if (result := call.result_of(self._changes[step.id])) is NOTHING:
            raise GovernorError(f"The result of {step.id} cannot be set.")
        return Interception(Outcome(result), "set")

    def _step_to_change(self, name: str) -> Step:
        steps, entries = list(self.calls.steps.values()), self.calls.entries
        named = [step for step in steps if name in (step.id, step.name)]
        step = next((each for each in named if each.kind == "node" or each.id in entries), None)
        if step is None or (name != step.id and sum(each.attempt == 1 for each in named) > 1):
            options = ", ".join(each.id for each in named or steps[:20])
            problem = "ran more than once" if step else "was retried or paused; set the attempt that ended it"
            problem = problem if named else "is not a step of this run"
            raise GovernorError(f"{name!r} {problem}. Steps: {options}.")
        if (outer := self.calls.enclosing_call(step)) is not None:
            raise GovernorError(
                f"{step.id} ran inside {outer.id}, which a replay does not enter. Set {outer.id}."
            )
        if step.id in entries and "response" in entries[step.id]:
            raise GovernorError(
                f"{step.id} is a request of a provider's SDK, which cannot be set. Set its node."
            )
        return step


class ReplayInterceptor(CallInterceptor):
    def __init__(self, replayer: Replayer, run: Run) -> None:
        self._replayer, self._run = replayer, run

    def before_admit(self, call: Call, step_id: str, input: Payload) -> Interception | None:
        return self._replayer.answer(self._run, call, step_id, input)
