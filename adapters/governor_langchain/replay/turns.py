"""Tapes what each invocation of a run was given: its input, the thread's past, and answers to interrupts."""

from __future__ import annotations

from typing import Any

from langgraph.types import Command

from governor.engine.invocation import Invocation
from governor.replay import recording
from governor.util import typed_json
from governor.util.serialization import is_json
from governor_langchain.compat.private_api import Task

GIVEN = "given"
"""In an invocation's notes: its input."""


def keep_turn(invocation: Invocation, task: Task, *, is_async: bool) -> None:
    run, opening = invocation.run, invocation.opening
    if run.tape is None:
        return
    given = opening.notes.get(GIVEN)
    turn: dict[str, Any] = {"async": is_async}
    try:
        if opening.resuming:
            turn["resume"] = typed_json.write(given.resume if isinstance(given, Command) else None)
            turn["asked"] = run.tape.get("asked", "", {})
        else:
            past = invocation.resumable and not task.graph and task.superstep > 1
            if (
                not past
                and not task.graph
                and task.superstep == 1
                and isinstance(given, dict)
                and "messages" in given
            ):
                given = {
                    **given,
                    "messages": task.state().get("messages", given["messages"]),
                }  # now with their ids
            turn["state" if past else "input"] = typed_json.write(task.state() if past else given)
            turn["context"] = typed_json.write(task.context)
            turn["configurable"] = {
                key: value for key, value in task.own_settings().items() if is_json(value)
            }
    except (typed_json.Unwritable, RecursionError) as error:
        turn["unwritable"] = str(error)
    with run.lock:
        recording.keep(run, "turn", f"{sum(1 for _ in run.tape.all('turn')):09}", turn)
