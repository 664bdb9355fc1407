"""Runs a plan's workers as LangGraph tasks, so that its steps are streamed and traced like those of any graph.

Nodes would wait for their superstep, and a task for each step would cost time with the square of their number.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.store.base import BaseStore, GetOp
from langgraph.store.memory import InMemoryStore

from governor.adapter import SYNC, Driver, InvocationInfo, Runtime, Scope, run_sync
from governor.errors import ProtocolError
from governor.planning.host import Ask, PlanCall, PlanHost, Scheduler, StepContext, StepInput
from governor_langchain.callbacks.root_tracker import find_root
from governor_langchain.compat.task import GraphTask, ambient_config
from governor_langchain.control_flow import GraphStop, pause_error
from governor_langchain.invocation import LangChainInvocation, scope_of
from governor_langchain.plans.call import PlanToolCall
from governor_langchain.plans.model import PlanningModel
from governor_langchain.plans.tools import plan_tool
from governor_langchain.wrap.node import NodeCall

_SCHEDULER = "__governor_scheduler"


class LangGraphPlanHost(PlanHost):
    plan_tool = staticmethod(plan_tool)
    pause_error, stop_error = staticmethod(pause_error), staticmethod(GraphStop)

    def __init__(self) -> None:
        self._config = ambient_config()
        """The caller's."""

    def plan_call(self, context: StepContext, tool: Any, step: StepInput) -> PlanCall:
        config = ambient_config().copy()  # the worker's
        config["configurable"] = {**config["configurable"], "checkpoint_ns": context.namespace}
        config["max_concurrency"] = self._config.get("max_concurrency")
        return PlanToolCall(context, config, tool, step)

    def find_scope(self, runtime: Runtime) -> tuple[Scope, str]:
        scope = scope_of(runtime, self._config)
        if scope.invocation is None and (root := find_root(self._config)) is not None:
            scope = scope._replace(invocation=root.invocation(runtime, scope, self._config))
        return scope, GraphTask(self._config).namespace

    def invocation_info(self, **known: Any) -> InvocationInfo:
        return LangChainInvocation.of(self._config, "invoke_workflow", "plan", from_user=False, **known)

    async def run_workers(self, scheduler: Scheduler, memory: Any, driver: Driver) -> None:
        graph: Any = copy.copy(_graph if driver is SYNC else _agraph)
        graph.name, graph.store, graph.checkpointer = "plan", memory, False
        graph.stream_eager = False  # Else `dispatch` runs on another thread, where Ctrl-C does not reach it.
        config = {"configurable": {_SCHEDULER: scheduler}, "max_concurrency": scheduler.max_workers + 1}
        if driver is SYNC:
            graph.invoke({}, config)
        else:
            await graph.ainvoke({}, config)

    async def read_memory(
        self, memory: Any, namespace: tuple[str, ...], keys: Collection[str] | int, driver: Driver
    ) -> dict[str, Any]:
        if not isinstance(memory, BaseStore | None):
            raise ProtocolError(f"memory must be a LangGraph store, not a {type(memory).__name__}.")
        if memory is None or not keys:
            return {}
        if isinstance(keys, int):
            if driver is SYNC:
                items = memory.search(namespace, limit=keys)
            else:
                items = await memory.asearch(namespace, limit=keys)
            # A search also finds what is in the namespaces below.
            return {item.key: item.value for item in items if item.namespace == namespace}
        reads = [GetOp(namespace, key) for key in keys]
        found: Any = memory.batch(reads) if driver is SYNC else await memory.abatch(reads)
        return {key: item.value for key, item in zip(keys, found, strict=True) if item is not None}

    def temporary_memory(self, namespace: tuple[str, ...], values: Mapping[str, Any]) -> Any:
        memory = InMemoryStore()
        for key, value in values.items():
            memory.put(namespace, key, value)
        return memory

    def planning_model(self, runtime: Runtime, model: Any, max_tokens: int) -> Ask:
        return PlanningModel(runtime, model, max_tokens).ask

    async def as_step(self, runtime: Runtime, name: str, input: Any, body: Any, driver: Driver) -> Any:
        return (await runtime.step(NodeCall(runtime, ambient_config(), name, input, body), driver)).unwrap()


def _scheduler() -> Scheduler:
    scheduler: Scheduler = get_config()["configurable"][_SCHEDULER]
    return scheduler


def _worker() -> None:
    run_sync(_scheduler().work())


async def _aworker() -> None:
    await _scheduler().work()


# Not as decorators: LangGraph builds a task again at each use unless its function is found under its own name.
_start_worker, _start_aworker = task(_worker), task(_aworker)


@entrypoint()
def _graph(_: Any) -> None:
    for worker in run_sync(_scheduler().dispatch(_start_worker)):
        worker.result()


@entrypoint()
async def _agraph(_: Any) -> None:
    for worker in await _scheduler().dispatch(_start_aworker):
        await worker
