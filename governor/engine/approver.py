"""Puts a question to the application's `approver`, where nothing can pause."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

from governor.engine import approvals
from governor.engine.attempt import Attempt
from governor.errors import ProtocolError
from governor.events import ApprovalRequest
from governor.telemetry.logs import log
from governor.util.callbacks import call_async, call_sync
from governor.util.drivers import SYNC
from governor.util.serialization import to_jsonable

_NO_ANSWER = {"type": "reject", "unanswered": True}


async def ask_approver(attempt: Attempt, key: str) -> None:
    """Store the decision on the question under `key`, as a resume would. Anything but a decision is a refusal."""
    run = attempt.run
    question = run.stored.questions[key]
    with run.waiting():
        decision = await _decision(attempt, question["request"])
    with run.lock:
        run.stored.questions[key] = {**question, "decision": decision}
        approvals.apply_approvals(run)


async def _decision(attempt: Attempt, shown: Mapping[str, Any]) -> dict[str, Any]:
    run, (action,), (review,) = attempt.run, shown["action_requests"], shown["review_configs"]
    request = ApprovalRequest(
        name=action["name"],
        args=to_jsonable(action["args"]),
        description=action["description"],
        decisions=tuple(review["allowed_decisions"]),
        run_id=run.id,
        labels=dict(run.labels),
    )
    approver = cast(Callable[..., Any], run.engine.approver)
    work = functools.partial(approver, request)
    try:
        if attempt.driver is SYNC:
            answer = call_sync(work, attempt.invocation.loop)
        else:
            answer = await call_async(work, is_async=inspect.iscoroutinefunction(approver))
    except Exception as error:
        if attempt.call.control_flow_status(error) is not None:
            raise
        log.exception("The approver raised, so %s was refused.", request.name)
        return _NO_ANSWER
    if isinstance(answer, bool):
        return {"type": "approve" if answer else "reject"}
    try:
        is_listed = isinstance(answer, Mapping) and "decisions" in answer
        return approvals.parse_decision(answer if is_listed else {"decisions": [answer]}, shown)
    except ProtocolError:
        log.error(
            "The approver's answer is no decision on %s, so that was refused. It must return True, False, "
            'or a whole decision such as {"type": "reject", "message": ...}, of the type %s.',
            request.name,
            " or ".join(request.decisions),
        )
        return _NO_ANSWER
