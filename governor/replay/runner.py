"""Runs an application through the invocations of a recording, in order."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from governor.adapter import registry
from governor.clock import Clock
from governor.engine.engine import Engine
from governor.engine.policy import CompiledProtocol
from governor.engine.policy_provider import PolicyProvider
from governor.engine.run_manager import SANDBOX, RunManager
from governor.engine.runtime import EngineRuntime
from governor.errors import GovernorError
from governor.records import RunReport
from governor.replay.plans import is_plan, replay_plans
from governor.replay.replayer import Replayer
from governor.replay.result import Replay, compare_runs
from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.util import typed_json
from governor.util.serialization import to_payload

_BREAKPOINT = ""


def replay(
    store: Store,
    report: RunReport,
    load_app: Callable[[], Any],
    changes: Mapping[str, Any],
    *,
    live: bool,
    runtime: EngineRuntime | None = None,
) -> Replay:
    """`load_app` is called once the recording has been found usable. For a plan, it returns the operations."""
    replayer = Replayer(store, report, changes, live=live)
    app, adapter = load_app(), registry.primary()
    turns = [turn for _, turn in sorted(replayer.recording.turns.items())]
    if kind := next((turn["unwritable"] for turn in turns if "unwritable" in turn), None):
        raise GovernorError(f"The input of run {report.id} held a {kind}, which cannot be recorded.")
    answers = [pair for turn in turns if "resume" in turn for pair in _recorded_answers(turn)]
    starts = [typed_json.load(turn) for turn in turns if "resume" not in turn]
    plans, starts = list(filter(is_plan, starts)), [turn for turn in starts if not is_plan(turn)]
    if plans and not (starts and adapter.accepts(app)):
        steps = [functools.partial(replay_plans, _plan_runtime(store, app, runtime, live=live), app, plans)]
    elif adapter.accepts(app):
        answer = functools.partial(_take_answers, replayer, answers)
        steps = [functools.partial(adapter.replay_turn, app, turn, report.thread, answer) for turn in starts]
    else:
        raise GovernorError(
            f"The application must be the compiled graph or Runnable that was run, not {type(app).__name__}."
        )
    output, error = None, None
    token = SANDBOX.set(replayer)
    try:
        with adapter.intercept_all_calls(replayer.on_ungoverned_call):
            for step in steps:
                output = step()
    except Exception as raised:
        output, error = None, raised
    finally:
        SANDBOX.reset(token)
    if not replayer.runs and error is None:
        raise GovernorError("Nothing in this application is governed. Give the one that gov.wrap returned.")
    replayed = [step for run in replayer.runs.values() for step in run.report().steps]
    return Replay(
        run_id=report.id,
        output=output,
        error=None if error is None or replayer.stop_reason else f"{type(error).__name__}: {error}",
        stopped=replayer.stop_reason,
        steps=tuple(replayed),
        changes=compare_runs(report.steps, replayed),
        live=tuple(replayer.live_calls),
        redacted=replayer.redacted,
    )


def _plan_runtime(
    store: Store, operations: Any, runtime: EngineRuntime | None, *, live: bool
) -> EngineRuntime:
    if not isinstance(operations, list | tuple | Mapping):
        raise GovernorError(
            f"This run was a plan's, so give its list of operations, not a {type(operations).__name__}."
        )
    if runtime is not None:
        return runtime
    if live:
        raise GovernorError(
            "A plan's live calls need its protocol. Use gov.replay(run, operations, live=True)."
        )
    engine = Engine(PolicyProvider(CompiledProtocol(None)), StoreClient(store), Clock(), listeners=())
    return EngineRuntime(RunManager(engine))


def _recorded_answers(turn: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each answer, with the hash of the question that it was given to."""
    answer, questions = typed_json.load(turn["resume"]), turn["asked"]
    if answer is None:
        return [(_BREAKPOINT, True)]
    if isinstance(answer, dict) and answer and answer.keys() <= questions.keys():
        return [(questions[key], each) for key, each in answer.items()]
    return [(question, answer) for question in questions.values()]


def _take_answers(
    replayer: Replayer, recorded: list[tuple[str, Any]], questions: Mapping[str, Any]
) -> Mapping[str, Any] | None:
    def take(wanted: str) -> Any:
        at = next((at for at, (question, _) in enumerate(recorded) if question == wanted), None)
        return None if at is None else recorded.pop(at)[1]

    taken = {key: take(to_payload(question).hash) for key, question in questions.items()}
    found = {key: answer for key, answer in taken.items() if answer is not None}
    if not found and (questions or take(_BREAKPOINT) is None):
        return None
    replayer.resumed = True
    return found
