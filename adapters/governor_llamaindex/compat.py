"""All that this adapter uses of the private parts of LlamaIndex's workflows."""

import asyncio
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from workflows import Context, Workflow
from workflows.decorators import StepConfig
from workflows.events import Event, StopEvent
from workflows.runtime.types import results
from workflows.runtime.types.results import WaitingForEvent
from workflows.runtime.types.ticks import TickStepResult

__all__ = ["WaitingForEvent"]

_SAVED_KEY = "governor"


def steps_of(workflow: Workflow) -> dict[str, tuple[Any, StepConfig]]:
    """By name, each step's method or free function, and its settings."""
    return {name: (function, function._step_config) for name, function in workflow._get_steps().items()}


def class_members(workflow: Workflow) -> dict[str, Any]:
    """What a subclass needs in order to have the same steps. Those that are free functions are not inherited."""
    return {"_step_functions": type(workflow)._step_functions}


def running_event() -> Event | None:
    """That of the workflow step which the current code is in, governed or not."""
    step = results.StepWorkerStateContextVar.get(None)
    return None if step is None else step.event


def mark_async(function: Any) -> None:
    """Have LlamaIndex await what a step returns, and not call it on a thread."""
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(function)
    else:
        function._is_coroutine = vars(asyncio.coroutines)["_is_coroutine"]


class Waiter(NamedTuple):
    """A step that has called `wait_for_event`."""

    id: str
    event_type: type[Event]
    work_item: str
    is_filtered: bool
    """It knows which event it needs. In a restored context it does not, until its step has been run again."""
    received: Event | None

    @classmethod
    def of(cls, waiter: results.StepWorkerWaiter[Any]) -> "Waiter":
        return cls(
            waiter.waiter_id,
            waiter.waiting_for_event,
            waiter.work_item_id or "",
            bool(waiter.requirements),
            waiter.resolved_event,
        )


class WorkItem:
    """One event's passage through the step that is running now. It stays the same when the step is run again."""

    def __init__(self) -> None:
        self._step = results.StepWorkerStateContextVar.get()
        self.id = self._step.state.work_item_id or ""
        self.event, self.retries = self._step.event, self._step.retry.retry_number

    @property
    def waiters(self) -> list[Waiter]:
        return [
            Waiter.of(each) for each in self._step.state.collected_waiters if each.work_item_id == self.id
        ]

    @property
    def sent(self) -> list[Event]:
        """What it has passed to `send_event` so far."""
        return [each.event for each in self._step.sends.entries]

    @property
    def buffered(self) -> list[Event]:
        """What `collect_events` kept of the step's earlier events."""
        return [event for events in self._step.state.collected_events.values() for event in events]

    @property
    def collected(self) -> list[Event]:
        """Those of them that `collect_events` has now returned."""
        buffers, changes = self._step.state.collected_events, self._step.returns.return_values
        emptied = (each.event_id for each in changes if isinstance(each, results.DeleteCollectedEvent))
        return [event for name in emptied for event in buffers.get(name, ())]

    def wait(
        self, waiter_id: str, event_type: type[Event], announce: Event | None, **wanted: Any
    ) -> Exception:
        """The exception that suspends the step until an event has the `wanted` fields."""
        return WaitingForEvent(
            results.AddWaiter(
                waiter_id=waiter_id, event_type=event_type, waiter_event=announce, requirements=wanted
            )
        )

    def remove_waiter(self, waiter_id: str, *, step_returns: bool) -> None:
        """LlamaIndex does so only if the step returns. Otherwise it is given an event that never comes."""
        unused: Any = results.AddWaiter(waiter_id=waiter_id, event_type=StopEvent)
        self._step.returns.return_values.append(
            results.DeleteWaiter(waiter_id=waiter_id) if step_returns else unused
        )


def awaited_type(waiting: WaitingForEvent[Any]) -> type[Event]:
    return waiting.add.event_type


def has_run(ctx: Context) -> bool:
    """Whether this very object has been run, and not only the one that it was restored from."""
    return not hasattr(ctx._face, "init_snapshot")


def saved_in(ctx: Context) -> Any:
    """What `RunningContext.save_with` added to a context that has been restored, or is used again."""
    face: Any = ctx._face
    if has_run(ctx):
        return face.dump_governor(set()) if hasattr(face, "dump_governor") else None
    return face.init_snapshot.state.get(_SAVED_KEY)


class RunningContext:
    """The context of a workflow that has just been started, as its caller uses it."""

    def __init__(self, ctx: Context) -> None:
        face: Any = ctx._face
        self._face = face
        self.send_event: Callable[[Event, str | None], None] = face.send_event
        """As it was before `intercept_events`."""

    def waiters(self) -> list[Waiter]:
        workers = self._face._state.workers.values()
        return [Waiter.of(each) for worker in workers for each in worker.collected_waiters]

    def busy_items(self) -> set[str]:
        """The work items that are running or queued."""
        workers = self._face._state.workers.values()
        return {each.work_item_id for worker in workers for each in (*worker.in_progress, *worker.queue)}

    @property
    def has_started(self) -> bool:
        return bool(self._face._tick_log)

    @property
    def is_running(self) -> bool:
        return bool(self._face.is_running)

    def has_result_for(self, event: Event) -> bool:
        """Whether a context that is saved now has the step that took `event` as ended."""
        ticks = reversed(self._face._tick_log)
        return any(isinstance(each, TickStepResult) and each.event is event for each in ticks)

    def start_task(self, work: Coroutine[Any, Any, None]) -> None:
        self._face._execute_task(work)

    def intercept_events(self, send_event: Callable[..., None]) -> None:
        self._face.send_event = send_event

    def save_with(self, dump: Callable[[set[str]], Any]) -> None:
        """Have `to_dict` include `dump(the store's keys that were saved)`, beside the store's data and not in it."""
        to_dict = self._face.to_dict

        def with_dump(*args: Any, **kwargs: Any) -> Any:
            data = to_dict(*args, **kwargs)
            if state := data["state"]:
                values = state.get("state_data")
                state[_SAVED_KEY] = dump(set(values.get("_data", ()) if isinstance(values, dict) else ()))
            return data

        self._face.to_dict, self._face.dump_governor = with_dump, dump

    def intercept_ending(
        self,
        result: Callable[[Awaitable[StopEvent]], Awaitable[StopEvent]],
        before_last_event: Callable[[], Awaitable[Any]],
    ) -> None:
        """`result` is given the workflow's own result, and returns the handler's."""
        adapter = self._face._external_adapter
        get_result, stream = adapter.get_result, adapter.stream_published_events

        async def events() -> AsyncGenerator[Event, None]:
            source = stream()
            try:
                async for event in source:
                    if isinstance(event, StopEvent):
                        await before_last_event()
                    yield event
            finally:
                await source.aclose()

        adapter.get_result, adapter.stream_published_events = lambda: result(get_result()), events
