"""A workflow's step, translated for the pipeline."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llama_index.core.agent.workflow.workflow_events import AgentInput, ToolCall
from workflows import Context
from workflows.decorators import StepConfig
from workflows.events import Event

from governor.adapter import NOTHING, Passage, RequestedCall, Runtime, StepHandle, Upstream
from governor.records import Kind
from governor.util.serialization import is_json
from governor_llamaindex.base import LlamaIndexCall
from governor_llamaindex.compat import WorkItem
from governor_llamaindex.events import event_data, event_from, events_in, input_data
from governor_llamaindex.messages import passages_of

_CLOSE_HISTORY = ("init_run", "parse_agent_output", "call_tool", "aggregate_tool_results")
"""An agent's steps that only record a message or answer a tool call."""


@dataclass
class WorkflowRunState:
    """What the steps of one `workflow.run()` share."""

    id: str
    tools: Mapping[str, Any]
    is_agent: bool
    is_nested: bool
    reads_history: bool = False
    """Its agent has yet to load the earlier conversation."""
    history_is_known: bool = False
    """That conversation was governed on the same thread."""
    requested: list[RequestedCall] = field(default_factory=list)
    """The tool calls of the last reply that a hand-written step got, and that have not been made."""
    tries: Counter[str] = field(default_factory=Counter)
    """By work item, how often its step has started in this invocation."""
    running: dict["WorkflowStepCall", str] = field(default_factory=dict)
    _sources: dict[int, tuple[Event, str]] = field(default_factory=dict)

    def add_events(self, step: str, events: Iterable[Event]) -> None:
        self._sources.update({id(each): (each, step) for each in events})

    def sources_of(self, events: Iterable[Event]) -> list[str]:
        """The steps that emitted them. One that is sent can arrive before its sender has ended."""
        for call, step in self.running.items():
            self.add_events(step, call.item.sent)
        return [self._sources[id(each)][1] for each in events if id(each) in self._sources]


class WorkflowStepCall(LlamaIndexCall):
    kind: Kind = "node"
    in_workflow = True
    reply: str | None = None
    """For an agent's `call_tool`, a name for the reply that requested the call."""

    def __init__(
        self,
        runtime: Runtime,
        workflow_run: WorkflowRunState,
        name: str,
        config: StepConfig,
        body: Callable[..., Any],
        arguments: dict[str, Any],
    ) -> None:
        super().__init__(runtime, None)
        self.workflow_run, self.name, self.item = workflow_run, name, WorkItem()
        self.context: Context = Context.get_step_context()
        self._config, self._body, self._arguments = config, body, arguments
        self.args, self.is_agent_step = input_data(arguments), workflow_run.is_agent
        self.unmade_call = self.item.event if isinstance(self.item.event, ToolCall) else None
        self._upstream, self._emitted = Upstream(), list[Event]()
        # A nested workflow starts afresh on a resume, so its calls go by the step around it.
        if not workflow_run.is_nested:
            self.namespace = f"{workflow_run.id} {self.item.id}"
            self.closes_history = self.is_agent_step and name in _CLOSE_HISTORY
        workflow_run.tries[self.item.id] += 1
        self._try = workflow_run.tries[self.item.id]

    def run(self) -> Any:
        raise NotImplementedError("a workflow runs on an event loop")

    async def arun(self) -> Any:
        if inspect.iscoroutinefunction(self._body):
            result = await self._body(**self._arguments)
        else:
            result = await asyncio.to_thread(self._body, **self._arguments)
        self._emitted = events_in([result])
        return result

    def node_attempt(self) -> int:
        return self.outer.node_attempt() if self.workflow_run.is_nested else self._try

    def may_be_retried(self) -> bool:
        return self._config.retry_policy is not None or self.outer.may_be_retried()

    # Where its data came from

    def on_start(self, step: StepHandle) -> Upstream:
        self._upstream = Upstream(self.workflow_run.sources_of(events_in(self._arguments.values())))
        self.workflow_run.running[self] = step.id
        return self._upstream

    def on_end(self, step: StepHandle) -> None:
        shared = self.workflow_run
        self._upstream.data = [*self._upstream.data, *shared.sources_of(self.item.collected)]
        shared.add_events(step.id, self._emitted)
        shared.running.pop(self, None)

    def batch(self) -> str | None:
        return self.reply or self.outer.batch()

    def take_call_id(self, name: str, args: Mapping[str, Any]) -> str | None:
        """The id under which a model asked for this call, which is being made inside the step."""
        if isinstance(event := self.item.event, ToolCall) and event.tool_name == name:
            self.unmade_call = None
            return event.tool_id
        requested = self.workflow_run.requested
        for each in requested:
            if (
                each.name == name
                and isinstance(each.args, dict)
                and list(each.args.values()) == [*args.values()]
            ):
                requested.remove(each)
                return each.id or name
        return None

    def new_passages(self, step: StepHandle, prompt: Any) -> Iterable[Passage]:
        shared, event = self.workflow_run, self.item.event
        if not (shared.reads_history and isinstance(event, AgentInput)):
            return ()
        shared.reads_history = False
        return passages_of(event.input, 0, "inherited", results_are_known=shared.history_is_known)

    # Its result

    def value(self, result: Any) -> Any:
        return event_data(result)

    def result_of(self, value: Any) -> Any:
        return NOTHING if self.is_agent_step else event_from(value, self._config.return_types)

    def dump_result(self, result: Any) -> Any:
        data = self.value(result)
        is_restorable = is_json(data) and type(self.result_of(data)) is type(result)
        return {"value": data} if is_restorable else NOTHING

    def load_result(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        return self.result_of(data["value"])

    def caller_identity(self, labels: Mapping[str, str], *, across_threads: bool) -> Any:
        """A step that takes the context may read anything in it."""
        invocation = self.scope.invocation
        return invocation.info.thread if invocation and self._config.context_parameter else None
