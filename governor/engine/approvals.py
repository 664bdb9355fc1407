"""Questions to a person, in the request and decision shapes of LangChain's human-in-the-loop middleware.

LangGraph matches answers to interrupts by position, which parallel calls and replayed ones both upset.
So each question is kept under its call's own key, and its answer is filed there when the run is resumed.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal, InvalidOperation
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING
from governor.budget.caps import from_units, to_units
from governor.errors import ProtocolError
from governor.failures.fault import Fault
from governor.stores.keys import make_key
from governor.util.drivers import Outcome
from governor.util.serialization import to_jsonable
from governor.util.text_index import flatten_text

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.run import Run
    from governor.records import Failure
    from governor.stores.base import Store

APPROVAL = "APPROVAL_NEEDED"
"""No failure: the call waits for a person."""
TOP_UP = "raise_budget"
NO_CHECKPOINTER = (
    "{what} may need a person, so the graph must be able to pause. Compile it with a checkpointer "
    "(checkpointer=InMemorySaver() to try it out) and invoke it with a thread_id."
)
_BEYOND_A_PERSON = ("RUN_TIMEOUT", "PRICE_UNKNOWN", "LABEL_MISSING", "STORE_UNAVAILABLE")


def can_help(attempt: Attempt, fault: Fault) -> bool:
    if fault.declined or fault.code in _BEYOND_A_PERSON or nobody_to_ask(attempt):
        return False
    return fault.shortfall is not None or not fault.code.startswith("BUDGET_EXCEEDED")


def nobody_to_ask(attempt: Attempt) -> bool:
    """Under a fixed protocol that is a mistake, and raises. One that changes live has to make do."""
    if attempt.engine.follower is None:
        return False
    shut_in = any(above.id in attempt.run.cannot_pause for above in attempt.ancestors)
    if nobody := shut_in or not attempt.invocation.resumable:
        attempt.engine.follower.cannot_ask(attempt.call.name)
    return nobody


def unasked(fault: Fault) -> Fault:
    why = "Nobody can be asked, as the graph has no checkpointer or no thread_id, so it did not run"
    return Fault("APPROVAL_DENIED", f"{fault.message} {why}", declined=True)


def ask(attempt: Attempt, fault: Fault, failure: Failure | None = None) -> Outcome:
    call, run = attempt.call, attempt.run
    if not attempt.invocation.resumable or attempt.key is None:
        return Outcome(error=ProtocolError(NO_CHECKPOINTER.format(what=call.name)))
    why = f"{failure.code}: {failure.message}" if failure else fault.message
    name, args, decisions = call.name, {}, ["approve", "reject"]
    if fault.shortfall is not None:
        unit, amount = fault.shortfall
        name, decisions = TOP_UP, ["approve", "edit", "reject"]
        args = {"amount": amount if unit == "tokens" else float(from_units(unit, amount))}
        why += f" Approve to add this amount of {'USD' if unit == 'usd' else unit} to the run's budget."
    elif not call.observed and call.kind == "tool":
        args, decisions = to_jsonable(call.args) or {}, ["approve", "edit", "reject", "respond"]
    elif call.kind == "tool":
        args = to_jsonable(call.args) or {}
    elif not call.observed and call.kind == "model":
        decisions.append("respond")
    earlier = run.memory.get("question", attempt.key, {})
    question = {
        "id": hashlib.sha256(f"{run.id} {attempt.id} {attempt.key}".encode()).hexdigest()[:32],
        "step": attempt.id,
        "at": attempt.started,
        "fault": {"code": fault.code, "message": (failure or fault).message, "transited": fault.transited},
        "guard": fault.guard,
        "shortfall": fault.shortfall,
        "request": {
            "action_requests": [{"name": name, "args": args, "description": why}],
            "review_configs": [{"action_name": name, "allowed_decisions": decisions}],
        },
        "waived": earlier.get("waived", []),
        "args": earlier.get("args"),
    }
    run.memory.set("question", attempt.key, question)
    if not attempt.executed:
        attempt.status = "interrupted"
    return Outcome(error=call.pause(question["id"], question["request"]))


def ask_at_next_call(run: Run, failure: Failure) -> None:
    run.memory.set("ask next", "", f"{failure.code}: {failure.message} Approve to go on.")


def answer_first(attempt: Attempt) -> bool:
    """Apply what a person has said about this call. True if that settles it without running it."""
    run, call, key = attempt.run, attempt.call, attempt.key
    if run.memory.get("answered"):
        _grant(run)
    question = None if key is None else run.memory.get("question", key)
    if question is None or key is None:
        return False
    decision = question.get("decision")
    if question["args"] is not None:
        call.edit(question["args"])
        attempt.input = call.input_payload(run)
        attempt.marks.append("edited")
    if run.rulebook.grounds:
        attempt.invocation.hear("user", flatten_text([question["args"], (decision or {}).get("message")]))
    attempt.waived = tuple(question["waived"])
    if "request" not in question:
        return False
    if decision is None:
        attempt.status, attempt.error = "interrupted", call.pause(question["id"], question["request"])
    elif decision["type"] == "respond" and (result := call.result_of(decision["message"])) is not NOTHING:
        attempt.returned(result)
        attempt.marks.append("answered")
    else:
        attempt.status, attempt.fault = (
            "refused",
            _rejection(call.name, question, decision.get("message") or ""),
        )
    return True


def as_told(attempt: Attempt) -> Any:
    """A good result. After an edit, the model must not believe that its own arguments ran."""
    if "edited" not in attempt.marks:
        return attempt.result
    note = (
        f"A person changed the arguments to {json.dumps(to_jsonable(attempt.call.args), ensure_ascii=False)}."
    )
    return attempt.call.with_note(attempt.result, note)


def _grant(run: Run) -> None:
    """At the first step of a resume, since a top-up also pays for the calls that its node makes again."""
    with run.lock:
        for key, question in run.memory.all("question"):
            if question.get("decision", {}).get("type") in ("approve", "edit"):
                run.memory.set("question", key, _granted(run, question, question["decision"]))
        run.memory.remove("answered", "")


def _granted(run: Run, question: dict[str, Any], decision: Mapping[str, Any]) -> dict[str, Any]:
    settled = {"waived": question["waived"], "args": question["args"]}
    edited = decision["edited_action"]["args"] if decision["type"] == "edit" else None
    if question["shortfall"] is not None:
        unit, amount = question["shortfall"]
        run.tally[f"added {unit}"] += amount if edited is None else to_units(unit, _amount(edited))
        return settled
    if edited is not None:
        settled["args"] = edited
    # Edited arguments must pass the check that refused the first ones, unless that only asked for a person.
    if question["guard"] and (edited is None or question["fault"]["code"] == APPROVAL):
        settled["waived"] = [*question["waived"], question["guard"]]
    return settled


def _rejection(name: str, question: Mapping[str, Any], said: str) -> Fault:
    if question["fault"]["code"] == APPROVAL:
        message = f"A person rejected this call to {name}, so it did not run. Do not make it again"
        return Fault("APPROVAL_DENIED", f"{message}. They said" if said else message, said, declined=True)
    fault = question["fault"]
    message = f"{fault['message']} A person declined to go on"
    return Fault(fault["code"], message, said, transited=fault["transited"], declined=True)


# Between invocations


def _waiting(run: Run) -> dict[str, dict[str, Any]]:
    return {
        key: each for key, each in run.memory.all("question") if each.get("shown") and "decision" not in each
    }


def keep_shown(run: Run, interrupts: Collection[str]) -> None:
    """Of parallel calls in one node, only one question reaches the person. Only that one can be answered."""
    for key, question in run.memory.all("question"):
        if "request" in question and "decision" not in question:
            run.memory.set("question", key, {**question, "shown": question["id"] in interrupts})


def take_answers(run: Run, answers_for: Callable[[Collection[str]], Mapping[str, Any]]) -> None:
    waiting = _waiting(run)
    if not waiting:
        return
    answers = answers_for([question["id"] for question in waiting.values()])
    decided = {
        key: {**question, "decision": _decision(answers[question["id"]], question["request"])}
        for key, question in waiting.items()
        if question["id"] in answers
    }
    for key, question in decided.items():
        run.memory.set("question", key, question)
    run.memory.set("answered", "", True)
    run.engine.link.try_call(publish, run)


def _decision(answer: Any, request: Mapping[str, Any]) -> dict[str, Any]:
    name = request["action_requests"][0]["name"]
    allowed = request["review_configs"][0]["allowed_decisions"]

    def refused(problem: str) -> ProtocolError:
        return ProtocolError(f"The answer about {name} was not taken, and the run still waits: {problem}.")

    match to_jsonable(answer):
        case {"decisions": [dict(decision)]} if decision.get("type") in allowed:
            pass
        case _:
            raise refused(
                f'resume with {{"decisions": [{{"type": ...}}]}}, one decision of {", ".join(allowed)}'
            )
    match decision:
        case {"type": "edit", "edited_action": {"args": dict(args), **rest}} if (
            rest.get("name", name) == name
        ):
            if name == TOP_UP and not 0 < _amount(args) <= 10**12:
                raise refused('an edit needs "args": {"amount": ...} with a number above 0')
        case {"type": "edit"}:
            raise refused(f'an edit needs "edited_action": {{"name": "{name}", "args": {{...}}}}')
        case {"type": "respond"} if not isinstance(decision.get("message"), str):
            raise refused('"respond" needs a "message"')
    return decision


def _amount(args: Mapping[str, Any]) -> Decimal:
    try:
        amount = Decimal(str(args.get("amount")).removeprefix("$"))
    except InvalidOperation:
        return Decimal(0)
    return amount if amount.is_finite() else Decimal(0)


def publish(run: Run) -> None:
    """List the run's open questions for `governor approvals`."""
    if not any(run.memory.all("question")):
        return
    listed = [
        {"run": run.id, "task": run.rulebook.task, "thread": run.thread, "interrupt": each["id"]}
        | {"step": each["step"], "since": each["at"], **each["request"]["action_requests"][0]}
        | {"decisions": each["request"]["review_configs"][0]["allowed_decisions"]}
        for each in _waiting(run).values()
    ]
    questions = json.dumps(listed).encode() if listed else None
    run.engine.store.put(make_key("waiting", run.id), {"questions": questions}, run.rulebook.retention)


def withdraw(store: Store, run_id: str) -> bool:
    """Take a run's questions off the list, and say whether it had any."""
    had = store.get(make_key("waiting", run_id), "questions") is not None
    store.drop(make_key("waiting", run_id))
    return had


def pending_approvals(store: Store) -> list[dict[str, Any]]:
    """Every question that waits, the oldest first."""
    listed = (store.get(name, "questions") for name in store.spaces(make_key("waiting")[:-1]))
    found = [question for each in listed for question in json.loads(each or b"[]")]
    return sorted(found, key=lambda question: question["since"])
