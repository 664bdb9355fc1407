"""Runs an application through the turns of a recording."""

from __future__ import annotations

import asyncio
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.runnables import Runnable
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Command

from governor.clock import Clock
from governor.engine.engine import Engine
from governor.errors import GovernorError
from governor.records import RunReport
from governor.replay.replayer import REHEARSAL, Rehearsal
from governor.replay.result import Replay, result_of
from governor.stores.base import Store
from governor.util import typed_json
from governor.util.serialization import to_payload
from governor_langchain.compat import private_api
from governor_langchain.compat.replay_patches import all_calls_intercepted
from governor_langchain.plans import replaying


def replay(
    store: Store,
    report: RunReport,
    load: Callable[[], Any],
    changes: Mapping[str, Any],
    *,
    live: bool,
    engine: Engine | None = None,
) -> Replay:
    """`load` gives the application, once the recording has been found fit. For a plan, that is its operations."""
    rehearsal = Rehearsal(store, report, changes, live=live)
    app = load()
    turns = [turn for _, turn in sorted(rehearsal.tape.all("turn"))]
    if kind := next((turn["unwritable"] for turn in turns if "unwritable" in turn), None):
        raise GovernorError(f"The input of run {report.id} held a {kind}, which cannot be recorded.")
    answers = [pair for turn in turns if "resume" in turn for pair in _answers(turn)]
    starts = [
        {key: typed_json.read(value) for key, value in turn.items()} for turn in turns if "resume" not in turn
    ]
    plans = [turn for turn in starts if replaying.is_plan(turn)]
    starts, play_plans = [turn for turn in starts if not replaying.is_plan(turn)], None
    if plans and not (starts and isinstance(app, Runnable)):
        play_plans = _plan_player(store, app, plans, engine, live=live)
    elif not isinstance(app, Runnable):
        raise GovernorError(
            f"The application must be the compiled graph or Runnable that was run, not {type(app).__name__}."
        )
    output, error = None, None
    token = REHEARSAL.set(rehearsal)
    try:
        with all_calls_intercepted(rehearsal):
            if play_plans is not None:
                output = play_plans()
            else:
                for turn in starts:
                    output = _play(app, turn, answers, rehearsal)
    except Exception as raised:
        output, error = None, raised
    finally:
        REHEARSAL.reset(token)
    if not rehearsal.runs and error is None:
        raise GovernorError("Nothing in this application is governed. Give the one that gov.wrap returned.")
    return result_of(rehearsal, output, error)


def _plan_player(
    store: Store, app: Any, turns: list[dict[str, Any]], engine: Engine | None, *, live: bool
) -> Callable[[], Any]:
    if not isinstance(app, list | tuple | Mapping):
        raise GovernorError(
            f"This run was a plan's, so give its list of operations, not a {type(app).__name__}."
        )
    if engine is None and live:
        raise GovernorError(
            "A plan's live calls need its protocol. Use gov.replay(run, operations, live=True)."
        )
    return functools.partial(replaying.play, engine or Engine(None, store, clock=Clock()), app, turns)


def _play(app: Any, turn: dict[str, Any], answers: list[tuple[str, Any]], rehearsal: Rehearsal) -> Any:
    config: Any = {"configurable": turn["configurable"]}

    def invoke(given: Any, **options: Any) -> Any:
        if turn["async"]:
            return asyncio.run(app.ainvoke(given, config, **options))
        return app.invoke(given, config, **options)

    if not isinstance(app, Pregel):
        return invoke(turn.get("input"))
    # The thread is played on a checkpointer of its own, so that the real one is left as it is.
    app = copy.copy(app)
    app.checkpointer = InMemorySaver() if rehearsal.recorded.thread is not None else None
    config["configurable"]["thread_id"] = rehearsal.recorded.thread
    if "state" in turn:
        node = next(name for name in app.nodes if name != START)
        private_api.without_routers(app, node).update_state(config, turn["state"], node)
    output = invoke(turn.get("input", {}), context=turn["context"])
    while app.checkpointer is not None and answers and (state := app.get_state(config)).next:
        resume = {each.id: _answer_to(each.value, answers) for each in state.interrupts}
        resume = {key: value for key, value in resume.items() if value is not None}
        if not resume and (state.interrupts or _answer_to(None, answers, breakpoint=True) is None):
            break
        rehearsal.resumed = True
        output = invoke(Command(resume=resume) if resume else None, context=turn["context"])
    return output


def _answers(turn: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each answer with the hash of the interrupt that it was given to. A breakpoint has none."""
    resume, asked = typed_json.read(turn["resume"]), turn["asked"]
    if resume is None:
        return [("", True)]
    if isinstance(resume, dict) and resume and resume.keys() <= asked.keys():
        return [(asked[key], answer) for key, answer in resume.items()]
    return [(question, resume) for question in asked.values()]


def _answer_to(question: Any, answers: list[tuple[str, Any]], *, breakpoint: bool = False) -> Any:
    wanted = "" if breakpoint else to_payload(question).hash
    at = next((at for at, (asked, _) in enumerate(answers) if asked == wanted), None)
    return None if at is None else answers.pop(at)[1]
