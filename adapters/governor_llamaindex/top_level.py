"""A workflow that no governed step is around. It is the one that pauses for a person, and is resumed."""

import asyncio
from collections.abc import Callable
from typing import Any

from llama_index.core.agent.workflow.workflow_events import AgentWorkflowStartEvent, ToolCall
from workflows import Context, Workflow
from workflows.events import Event, HumanResponseEvent, InputRequiredEvent, StartEvent

from governor.adapter import InvocationHandle, Outcome, Runtime, Scope
from governor.errors import ProtocolError, ResumeConflict
from governor.util.serialization import to_jsonable
from governor_llamaindex import agents, approvals, compat, memory
from governor_llamaindex.base import WorkflowPause
from governor_llamaindex.events import event_data, start_messages
from governor_llamaindex.execution import WorkflowExecution
from governor_llamaindex.messages import role_of
from governor_llamaindex.step_call import WorkflowRunState, WorkflowStepCall
from governor_llamaindex.turn import WorkflowInvocation, WorkflowTurn, position_for

_POLL_SECONDS = 0.001
_SUPERSEDED = "New input came while this turn was waiting for a person, so check what has been done."


class TopLevelExecution(WorkflowExecution):
    def __init__(self, runtime: Runtime, workflow: Workflow, ctx: Context, scope: Scope, start: Any) -> None:
        """`start` is its start event, or the keywords for one."""
        super().__init__(runtime, workflow)
        saved, self._resuming = compat.saved_in(ctx) or {}, ctx.is_running
        self._has_position, self._memory = bool(saved), saved.get("memory")
        self._steps = compat.steps_of(workflow)
        self._invocation: InvocationHandle | None = None
        self._last_reply: Event | None = None
        self._asked: set[str] = set()
        self._answered: set[str] = set()
        self._given_memory = start.get("memory") if self.is_agent else None
        is_copy = not (self._resuming or compat.has_run(ctx))
        position = position_for(
            saved.get("position"), self._given_memory, new_branch=is_copy, resuming=self._resuming
        )
        info = WorkflowInvocation(
            "invoke_agent" if self.is_agent else "invoke_workflow",
            (getattr(workflow, "name", None) if self.is_agent else None) or type(workflow).__name__,
            input=to_jsonable(event_data(start)),
            resuming=self._resuming,
            repairs_history=True,
            tools=self.tools,
            nodes=self._steps.keys(),
            given=[] if self._resuming else _user_input(start),
        )
        self._turn = WorkflowTurn(runtime, scope, info, position)
        self.state = WorkflowRunState(position.turn, self.tools, self.is_agent, is_nested=False)
        self.state.reads_history = not self._resuming
        self.state.history_is_known = position.last_turn is not None

    def attach(self, context: compat.RunningContext) -> None:
        super().attach(context)
        self._context, waiting = context, self._turn.questions
        if self._resuming:
            asked = (approvals.question_of(waiter) for waiter in context.waiters())
            waiting.update(dict.fromkeys(filter(None, asked)))
            self._asked.update(waiting)
        has_own_step = any(HumanResponseEvent in config.accepted_events for _, config in self._steps.values())
        router = approvals.AnswerRouter(context, waiting, restored=self._resuming, has_own_step=has_own_step)
        context.intercept_events(router.send_event)
        context.save_with(self._dump)

    def _dump(self, stored_keys: set[str]) -> dict[str, Any]:
        """What is saved with the context. The keys are stored data."""
        lacks_memory = self._turn.waits and memory.KEY not in stored_keys
        return {"position": self._turn.dump(), "memory": self._memory if lacks_memory else None}

    async def _take_step(self, make_call: Callable[[], WorkflowStepCall], name: str) -> Any:
        item, answers = compat.WorkItem(), dict[str, Any]()
        await self._wait_for_sender(name, item.event)
        self._note_own_answer(item.event)
        for waiter in item.waiters:
            if (question := approvals.question_of(waiter)) is None:
                self._note_own_answer(waiter.received)
            elif question not in self._asked or question in self._answered:
                return (
                    None  # New input has replaced its turn, or a restored context has started the step twice.
                )
            elif waiter.received is None or waiter.received.get("id") != question:
                raise approvals.ask(item, question, None)
            else:
                answers[question] = approvals.answer_in(waiter.received)
        self._answered.update(answers)
        try:
            outcome = await self._step_in_turn(make_call, answers)
        except (ProtocolError, ResumeConflict) as error:
            return self._fail(name, error)
        approvals.remove_waiters(item, step_returns=outcome.error is None)
        if isinstance(outcome.error, WorkflowPause) or _asks_person(outcome):
            if self.is_agent:
                self._memory = await memory.dump_memory(Context.get_step_context()) or self._memory
            await self._turn.pause()
        if isinstance(outcome.error, WorkflowPause):
            raise approvals.ask(item, *next(iter(outcome.error.questions.items())))
        return outcome.unwrap()

    async def _wait_for_sender(self, name: str, event: Event) -> None:
        """A context that was saved before the step that sends an agent's tool calls had ended would send them again."""
        if self.is_agent and name == "parse_agent_output":
            self._last_reply = event
        elif isinstance(event, ToolCall) and self._last_reply is not None and self.runtime.has_protocol:
            while not self._context.has_result_for(self._last_reply):
                await asyncio.sleep(_POLL_SECONDS)

    def _note_own_answer(self, event: Event | None) -> None:
        if isinstance(event, HumanResponseEvent):
            self._turn.awaits_person = False
            self._turn.user_input.append(to_jsonable(event_data(event)))

    async def _step_in_turn(
        self, make_call: Callable[[], WorkflowStepCall], answers: dict[str, Any]
    ) -> Outcome:
        if answers and self._resuming and not self._has_position:
            raise ProtocolError(
                "This context has a question of Governor's, but not the run that asked it. "
                "Restore it from all that handler.ctx.to_dict() returned."
            )
        async with self._turn.step(answers) as invocation:
            if invocation is not self._invocation:
                self._invocation = invocation
                self.state.tries.clear()
            try:
                with invocation.activate():
                    outcome = Outcome(
                        await self._govern(await self._prepared(make_call(), invocation), invocation)
                    )
            except (ProtocolError, ResumeConflict):
                raise
            except WorkflowPause as pause:
                outcome = Outcome(error=pause)
                self._turn.questions.update(pause.questions)
                self._asked.update(pause.questions)
            except Exception as error:
                outcome = Outcome(error=error)
            self._turn.awaits_person |= _asks_person(outcome)
            return outcome

    async def _prepared(self, call: WorkflowStepCall, invocation: InvocationHandle) -> WorkflowStepCall:
        if self._memory is not None and not isinstance(call.item.event, ToolCall):
            await memory.restore_memory(self.runtime, call.context, self._memory, self._given_memory)
        if invocation.superseded and self.is_agent and isinstance(call.item.event, StartEvent):
            run = invocation.run
            await agents.close_conversation(self.workflow, call.context, run, "APPROVAL_DENIED", _SUPERSEDED)
        return call

    async def _end(self, outcome: Outcome) -> Outcome:
        return await self._turn.end(outcome)


def _asks_person(outcome: Outcome) -> bool:
    """Whether a step has asked a question of the application's own."""
    if isinstance(outcome.error, compat.WaitingForEvent):
        return issubclass(compat.awaited_type(outcome.error), HumanResponseEvent)
    return isinstance(outcome.value, InputRequiredEvent)


def _user_input(start: Any) -> list[Any]:
    if isinstance(start, AgentWorkflowStartEvent):
        return [each.content for each in start_messages(start) if role_of(each) == "human"]
    return [to_jsonable(event_data(start))]
