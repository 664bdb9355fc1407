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

_END = "end of turn"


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


def check_not_ended(engine: Engine, info: InvocationInfo) -> None:
    """For a resume that finds no open run: another may have ended the turn while this one was starting."""
    marker = engine.store.get(_space(engine, info, _END), "") if _opens_late(info) else None
    if marker is not None and info.started_at < json.loads(marker)[0]:
        raise ResumeConflict(
            f"Another resume of the thread {info.thread!r} has just ended its turn, so this one was not applied."
        )


def mark_ended(engine: Engine, info: InvocationInfo) -> None:
    if _opens_late(info):
        _put(engine, info, _END, answered=False)


def _opens_late(info: InvocationInfo) -> bool:
    """An unwrapped graph reads its checkpoint before the run's lock is taken, so it may be any of the turn's."""
    return info.answer is not None and not (info.repairs_history or info.namespace or info.durable)


def mark(engine: Engine, info: InvocationInfo, answered: bool) -> None:
    """The resume has moved its thread on. With `answered`, it did so by answering a question of Governor's."""
    for point in list(info.resume_points):
        _put(engine, info, point, answered=answered)


def unmark(engine: Engine, info: InvocationInfo) -> None:
    for point in list(info.resume_points):
        engine.store.drop(_space(engine, info, point))


def _put(engine: Engine, info: InvocationInfo, point: str, *, answered: bool) -> None:
    ttl = min(engine.policies.current.state_retention or MARKER_SECONDS, MARKER_SECONDS)
    engine.store.put(_space(engine, info, point), {"": json.dumps([time.time(), answered]).encode()}, ttl)


def _space(engine: Engine, info: InvocationInfo, point: str) -> str:
    return make_key("resumed", engine.policies.current.task, info.thread or "", point)
