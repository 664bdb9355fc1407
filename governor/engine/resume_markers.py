"""Remembers the checkpoints that resumes have left behind, to tell a duplicate from a retry and from time travel.

The functions block on the store, and may raise `StoreError`.
"""

import json
import time

from governor.adapter.context import InvocationInfo
from governor.engine.engine import Engine
from governor.engine.run import state_space
from governor.engine.run_lock import MARKER_SECONDS
from governor.engine.state import RETRY_POINTS
from governor.errors import ResumeConflict
from governor.stores.keys import make_key


def check(engine: Engine, info: InvocationInfo, run_id: str) -> bool:
    """Whether a resume of this run goes back to a pause of the application's own. Raises `ResumeConflict`."""
    store, is_time_travel = engine.store, False
    for point in list(info.resume_points):
        if (marker := store.get(_space(engine, info, point), "")) is None:
            continue
        left_at, answered = json.loads(marker)
        is_simultaneous = info.started_at < left_at
        if is_simultaneous or (
            answered and not store.get(state_space(run_id), make_key(RETRY_POINTS, point))
        ):
            raise ResumeConflict(
                f"The thread {info.thread!r} has already been resumed from this checkpoint, so this resume was "
                "not applied. To continue the thread, leave out the checkpoint_id. To run from there again on "
                "purpose, first invoke it there with None as the input."
            )
        is_time_travel |= not answered
    return is_time_travel


def mark(engine: Engine, info: InvocationInfo, answered: bool) -> None:
    """The resume has moved its thread on. With `answered`, it did so by answering a question of Governor's."""
    ttl = min(engine.policies.current.state_retention or MARKER_SECONDS, MARKER_SECONDS)
    for point in list(info.resume_points):
        engine.store.put(_space(engine, info, point), {"": json.dumps([time.time(), answered]).encode()}, ttl)


def unmark(engine: Engine, info: InvocationInfo) -> None:
    for point in list(info.resume_points):
        engine.store.drop(_space(engine, info, point))


def _space(engine: Engine, info: InvocationInfo, point: str) -> str:
    return make_key("resumed", engine.policies.current.task, info.thread or "", point)
