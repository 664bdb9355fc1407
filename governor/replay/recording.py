"""What a replay needs, kept only under `capture: full`: each turn's input, and how each call came out."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING, Call
from governor.engine.state import Memory
from governor.stores.keys import make_key
from governor.util.serialization import to_jsonable

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.run import Run
    from governor.stores.base import Store
    from governor.util.drivers import Outcome


def tape_of(store: Store, run_id: str, retention: float | None = None) -> Memory:
    return Memory(store, make_key("tape", run_id), retention)


def cue(call: Call, input_hash: str) -> str:
    """What a recorded call is found by."""
    return make_key(call.kind, call.name, input_hash)


def keep(run: Run, kind: str, key: str, data: Any) -> None:
    """Secrets are redacted here as in the rest of the record."""
    if run.tape is not None:
        # Not canonical JSON: the order of a result's keys shows in whatever the application prints of it.
        encoded = json.dumps(data, separators=(",", ":"), ensure_ascii=False, default=to_jsonable).encode(
            errors="replace"
        )
        run.tape.set(kind, key, json.loads(run.rulebook.redactor.show(encoded, None)))


def keep_outcome(attempt: Attempt, outcome: Outcome) -> None:
    """A call's last word, after its retries and fallbacks."""
    call, run = attempt.call, attempt.run
    if run.tape is None or call.kind == "node" or attempt.status == "interrupted":
        return
    entry: dict[str, Any] = {"cue": cue(call, attempt.input.hash)}
    if (stop := run.stop) is not None and (stop.failure is None or stop.failure.step == attempt.id):
        entry["stop"] = stop.dump()
    if (taped := call.taped(outcome)) is not NOTHING:
        entry["outcome"] = taped
    keep(run, "call", attempt.id, entry)
