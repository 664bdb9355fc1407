"""Governor's questions as LlamaIndex's `InputRequiredEvent`, and a `HumanResponseEvent` as the answer."""

import asyncio
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from workflows.events import Event, HumanResponseEvent, InputRequiredEvent

from governor.errors import ProtocolError
from governor_llamaindex.compat import RunningContext, Waiter, WorkItem

_WAITER_PREFIX = "governor "
_QUESTION_ID = re.compile("[0-9a-f]{32}")
_YES = ("yes", "y", "approve")
_NO = ("no", "n", "reject", "")
_POLL_SECONDS = 0.005


def question_of(waiter: Waiter) -> str | None:
    """The id of the question that it is for, if that is one of Governor's."""
    is_question = waiter.id.startswith(_WAITER_PREFIX) and waiter.event_type is HumanResponseEvent
    return waiter.id.removeprefix(_WAITER_PREFIX) if is_question else None


def ask(item: WorkItem, question: str, request: Mapping[str, Any] | None) -> Exception:
    """The exception that suspends a step until `question` is answered. With `request`, the caller is asked."""
    event = None
    if request is not None:
        action = request["action_requests"][0]
        call = f"{action['name']} {json.dumps(action['args'], ensure_ascii=False)}"
        prefix = f"{action['description']}\n{call}\nApprove? (yes/no) "
        event = InputRequiredEvent(**{"prefix": prefix, "id": question, **request})
    return item.wait(_WAITER_PREFIX + question, HumanResponseEvent, event, id=question)


def remove_waiters(item: WorkItem, *, step_returns: bool) -> None:
    """The step has run with the answers to its earlier questions."""
    for waiter in item.waiters:
        if waiter.id.startswith(_WAITER_PREFIX):
            item.remove_waiter(waiter.id, step_returns=step_returns)


def answer_in(event: Event) -> Any:
    """In the core's form. Text that is not a yes rejects the call, and is passed on to the model."""
    if (decisions := getattr(event, "decisions", None)) is not None:
        return {"decisions": decisions}
    response = getattr(event, "response", None)
    if not isinstance(response, str | bool):
        return response
    word = response.strip(" \t\n.!").lower() if isinstance(response, str) else "yes" if response else "no"
    comment = {} if word in _NO else {"message": response}
    return {"decisions": [{"type": "approve"} if word in _YES else {"type": "reject", **comment}]}


class AnswerRouter:
    """Passes each answer that the caller sends to the one step that waits for it, when that step is ready.

    A restored context's waiters take any event until their steps have run again, and would lose or share it.
    """

    def __init__(
        self,
        context: RunningContext,
        waiting: Collection[str],
        *,
        restored: bool,
        has_own_step: bool,
    ) -> None:
        """`has_own_step`: one of the workflow's steps takes a `HumanResponseEvent`."""
        self._context, self._waiting = context, waiting
        self._restored, self._has_own_step = restored, has_own_step
        self._answered: set[str] = set()

    def send_event(self, message: Event, step: str | None = None) -> None:
        """Raises `ProtocolError` for an answer with no id, if several questions wait."""
        if (question := self._question_for(message)) is None:
            self._context.send_event(message, step)
        elif question not in self._answered:
            self._answered.add(question)
            self._context.start_task(self._deliver(question, message, step))

    def _question_for(self, event: Event) -> str | None:
        if not isinstance(event, HumanResponseEvent):
            return None
        waiting = self._waiting
        if isinstance(given := getattr(event, "id", None), str):
            # The context may have been saved before this question's step was suspended.
            return given if given in waiting or (self._restored and _QUESTION_ID.fullmatch(given)) else None
        unanswered = [each for each in waiting if each not in self._answered]
        if not unanswered or (not hasattr(event, "decisions") and self._application_waits_for(event)):
            return None
        if len(unanswered) > 1:
            raise ProtocolError(
                f"{len(unanswered)} questions wait, so this answer was not taken. "
                "Give each answer the id of its InputRequiredEvent: HumanResponseEvent(id=event.id, ...)."
            )
        return unanswered[0]

    def _application_waits_for(self, event: Event) -> bool:
        own = (each for each in self._context.waiters() if question_of(each) is None and not each.received)
        return self._has_own_step or any(isinstance(event, each.event_type) for each in own)

    async def _deliver(self, question: str, event: Event, step: str | None) -> None:
        context = self._context
        while context.is_running:
            asked = {key: each for each in context.waiters() if (key := question_of(each))}
            busy = context.busy_items()
            if question not in asked:
                if context.has_started and not busy:
                    context.send_event(event, step)  # It is for the application after all.
                    return
            elif asked[question].work_item not in busy and all(each.is_filtered for each in asked.values()):
                context.send_event(HumanResponseEvent(**{"id": question, "response": answer_in(event)}), None)
                return
            await asyncio.sleep(_POLL_SECONDS)
