"""Pauses a call with a question to a person, and applies their decision when the call is made again."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from governor.adapter.calls import NOTHING
from governor.contracts import Arguments
from governor.contracts.argument_edits import ArgumentEdit
from governor.detectors.scanner import mask_content
from governor.engine import grounding
from governor.engine.approvals import APPROVAL_NEEDED, TOP_UP
from governor.engine.attempt import Attempt
from governor.engine.guards.call_limits import count_rejection
from governor.engine.policy_provider import NO_CHECKPOINTER
from governor.engine.recovery.retry import Retry
from governor.engine.state import Question
from governor.errors import ProtocolError
from governor.failures.fault import Fault
from governor.records import Failure
from governor.util.drivers import Outcome
from governor.util.serialization import to_jsonable
from governor.util.units import from_units

_NOT_APPROVABLE = ("RUN_TIMEOUT", "PRICE_UNKNOWN", "LABEL_MISSING", "STORE_UNAVAILABLE")


def person_can_resolve(attempt: Attempt, fault: Fault) -> bool:
    if fault.declined or fault.code in _NOT_APPROVABLE or must_refuse_unasked(attempt):
        return False
    return fault.shortfall is not None or not fault.code.startswith("BUDGET_EXCEEDED")


def must_refuse_unasked(attempt: Attempt) -> bool:
    """Whether a person is needed where nobody can be asked. For a graph under a fixed protocol, `ask` raises."""
    run, call = attempt.run, attempt.call
    if run.sandboxed or _can_pause(attempt):
        return False
    if run.engine.approver is not None:
        is_with_its_caller = call.observed and (attempt.executed or attempt.request is not None)
        return is_with_its_caller or not call.repeatable
    if run.engine.policies.live and not call.is_function:
        run.engine.policies.report_cannot_pause(call.name)
    return run.engine.policies.live or call.is_function


def _can_pause(attempt: Attempt) -> bool:
    inside_unpausable = any(each.id in attempt.run.unpausable_steps for each in attempt.ancestors)
    return attempt.invocation.resumable and not inside_unpausable


def unasked_fault(attempt: Attempt, fault: Fault) -> Fault:
    lack = (
        "there is no approver"
        if attempt.call.is_function
        else "the graph has no checkpointer or no thread_id"
    )
    why = f"Nobody can be asked, as {lack}, so it did not run"
    return Fault("APPROVAL_DENIED", f"{fault.message} {why}", declined=True)


def ask(attempt: Attempt, key: str | None, fault: Fault, failure: Failure | None = None) -> Outcome | Retry:
    call, run = attempt.call, attempt.run
    if (sandbox := attempt.invocation.sandbox) is not None:
        sandbox.stop(run, attempt.id, f"{(failure or fault).message.rstrip('.')}. A replay asks nobody")
        return Outcome(error=call.stop_error(attempt))
    asks_approver = run.engine.approver is not None and not _can_pause(attempt)
    if not (attempt.invocation.resumable or asks_approver) or key is None:
        advice = (
            call.how_to_pause and f"{call.name} needs a person, and nothing can pause. {call.how_to_pause}"
        )
        return Outcome(error=ProtocolError(advice or NO_CHECKPOINTER.format(what=call.name)))
    why = f"{failure.code}: {failure.message}" if failure else fault.message
    name, args, decisions = call.name, {}, ["approve", "reject"]
    if fault.shortfall is not None:
        unit, amount = fault.shortfall
        name, decisions = TOP_UP, ["approve", "edit", "reject"]
        args = {"amount": amount if unit == "tokens" else float(from_units(unit, amount))}
        why += f" Approve to add this amount of {'USD' if unit == 'usd' else unit} to the run's budget."
    elif call.kind == "tool":
        args = mask_content(to_jsonable(call.args) or {}, attempt.policy.constraints.deny_content)
        decisions = decisions if call.observed else ["approve", "edit", "reject", "respond"]
    elif call.kind == "model" and not call.observed:
        decisions.append("respond")
    earlier = run.stored.questions.get(key) or Question(waived=[], args=None)
    if call.arguments is not None:
        _save_arguments(attempt, key, call.arguments, earlier["args"])
    question = run.stored.questions[key] = Question(
        id=hashlib.sha256(f"{run.id} {attempt.id} {key}".encode()).hexdigest()[:32],
        step=attempt.id,
        at=attempt.timer.started,
        fault={"code": fault.code, "message": (failure or fault).message, "transited": fault.transitioned},
        guard=fault.guard,
        shortfall=fault.shortfall,
        request={
            "action_requests": [{"name": name, "args": args, "description": why}],
            "review_configs": [{"action_name": name, "allowed_decisions": decisions}],
        },
        waived=earlier["waived"],
        args=earlier["args"],
    )
    if code := attempt.invocation.info.resume_code(question["id"]):
        run.stored.questions[key] = {**question, "resume_code": code}
    if not attempt.executed:
        attempt.set_status("interrupted")
    if asks_approver:
        return Retry(question=key)
    return Outcome(error=call.pause_error({question["id"]: question["request"]}))


def apply_decision(attempt: Attempt, key: str) -> Sequence[str] | None:
    """The guards that a person has waived for this call, or `None` if their decision ends the attempt."""
    run, call = attempt.run, attempt.call
    if (question := run.stored.questions.get(key)) is None:
        return ()
    decision = question.get("decision")
    if run.protocol.checks_grounding:
        _ground_answer(attempt, key, question)
    if not _restore_arguments(attempt, key, question["args"]) and "request" not in question:
        # These are not the arguments that were approved, so the rules apply to them afresh.
        question = run.stored.questions[key] = Question(waived=[], args=question["args"])
    if "request" not in question:
        return question["waived"]
    if decision is None:
        attempt.set_error(call.pause_error({question["id"]: question["request"]}))
    elif decision["type"] == "respond" and (result := call.result_of(decision["message"])) is not NOTHING:
        attempt.set_result(result, "answered")
    else:
        attempt.set_status("refused", _rejection_fault(call.name, question, decision))
        # A node that is resumed makes the call again.
        if question["fault"]["code"] == APPROVAL_NEEDED and not decision.get("counted"):
            run.stored.questions[key] = {**question, "decision": {**decision, "counted": True}}
            count_rejection(attempt)
    return None


def _ground_answer(attempt: Attempt, key: str, question: Question) -> None:
    attempt.invocation.add_user_input(question.get("decision", {}).get("message"))
    if question["args"] is not None:
        saved = attempt.run.stored.shown_arguments.get(key) or {}
        grounding.add_edit(attempt.invocation, [attempt.call.sent_args, saved.get("args")], question["args"])


def _restore_arguments(attempt: Attempt, key: str, edit: dict[str, Any] | None) -> bool:
    """Give the call the arguments that the person saw, with their edit. Returns false if that is not possible."""
    call, saved = attempt.call, attempt.run.stored.shown_arguments.get(key)
    if edit is not None and (saved is None or saved["edit"] is not None):
        attempt.set_args(edit if saved is None else saved["sent"])
    if saved is None or (parser := call.argument_parser()) is None:
        return True
    call.use_arguments(shown := Arguments.load(parser, call.sent_args, saved))
    if edit is None or edit == saved["edit"]:
        return bool(to_jsonable(call.args) == saved["args"])
    change = ArgumentEdit(shown.view, shown.sent, saved["args"], edit)
    attempt.set_args(change.input)
    call.use_arguments(
        edited := Arguments(call.argument_parser() or parser, call.sent_args, change.unchanged)
    )
    _save_arguments(attempt, key, edited, edit)
    return edited.error is not None or edited.matches(change.unchanged)


def _save_arguments(attempt: Attempt, key: str, arguments: Arguments, edit: dict[str, Any] | None) -> None:
    sent = None if edit is None else to_jsonable(arguments.sent)
    attempt.run.stored.shown_arguments[key] = {**arguments.dump(), "edit": edit, "sent": sent}


def with_reviewer_note(attempt: Attempt) -> Any:
    """A good result. After an edit, the model must not believe that its own arguments ran."""
    if "edited" not in attempt.marks:
        return attempt.result
    args = json.dumps(to_jsonable(attempt.call.args), ensure_ascii=False)
    return attempt.call.with_note(attempt.result, f"A person changed the arguments to {args}.")


def _rejection_fault(name: str, question: Question, decision: Mapping[str, Any]) -> Fault:
    cause, comment = question["fault"], decision.get("message") or ""
    if decision.get("unanswered"):
        code = "APPROVAL_DENIED" if cause["code"] == APPROVAL_NEEDED else cause["code"]
        message = f"{cause['message']} The approver gave no decision"
        return Fault(code, message, transitioned=cause["transited"], declined=True)
    if cause["code"] == APPROVAL_NEEDED:
        message = f"A person rejected this call to {name}, so it did not run. Do not make it again"
        return Fault(
            "APPROVAL_DENIED", f"{message}. They said" if comment else message, comment, declined=True
        )
    message = f"{cause['message']} A person declined to go on"
    return Fault(cause["code"], message, comment, transitioned=cause["transited"], declined=True)
