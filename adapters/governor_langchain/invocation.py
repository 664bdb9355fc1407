"""What a config and an input say about the invocation that they start or belong to."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, Send

from governor.adapter import (
    SCOPES,
    Driver,
    InvocationHandle,
    InvocationInfo,
    Passage,
    PassageRole,
    Runtime,
    Scope,
    ThreadPast,
)
from governor.util import typed_json
from governor.util.serialization import fix_surrogates, is_json, maybe_parse_json, to_jsonable
from governor_langchain.callbacks.base import GovernorHandler
from governor_langchain.compat.task import NO_TASK, GraphTask, ambient_config
from governor_langchain.control_flow import questions_in
from governor_langchain.edits import CallEdit, latest_calls, without_edits
from governor_langchain.history import Seen, histories_in, is_history, read_new
from governor_langchain.state import fields_of
from governor_langchain.thread_past import read_past

NO_SCOPE = Scope()
RESPONSE_KEY = "structured_response"

typed_json.register("Send", Send, lambda send: [send.node, send.arg])


def scope_of(runtime: Runtime, config: RunnableConfig) -> Scope:
    """From the context or, in a thread that was given only the config, from its callbacks."""
    if (scope := SCOPES.get().get(runtime)) is not None:
        return scope
    callbacks: Any = config.get("callbacks") or ()
    for handler in reversed(getattr(callbacks, "handlers", callbacks)):  # the innermost first
        if isinstance(handler, GovernorHandler) and runtime in handler.scopes:
            return handler.scopes[runtime]
    return NO_SCOPE


def thread_of(config: RunnableConfig) -> str | None:
    thread = (config.get("configurable") or {}).get("thread_id")
    return None if thread is None else fix_surrogates(str(thread))


@dataclass
class LangChainInvocation(InvocationInfo):
    from_user: bool = True
    """False for a lone tool call, a lone model call or a plan, whose input is not a user's words."""
    last_task: GraphTask = NO_TASK
    """That of the top-level node that was last started or refused."""
    first_superstep: int | None = None
    checkpointer: Any = None
    known_tools: Collection[str] = ()
    """In an unwrapped graph, all the governed tools."""
    closers: list[Any] = field(default_factory=list)
    """In an unwrapped graph, the node calls that have met a stop. The first closes the conversation."""
    seen_messages: Seen = field(default_factory=dict)
    has_read_input: bool = False
    edits: list[CallEdit] = field(default_factory=list)
    """Those in `answer` that have yet to be compared with what the model wrote."""
    closed_agents: set[str] = field(default_factory=set)
    """The namespaces of the unwrapped agents with structured output that have been given a last reply."""
    earlier_response: Any = None
    """The `structured_response` that an earlier turn left on the thread."""

    @classmethod
    def of(cls, config: RunnableConfig, operation: str, name: str, **known: Any) -> Self:
        labels = (config.get("configurable") or {}).get("governor_labels")
        return cls(operation, name, labels=labels, config=config, thread=thread_of(config), **known)

    def questions_in(self, error: BaseException) -> Mapping[str, Any] | None:
        return questions_in(error)

    def user_input(self) -> Iterator[Any]:
        """All that the caller put into the graph or resumed it with, except edits. Of messages, only the user's."""
        yield from (to_jsonable(value) for key, value in self._given().items() if not is_history(key, value))
        for history in histories_in(self._given()):
            passages = read_new(history, {}, "user")
            yield from (maybe_parse_json(each.content) for each in passages if each.role == "user")
        if self.answer is not None:
            yield without_edits(to_jsonable(self.answer), self.edits)

    def new_passages(self, states: Sequence[Any], step_name: str) -> Iterator[Passage]:
        """Those in a step's states that no earlier step was given. The first step also gets those of the input."""
        yield from self._edit_passages(states, step_name)
        human: PassageRole = "message"
        if not self.has_read_input:
            self.has_read_input, human, states = True, "inherited", [self._given(), *states]
            # Beside the conversation, the caller may pass in earlier replies for the agent to work from.
            for key, value in self._given().items():
                if key != "messages" and is_history(key, value):
                    yield Passage("message", to_jsonable(value))
        for state in states:
            for history in histories_in(state):
                yield from read_new(history, self.seen_messages, human)

    def _edit_passages(self, states: Sequence[Any], step_name: str) -> Iterator[Passage]:
        """The edited call may be a subagent's, so each edit waits for a step whose state has that call."""
        calls = latest_calls(states) if self.edits else []
        names = {None, step_name, *(each["name"] for each in calls)}
        for edit in [each for each in self.edits if calls and each.tool in names]:
            self.edits.remove(edit)
            yield Passage("edit", edit.args, edit.tool, [each["args"] for each in calls])

    def _given(self) -> dict[str, Any]:
        given = self.input.update if isinstance(self.input, Command) else self.input
        return dict(fields_of(given) or {"": given}) if self.from_user else {}

    def on_first_step(self, invocation: InvocationHandle, call: Any) -> None:
        if not (task := self._task_of(call)):
            return
        self.first_superstep = task.superstep
        if RESPONSE_KEY not in (fields_of(self.input) or ()):
            self.earlier_response = task.last_value(RESPONSE_KEY)
        if invocation.used_single_answer:
            invocation.answered_at = task.superstep
        # The checkpoint keeps the answer, and offers it again if this superstep is run again with no input.
        if invocation.used_single_answer or (self.input is None and invocation.answered_at == task.superstep):
            task.consume_resume()
        if invocation.resumable and not self.resuming and not task.graph and task.superstep <= 1:
            invocation.reset_thread()

    async def thread_past(self, before: float, driver: Driver) -> ThreadPast | None:
        thread_id = self.config["configurable"]["thread_id"]
        return await read_past(
            self.checkpointer,
            thread_id,
            before,
            driver,
            tools=frozenset(self.tools or self.known_tools),
            governed=self.repairs_history and not self.namespace,
            mid_turn=self.resuming or bool(self.namespace),
        )

    def replay_input(self, invocation: InvocationHandle, call: Any) -> dict[str, Any]:
        task, given = self._task_of(call), self.input
        if self.resuming:
            return {"resume": given.resume if isinstance(given, Command) else None}
        if invocation.resumable and not task.graph and task.superstep > 1:
            start = {"state": task.state()}  # which has the thread's past
        elif not task.graph and task.superstep == 1 and isinstance(given, dict) and "messages" in given:
            with_ids = task.state().get("messages", given["messages"])
            start = {"input": {**given, "messages": with_ids}}
        else:
            start = {"input": given}
        settings = {key: value for key, value in task.user_settings().items() if is_json(value)}
        return {**start, "context": task.context, "configurable": settings}

    def _task_of(self, call: Any) -> GraphTask:
        if self.durable:
            return NO_TASK
        return call.task if hasattr(call, "task") else GraphTask(ambient_config())
