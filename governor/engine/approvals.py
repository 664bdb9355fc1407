"""A run's questions to a person, and their answers, in the shapes of LangChain's human-in-the-loop middleware.

LangGraph matches answers to interrupts by position, which parallel calls and repeated ones both upset.
So each question is stored under its call's journal key, and its answer is put there when the run is resumed.
"""

import json
from collections.abc import Collection, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from governor.adapter.context import InvocationInfo
from governor.detectors.scanner import mask_content
from governor.engine.run import Run
from governor.engine.state import Question
from governor.errors import ProtocolError
from governor.events import ApprovalWaitingEvent
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util.serialization import to_jsonable
from governor.util.units import to_units

APPROVAL_NEEDED = "APPROVAL_NEEDED"
"""The code of a fault that is no failure: the call waits for a person."""
TOP_UP = "raise_budget"
_ID_LENGTH = 32


def mark_shown(run: Run, shown_ids: Collection[str]) -> None:
    """Of parallel calls in one node, only one question reaches the person. Only that one can be answered."""
    for key, question in list(run.stored.questions.items()):
        if "request" in question and "decision" not in question:
            run.stored.questions[key] = {**question, "shown": question["id"] in shown_ids}


def mark_announced(run: Run) -> list[Question]:
    """Return the waiting questions that have had no event yet. A question may wait through several resumes."""
    new = {key: each for key, each in _waiting(run).items() if not each.get("announced")}
    for key, question in new.items():
        run.stored.questions[key] = {**question, "announced": True}
    return list(new.values())


def announce(run: Run, question: Question) -> None:
    request = question["request"]["action_requests"][0]
    run.emit(
        ApprovalWaitingEvent,
        thread=run.thread,
        interrupt_id=question["id"],
        step=question["step"],
        action=request["name"],
        args=mask_content(request["args"], run.protocol.denied_content),
    )


def accept_answers(run: Run, answer: Any) -> bool:
    """Store each decision with its question. Returns whether `answer` was one answer, with no question id."""
    if not (waiting := _waiting(run)):
        return False
    by_id = isinstance(answer, dict) and all(isinstance(id, str) and len(id) == _ID_LENGTH for id in answer)
    is_single = answer is not None and not by_id
    if is_single and len(waiting) > 1:
        raise ProtocolError(
            f"{len(waiting)} questions wait, so one answer was not taken, and the run still waits. "
            "Resume with each answer under its interrupt's id: {interrupt.id: answer}."
        )
    answers = {each["id"]: answer for each in waiting.values()} if is_single else answer or {}
    decisions = {
        key: parse_decision(answers[question["id"]], question["request"])
        for key, question in waiting.items()
        if question["id"] in answers
    }
    for key, decision in decisions.items():
        run.stored.questions[key] = {**waiting[key], "decision": decision}
    run.stored.has_new_answers.value = True
    run.engine.client.try_call(publish, run)
    return is_single


def predates_question(run: Run, info: InvocationInfo) -> bool:
    """Whether an answer was sent before the questions that wait were asked, and so cannot be meant for them."""
    asked_at = [each["at"] for each in _waiting(run).values()]
    return info.answer is not None and bool(asked_at) and info.started_at < min(asked_at)


def apply_approvals(run: Run) -> None:
    """At the first step of a resume, since a top-up also pays for the calls that its node makes again."""
    with run.lock:
        for key, question in list(run.stored.questions.items()):
            if question.get("decision", {}).get("type") in ("approve", "edit"):
                run.stored.questions[key] = _approve(run, question)
        run.stored.has_new_answers.value = None


def _approve(run: Run, question: Question) -> Question:
    approved = Question(waived=question["waived"], args=question["args"])
    decision = question["decision"]
    edited = decision["edited_action"]["args"] if decision["type"] == "edit" else None
    if question["shortfall"] is not None:
        unit, amount = question["shortfall"]
        run.counters[f"added {unit}"] += amount if edited is None else to_units(unit, _parse_amount(edited))
        return approved
    if edited is not None:
        approved["args"] = edited
    # Edited arguments must pass the check that refused the first ones, unless that only asked for a person.
    if question["guard"] and (edited is None or question["fault"]["code"] == APPROVAL_NEEDED):
        approved["waived"] = [*question["waived"], question["guard"]]
    return approved


def _waiting(run: Run) -> dict[str, Question]:
    questions = list(run.stored.questions.items())
    return {key: each for key, each in questions if each.get("shown") and "decision" not in each}


def parse_decision(answer: Any, request: Mapping[str, Any]) -> dict[str, Any]:
    name = request["action_requests"][0]["name"]
    allowed = request["review_configs"][0]["allowed_decisions"]

    def invalid(problem: str) -> ProtocolError:
        return ProtocolError(f"The answer about {name} was not taken, and the run still waits: {problem}.")

    match to_jsonable(answer):
        case {"decisions": [dict(decision)]} if decision.get("type") in allowed:
            pass
        case _:
            raise invalid(
                f'resume with {{"decisions": [{{"type": ...}}]}}, one decision of {", ".join(allowed)}'
            )
    match decision:
        case {"type": "edit", "edited_action": {"args": dict(args), **rest}} if (
            rest.get("name", name) == name
        ):
            if name == TOP_UP and not 0 < _parse_amount(args) <= 10**12:
                raise invalid('an edit needs "args": {"amount": ...} with a number above 0')
        case {"type": "edit"}:
            raise invalid(f'an edit needs "edited_action": {{"name": "{name}", "args": {{...}}}}')
        case {"type": "respond"} if not isinstance(decision.get("message"), str):
            raise invalid('"respond" needs a "message"')
    return decision


def _parse_amount(args: Mapping[str, Any]) -> Decimal:
    try:
        amount = Decimal(str(args.get("amount")).removeprefix("$"))
    except InvalidOperation:
        return Decimal(0)
    return amount if amount.is_finite() else Decimal(0)


# The list that `governor approvals` shows. These block on the store.


def publish(run: Run) -> None:
    if not run.stored.questions:
        return
    listed = [
        {"run": run.id, "task": run.task, "thread": run.thread, "interrupt": each["id"]}
        | {"step": each["step"], "since": each["at"], **each["request"]["action_requests"][0]}
        | {"args": mask_content(each["request"]["action_requests"][0]["args"], run.protocol.denied_content)}
        | {"decisions": each["request"]["review_configs"][0]["allowed_decisions"]}
        | ({"resume_code": each["resume_code"]} if "resume_code" in each else {})
        for each in _waiting(run).values()
    ]
    questions = json.dumps(listed).encode() if listed else None
    run.engine.store.put(make_key("waiting", run.id), {"questions": questions}, run.stored.ttl)


def withdraw(store: Store, run_id: str) -> bool:
    """Remove a run's questions from the list, and return whether it had any."""
    had_any = store.get(make_key("waiting", run_id), "questions") is not None
    store.drop(make_key("waiting", run_id))
    return had_any


def pending_approvals(store: Store) -> list[dict[str, Any]]:
    """Every question that waits, the oldest first."""
    listed = (store.get(name, "questions") for name in store.spaces(make_key("waiting")[:-1]))
    found = [question for each in listed for question in json.loads(each or b"[]")]
    return sorted(found, key=lambda question: question["since"])


def resume_code(question: Mapping[str, Any]) -> list[str]:
    """Python that approves the question. It resumes by interrupt id, since a thread may have several."""
    if "resume_code" in question:
        return list(question["resume_code"])
    answer = "answer = {'decisions': [{'type': 'approve'}]}"
    answers = f"{{{question['interrupt']!r}: answer}}"
    if question["thread"] is None:
        return [answer, f"gov.execute(dot, operations, inputs, resume={question['run']!r}, answer={answers})"]
    config = {"configurable": {"thread_id": question["thread"]}}
    resume = [f"resume = Command(resume={answers})", f"agent.invoke(resume, {config!r})"]
    return ["from langgraph.types import Command", answer, *resume]
