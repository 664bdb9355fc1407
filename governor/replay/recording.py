"""What a replay needs, stored only under `capture: full`: each invocation's input, and each call's outcome."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

from governor.adapter.calls import NOTHING, Call, RequestCall
from governor.engine.interceptor import CallInterceptor
from governor.engine.journal import dump_outcome
from governor.engine.run import Run
from governor.engine.state import StateTable, StateValue, StoredState, table
from governor.replay.prompts import call_parts
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util import typed_json
from governor.util.drivers import Outcome
from governor.util.serialization import Payload, to_jsonable, to_payload


@dataclass(eq=False)
class Recording(StoredState):
    turns: StateTable[dict[str, Any]] = table("turn")
    """The input of each invocation, by its number."""
    calls: StateTable[dict[str, Any]] = table("call")
    """By step: its `call_key` under `cue`, its `outcome` or an SDK's `response`, and the `stop` that it caused.

    A call may also have its `call_parts` under `parts`, which older recordings lack, and whether it was `observed`.
    """
    questions: StateValue[dict[str, str]] = table("asked", StateValue)
    """By id, the hash of each question that the last invocation paused with."""

    @classmethod
    def read(cls, store: Store, run_id: str) -> Self:
        (recording := cls(store, make_key("tape", run_id))).load()
        return recording


def call_key(call: Call, input_hash: str) -> str:
    """What a recorded call is looked up by."""
    return make_key(call.kind, call.name, input_hash)


class RecordingInterceptor(CallInterceptor):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._recording = Recording(
            run.engine.store, make_key("tape", run.id), run.protocol.retention, labels=run.labels
        )
        self._requested: WeakKeyDictionary[Call, dict[str, Any]] = WeakKeyDictionary()

    def invocation_started(self, replay_input: Callable[[], dict[str, Any]], *, is_async: bool) -> None:
        turn: dict[str, Any] = {"async": is_async}
        try:
            turn |= {key: typed_json.dump(value) for key, value in replay_input().items()}
        except (typed_json.Unserializable, RecursionError) as error:
            turn["unwritable"] = str(error)
        if "resume" in turn:
            turn["asked"] = self._recording.questions.value or {}
        with self._run.lock:
            self._recording.turns[f"{len(self._recording.turns):09}"] = self._redact(turn)

    def before_admit(self, call: Call, step_id: str, input: Payload) -> None:
        """A replay makes the call as it was first requested, before a person could edit its arguments."""
        if call in self._requested:
            return
        request = self._requested[call] = {"cue": call_key(call, input.hash)}
        if (parts := call_parts(call, input)) or call.kind == "model":
            request["parts"] = parts
        if isinstance(call, RequestCall):
            call.keeps_response = True
            if not self._recording.turns:  # The application has sent it outside any step.
                self.invocation_started(lambda: {"function": call.name}, is_async=False)
        elif call.kind == "model" and call.observed:
            request["observed"] = True

    def after_call(self, call: Call, step_id: str, outcome: Outcome, *, declined: bool) -> None:
        request = self._requested.pop(call, None)
        if request is None or (call.kind == "node" and not declined):
            return
        entry: dict[str, Any] = {}
        if (stop := self._run.stop) is not None and (stop.failure is None or stop.failure.step == step_id):
            entry["stop"] = stop.dump()
        if isinstance(call, RequestCall) and call.has_response(outcome.error):
            key, dumped = "response", call.dump_response(self._run.redactor.redact_text)
        else:
            key, dumped = "outcome", dump_outcome(call, outcome)
        if dumped is not NOTHING:
            entry[key] = dumped
        self._recording.calls[step_id] = {**request, **self._redact(entry)}

    def invocation_ended(self, questions: Mapping[str, Any]) -> None:
        self._recording.questions.value = {key: to_payload(value).hash for key, value in questions.items()}

    def load(self) -> None:
        self._recording.load()

    def save(self) -> None:
        self._recording.save()

    def _redact(self, data: Any) -> Any:
        # Not canonical JSON: the order of a result's keys shows in whatever the application prints of it.
        text = json.dumps(data, separators=(",", ":"), ensure_ascii=False, default=to_jsonable)
        return json.loads(self._run.redactor.redact_json(text.encode(errors="replace"), None))
