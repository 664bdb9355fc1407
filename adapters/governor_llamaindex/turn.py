"""One top-level `workflow.run()`, as the invocations of one run.

A workflow stays alive while it waits for a person, but an invocation ends at a pause. So one is opened when a step
needs it, and is closed as paused once a question waits and no step is running.
"""

import asyncio
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from workflows.errors import WorkflowCancelledByUser

from governor.adapter import (
    ASYNC,
    SYNC,
    Driver,
    InvocationHandle,
    InvocationInfo,
    Outcome,
    Runtime,
    Scope,
    ThreadPast,
    run_sync,
)
from governor.errors import ResumeConflict

_QUIET_SECONDS = 0.01
"""How long no step must start before a pause. LlamaIndex starts a step's successor within a few turns of the loop."""
_MAX_QUIET_CHECKS = 20

_threads_of_memories: dict[int, str] = {}


def _new_id() -> str:
    return uuid.uuid4().hex[:16]


@dataclass
class ContextPosition:
    """Where a context is in its thread. It is saved with the context, so its fields are stored data."""

    thread: str = field(default_factory=_new_id)
    branch: str = field(default_factory=_new_id)
    """Copies of a context that are given new input go on separately."""
    turn: str = field(default_factory=_new_id)
    point: str = field(default_factory=_new_id)
    """It changes once an answer has been acted on, which tells an older copy that it is out of date."""
    began: float = field(default_factory=time.time)
    last_turn: float | None = None
    """When a step of an earlier turn was last governed."""


def position_for(saved: Any, memory: Any, *, new_branch: bool, resuming: bool) -> ContextPosition:
    """`saved` is from the context. With none, the conversation may still be an earlier one, through `memory`."""
    if saved is not None:
        position = ContextPosition(**saved)
        position.branch = _new_id() if new_branch else position.branch
        return position if resuming else replace(position, turn=_new_id(), point=_new_id())
    if memory is None:
        return ContextPosition()
    if isinstance(session := getattr(memory, "session_id", None), str):
        return ContextPosition(session)
    if id(memory) not in _threads_of_memories:
        _threads_of_memories[id(memory)] = _new_id()
        weakref.finalize(memory, _threads_of_memories.pop, id(memory))
    return ContextPosition(_threads_of_memories[id(memory)])


@dataclass
class WorkflowInvocation(InvocationInfo):
    given: list[Any] = field(default_factory=list)
    """What the user has said or passed in."""
    past: ThreadPast | None = None

    def user_input(self) -> Iterable[Any]:
        return self.given

    def resume_code(self, question_id: str) -> list[str]:
        return [
            "handler = agent.run(ctx=Context.from_dict(agent, saved))  # unless its handler is still running",
            f"handler.ctx.send_event(HumanResponseEvent(id={question_id!r}, response='yes'))",
        ]

    async def thread_past(self, before: float, driver: Driver) -> ThreadPast | None:
        return self.past if self.past and self.past.at < before else None


class WorkflowTurn:
    def __init__(
        self, runtime: Runtime, scope: Scope, info: WorkflowInvocation, position: ContextPosition
    ) -> None:
        self._runtime, self._scope, self.position = runtime, scope, position
        self.last_step_at = position.last_turn
        past = (
            None
            if position.last_turn is None
            else ThreadPast(position.began, position.last_turn, governed=True)
        )
        self._info = replace(
            info, thread=position.thread, namespace=f"context {position.branch}", checkpointed=True, past=past
        )
        self.questions: dict[str, Any] = {}
        """Governor's, by id, until their answers are taken."""
        self.awaits_person = False
        """The application has a question of its own."""
        self.user_input: list[Any] = []
        """What a person has answered to that, since the last invocation was opened."""
        self.invocation: InvocationHandle | None = None
        self._lock, self._idle = asyncio.Lock(), asyncio.Event()
        self._running = self._started = 0
        self._pausing: asyncio.Task[None] | None = None
        self._is_saved = self._info.has_checkpoint = info.resuming
        self._idle.set()

    @property
    def waits(self) -> bool:
        return bool(self.questions) or self.awaits_person

    def dump(self) -> dict[str, Any]:
        self._is_saved = self._info.has_checkpoint = True
        if (invocation := self.invocation) is not None and not invocation.info.has_checkpoint:
            invocation.info.has_checkpoint = True
            run_sync(invocation.save(SYNC))
        return asdict(self.position) | {"last_turn": self.last_step_at}

    # Steps

    @asynccontextmanager
    async def step(self, answers: Mapping[str, Any]) -> AsyncIterator[InvocationHandle]:
        """Keeps an invocation open around a step. Only a new one can take `answers`."""
        while (invocation := await self._enter(answers)) is None:
            await asyncio.shield(self._start_pausing())
        try:
            yield invocation
        finally:
            self._running, self.last_step_at = self._running - 1, time.time()
            if not self._running:
                self._idle.set()
            if self.waits:
                self._start_pausing()

    async def _enter(self, answers: Mapping[str, Any]) -> InvocationHandle | None:
        async with self._lock:
            if self.invocation is None:
                self.invocation = await self._open(answers)
            elif answers:
                return None
            self._running, self._started = self._running + 1, self._started + 1
            self._idle.clear()
            return self.invocation

    async def _open(self, answers: Mapping[str, Any]) -> InvocationHandle:
        info = replace(self._info, started_at=time.time(), answer=answers or None)
        info.given, self.user_input = [*info.given, *self.user_input], []
        info.resume_points = [self.position.point] if info.resuming else ()
        invocation = self._runtime.invocation(info, self._scope)
        try:
            await invocation.open(ASYNC)
        except ResumeConflict:
            raise ResumeConflict(
                "Another copy of this context has been resumed from the same point, so this one was not. "
                "To go on, restore the context that was saved after that resume."
            ) from None
        self._info = replace(self._info, resuming=True, given=[])
        info.has_checkpoint = self._info.has_checkpoint  # The context may have been saved meanwhile.
        for question in answers:
            self.questions.pop(question, None)
        return invocation

    # Pausing

    async def pause(self) -> None:
        """Returns once the run is stored as waiting. For the application's own question, no step is waited for."""
        if self.questions or not self._running:
            await asyncio.shield(self._start_pausing())

    def _start_pausing(self) -> asyncio.Task[None]:
        if self._pausing is None or self._pausing.done():
            self._pausing = asyncio.create_task(self._pause_when_idle())
        return self._pausing

    async def _pause_when_idle(self) -> None:
        checks = 0
        while True:
            await self._idle.wait()
            started, checks = self._started, checks + 1
            if checks <= _MAX_QUIET_CHECKS:
                await asyncio.sleep(_QUIET_SECONDS)
            async with self._lock:
                if self._started == started and not self._running:
                    if self.waits:
                        await self._close(Outcome(), paused=True)
                    return

    async def _close(self, outcome: Outcome, *, paused: bool) -> Outcome:
        if (invocation := self.invocation) is None:
            return outcome
        self.invocation, info = None, invocation.info
        if paused:
            invocation.interrupts, self._is_saved = dict(self.questions), self._is_saved and not info.answer
            invocation.abandoned = (
                info.answer is None
            )  # A resume that waits for its lock is no duplicate of it.
            info.moved_on = info.answer is not None
        try:
            return await self._runtime.finish(invocation, outcome, ASYNC)
        finally:
            if info.moved_on:
                self.position.point = _new_id()

    # Ending

    async def end(self, outcome: Outcome) -> Outcome:
        """The workflow has ended with `outcome`. Returns what its caller should get."""
        is_cancelled = isinstance(outcome.error, WorkflowCancelledByUser | asyncio.CancelledError)
        async with self._lock:
            if self._pausing is not None:
                self._pausing.cancel()
            if self.invocation is None:
                if self.waits and not (
                    is_cancelled or self._is_saved or isinstance(outcome.error, ResumeConflict)
                ):
                    await self._runtime.cancel_waiting(self._info, ASYNC)  # No context is left to answer it.
            elif not is_cancelled:
                return await self._close(outcome, paused=False)
            elif self.waits and self.invocation.info.answer is None:
                await self._close(
                    Outcome(), paused=True
                )  # A waiting context is cancelled in order to be saved.
            else:
                await self._close(Outcome(error=asyncio.CancelledError()), paused=False)
        return outcome
