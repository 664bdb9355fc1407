"""One top-level call into governed code. A run is an invocation with its resumes, or a `gov.run` block."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from opentelemetry import context as otel_context
from opentelemetry import trace

from governor.adapter.calls import Call
from governor.adapter.context import InvocationHandle, InvocationInfo, Scope, StepHandle
from governor.adapter.runtime import SCOPES, STARTED_IN, Runtime
from governor.engine import approvals, resume_markers
from governor.engine.claims import InvocationClaims
from governor.engine.run import Run, state_space
from governor.engine.run_block import RunBlock
from governor.engine.run_lock import RunLock
from governor.engine.run_manager import SANDBOX, RunManager
from governor.engine.state import Question, TextOrigin, ThreadState
from governor.errors import ProtocolError, ResumeConflict
from governor.stores.keys import make_key
from governor.util.drivers import Driver, Poller
from governor.util.text_index import flatten_text
from governor.util.threads import after_fork

T = TypeVar("T")

MAX_DRAIN_SECONDS = 30.0
MAX_UNSAVED_SECONDS = 1.0
"""A run in which only time has passed is saved again after this long."""
END_OF_STREAM: Any = object()


class Invocation(InvocationHandle):
    run: Run
    thread: ThreadState
    """The thread's state, or the run's own where there is no thread."""
    is_closed = False

    def __init__(self, runtime: Runtime, runs: RunManager, info: InvocationInfo, scope: Scope) -> None:
        self.runtime, self.engine, self.info = runtime, runs.engine, info
        self.block: RunBlock | None = None if scope.block is None or scope.block._ended else scope.block
        self.sandbox = SANDBOX.get() or None
        self.span_starter = self.engine.spans.starter()
        on_a_thread = info.checkpointed and info.thread is not None
        self.resumable = (info.durable or on_a_thread) and self.sandbox is None
        self.persists = self.resumable or info.thread is not None
        """It has state to save after each step."""
        self.in_flight: set[StepHandle] = set()
        self.has_steps = self.has_records = False
        self.nested_threads: dict[str | None, ThreadState] = {}
        """The states of the threads that its subagents have of their own."""
        self.history_lock = threading.Lock()
        """Held while a step reads its history into the thread's state, so that a parallel one waits for that."""
        self._runs, self._labels = runs, scope.labels
        self._lock = threading.Lock()
        self._owns_run = self._drained = False
        self._graphs: dict[str, Any] = {}
        self._call_counts: dict[str, Counter[str]] = {}
        self._node_attempts: dict[str, int] = {}
        self._initial_questions: dict[str, Question] = {}
        self.claims = InvocationClaims()
        self._run_lock: RunLock | None = None
        self._conflict: ResumeConflict | None = None
        """Why it could not be opened, for the parallel steps that try as well."""
        self._saved_at = -math.inf
        self._is_attached = self._is_suspended = self._took_answer = False
        self._is_time_travel = False
        """It resumes the application's own pause at a checkpoint that the thread has left."""
        if on_a_thread and self.resumable and self.engine.policies.current.enforces:
            self._run_lock = self._new_lock()

    def _new_lock(self) -> RunLock | None:
        """`None` inside another Governor's invocation that has the same lock."""
        engine, info = self.engine, self.info
        for scope in SCOPES.get().values() if engine.store.blocking else ():
            if isinstance(outer := scope.invocation, Invocation) and outer._lock_name() == self._lock_name():
                return None
        return RunLock(engine.store, engine.clock, info.thread or "", info.namespace, resuming=info.resuming)

    def _lock_name(self) -> tuple[str | None, ...]:
        engine, info = self.engine, self.info
        return str(engine.store), engine.policies.current.task, info.thread, info.namespace

    # Opening

    async def open(self, driver: Driver) -> None:
        """The parallel first steps of an unwrapped graph may all call this. Raises `ResumeConflict`."""
        if self.is_open:
            return
        if self.sandbox is not None:
            self.run = self.sandbox.run_for(self.engine)
            self.thread, self.is_open = self.run.stored, True
        elif self.info.thread is None and self.info.run_id is None and not (self.block and self.block._named):
            self._open()  # There is nothing to read from the store.
        else:
            poller = Poller(driver, math.inf)  # The lock decides when to give up.
            try:
                await self.info.before_open(driver)
                while not await driver.blocking(self._open):
                    await poller.wait()
            except BaseException as error:
                await driver.blocking(self._abort_opening, error)
                raise

    def _open(self) -> bool:
        """Returns false if it has to wait for the run's lock."""
        with self._lock:
            if self.is_open:
                return True
            if self._conflict is not None:
                raise self._conflict
            info, runs, title = self.info, self._runs, (self.info.operation, self.info.name)
            open_runs, client = {}, self.engine.client
            if info.thread is not None and info.checkpointed:
                open_runs = runs.open_runs(info.thread, resuming=info.resuming)
            resumed = info.run_id or (open_runs.get(info.namespace) if info.resuming else None)
            run_id, resumes = resumed or (self.block.id if self.block else runs.new_id()), resumed is not None
            lock = self._run_lock if info.resuming else None
            if lock and runs.call_for_resume(self._try_lock, lock, run_id, resumes) is False:
                return False
            run = self.block._join(resumed, self._labels, title) if self.block else None
            if run is None or resumed not in (None, run.id):
                # A resume of a thread that has nothing left to do is no run.
                recorded = resumes or not (info.resuming and self.resumable)
                run = runs.start(
                    run_id, self._labels, title, restore=resumes, must_exist=resumes, recorded=recorded
                )
                self._owns_run = True
            elif resumes and run.locks:
                runs.call_for_resume(run.stored.load)  # Another process may have claimed calls meanwhile.
            self.run, self.thread = run, run.stored
            self._hold_lock()
            for namespace, other in open_runs.items():
                if not info.resuming and other != run.id and _supersedes(info.namespace, namespace):
                    left = client.try_call(runs.cancel_superseded, other, info.thread, namespace)
                    self.superseded = self.superseded if left is None or self.superseded == "claim" else left
            if run.stored.questions:
                self._accept_answers()
            run.set_status("running")
            if info.resuming:
                self._graphs = run.lineage.graphs
            if info.durable:
                run.persist()
            if info.thread is not None:
                self._attach_thread(info.thread)
            self.is_open = True
            return True

    def _try_lock(self, lock: RunLock, run_id: str, exists: bool) -> bool:
        if not self._runs.try_lock(lock, run_id, exists):
            return False
        try:
            self._is_time_travel = resume_markers.check(self.engine, self.info, run_id)
            if not exists:
                resume_markers.check_not_ended(self.engine, self.info)
        except ResumeConflict:
            if not exists:
                lock.give_up()
            raise
        return exists or self._runs.try_first_resume(lock, self.info, run_id)

    def _abort_opening(self, error: BaseException) -> None:
        with self._lock:
            if self.is_open:
                if self.info.repairs_history:  # It was cancelled, and has no other step to close it.
                    self._close(error, paused=False)
            elif self._run_lock is not None:
                self._release_lock(ended=False)
                self._conflict = error if isinstance(error, ResumeConflict) else None
                self._run_lock = self._new_lock()

    def _hold_lock(self) -> None:
        if (lock := self._run_lock) is None:
            return
        lock.space, lock.ttl = state_space(self.run.id), self.run.protocol.state_retention
        self.run.locks[lock.key] = lock
        # Until new input has claimed a call, nothing is lost if a resume takes its run over.
        lock.is_busy = functools.partial(
            _is_busy, self.in_flight, None if self.info.resuming else self.claims.positions
        )
        if self.info.resuming:
            self.engine.heartbeats.add(lock)

    def _release_lock(self, *, ended: bool) -> None:
        if (lock := self._run_lock) is not None and not lock.is_released:
            self.engine.heartbeats.discard(lock)
            if not self.is_open or self.run.stored.store is not None:
                self.engine.client.try_call(functools.partial(lock.release, ended=ended))

    def _accept_answers(self) -> None:
        self._initial_questions = dict(self.run.stored.questions)
        if self._is_time_travel:
            return  # The questions that wait were asked at another checkpoint.
        try:
            if (
                (lock := self._run_lock)
                and lock.has_waited
                and approvals.predates_question(self.run, self.info)
            ):
                raise lock.conflict()
            self.used_single_answer = approvals.accept_answers(self.run, self.info.answer)
            self._took_answer = self._initial_questions != dict(self.run.stored.questions)
        except (ProtocolError, ResumeConflict):
            if self._owns_run:
                self._runs.end(self.run, None, paused=True)
            else:
                self.run.set_status("waiting")
            raise

    def _attach_thread(self, thread: str) -> None:
        run = self.run
        run.thread = run.thread or thread
        if self.info.checkpointed:
            self._is_attached = self._runs.attach_to_thread(run, thread, self.info.namespace)
        if run.protocol.needs_thread_state:
            self.thread = self.engine.threads.get(run.protocol, thread, run.labels)
            self.engine.client.try_call(self.load_thread)

    def load_thread(self) -> None:
        self.engine.threads.load(self.thread, self.run, self.info)

    def before_first_step(self, call: Call | None, *, is_async: bool) -> None:
        """Does what needs the context of a step. Only the first call has an effect."""
        with self.history_lock:  # A parallel first step must not see the thread's state before it is set up.
            if not self.has_steps:
                self.has_steps = True
                self._start_steps(call, is_async=is_async)

    def _start_steps(self, call: Call | None, *, is_async: bool) -> None:
        if not self.run.recorded and self.conflict is None:
            self.run.recorded = True
            self.engine.recorder.run_changed(self.run)
        for interceptor in self.run.interceptors:
            interceptor.invocation_started(lambda: self.info.replay_input(self, call), is_async=is_async)
        self.info.on_first_step(self, call)
        for part in self.info.user_input() if self.run.protocol.checks_grounding else ():
            self.add_user_input(part)

    # During steps

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop that its block was entered on."""
        return self.block._loop if self.block else None

    def activate(self, step: StepHandle | None = None) -> ActiveScope:
        return ActiveScope(self, step)

    def iterate(self, chunks: Iterator[Any], step: StepHandle | None = None) -> Generator[Any, None, None]:
        with ActiveScope(self, step):
            context = contextvars.copy_context()
        try:
            while (chunk := context.run(next, chunks, END_OF_STREAM)) is not END_OF_STREAM:
                yield chunk
        finally:
            if isinstance(chunks, Generator):
                context.run(chunks.close)

    async def aiterate(
        self, chunks: AsyncIterator[Any], step: StepHandle | None = None
    ) -> AsyncGenerator[Any, None]:
        try:
            while True:
                with ActiveScope(self, step):
                    chunk = await anext(chunks, END_OF_STREAM)
                if chunk is END_OF_STREAM:
                    return
                yield chunk
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    def add_user_input(self, data: Any) -> None:
        self.add_grounding_text(flatten_text(data), TextOrigin(role="user", tool=None))

    def add_grounding_text(self, text: str, origin: TextOrigin) -> None:
        self.thread.add_grounding_text(text, origin if self.run.protocol.grounding_sources else None)

    def nested_thread(self, thread: str | None) -> ThreadState | None:
        """The state of a thread that a step is on, unless that is the invocation's own. It may not be loaded."""
        if thread is None or thread == self.info.thread or self.sandbox is not None:
            return None
        if thread not in self.nested_threads:
            self.nested_threads.setdefault(
                thread, self.engine.threads.get(self.run.protocol, thread, self.run.labels)
            )
        return self.nested_threads[thread]

    def reset_thread(self) -> None:
        if self.thread is not self.run.stored:
            self.thread.clear()
            self.thread.continuity.value = "intact"
            self.thread.rules.value = self.run.protocol.state_rules

    def graph_lineage(self, graph: str, load: Callable[[Any], T]) -> T:
        if (found := self._graphs.get(graph)) is None or isinstance(found, dict):
            found = self._graphs[graph] = load(found)
        return cast(T, found)

    @property
    def answered_at(self) -> int | None:
        return self.run.stored.answered_at.value

    @answered_at.setter
    def answered_at(self, value: int | None) -> None:
        self.run.stored.answered_at.value = value

    def journal_key(self, namespace: str, identity: str) -> str:
        """A name for a call that is the same when its node is run again."""
        with self._lock:
            counts = self._call_counts.setdefault(namespace, Counter())
            counts[identity] += 1
            return make_key(namespace, identity, str(counts[identity]))

    def note_node_retry(self, namespace: str, node_attempt: int) -> None:
        """A call is made in the framework's own retry of a node. The first one rewinds the node's keys."""
        with self._lock:
            if node_attempt > self._node_attempts.get(namespace, 1):
                self._node_attempts[namespace] = node_attempt
                self.rewind_journal_keys(namespace)

    def rewind_journal_keys(self, namespace: str) -> None:
        """A node is about to be retried, so the calls inside it must get the keys that they had."""
        self._call_counts.pop(namespace, None)

    @property
    def conflict(self) -> ResumeConflict | None:
        """The error to end with, once a resume has taken its run over."""
        lock = self._run_lock
        return lock.conflict() if lock is not None and lock.lost else None

    async def save(self, driver: Driver) -> bool:
        """Store what a resume after a crash would need, and what has changed in the thread's state.

        Returns whether the first is in the store.
        """
        needs_state = self.resumable and self.info.has_checkpoint and self.run.protocol.exists
        saved = needs_state and self._is_up_to_date()
        if needs_state and not saved:
            self.run.snapshot_progress()
            saved = bool(await self.engine.client.atry_call(driver, self._save_run))
        await self._save_thread(driver)
        return saved

    async def save_claim(self, step: StepHandle, position: str | None, driver: Driver) -> None:
        """As `save`, before a call that must not be made twice. Raises `StoreError` or `ResumeConflict`."""
        self.claims.positions[step.id] = position
        if (lock := self._run_lock) is not None:
            if self._is_suspended:
                raise ResumeConflict(
                    f"{step.call.name} was not run, because its invocation had already ended."
                )
            self.engine.heartbeats.add(lock)
        self.run.snapshot_progress()
        if lock is not None and not self._is_attached:
            await self.engine.client.acall(driver, self._runs.save_open_threads, self.run)
            self._is_attached = True
        await self.engine.client.acall(driver, self._save_run)
        if (conflict := self.conflict) is not None:
            raise conflict
        await self._save_thread(driver)

    def _is_up_to_date(self) -> bool:
        """Whether a write would only repeat a recent one, which has also confirmed the lock."""
        lock, is_recent = self._run_lock, time.monotonic() < self._saved_at + MAX_UNSAVED_SECONDS
        return lock is not None and is_recent and not (lock.is_stale or self.run.has_unsaved_changes)

    def _save_run(self) -> bool:
        lock = self._run_lock
        try:
            self.run.stored.save(lock.write if lock else None)
        except ResumeConflict:
            self._stop_recording()
            return False
        self._saved_at = time.monotonic()
        return True

    def _stop_recording(self) -> None:
        """Unless it is a later invocation of the same block that has taken over."""
        if self._run_lock in self.run.locks.values():
            self.run.recorded = False

    async def _save_thread(self, driver: Driver) -> None:
        if self.thread is not self.run.stored and self.thread.has_changes:
            await self.engine.threads.save(self.thread, driver)

    # Closing

    async def drain(self, driver: Driver) -> None:
        """Before a pause, wait for the calls that are still in flight, so that their results are stored."""
        if self.interrupts is not None and self.resumable and not self._drained:
            self._drained, poller = True, Poller(driver, MAX_DRAIN_SECONDS)
            while any(not each.call.awaits_reader for each in list(self.in_flight)) and await poller.wait():
                pass

    def is_too_late(self, parent: StepHandle | None) -> bool:
        """Whether a call starts after the pause, and outside every step that the pause is waiting for."""
        return self._drained and (parent is None or parent not in self.in_flight)

    async def close(self, driver: Driver, error: BaseException | None) -> None:
        self.is_closed = True
        await self.run.cancel_observed(driver, lambda step: step.invocation is self)
        await self.drain(driver)
        if self.persists and not self.has_steps and not self.info.resuming:
            await self._save_thread(driver)
        paused = self.interrupts is not None
        if (stop := self.run.stop) is not None:
            self.run.set_status(stop.status)  # at once, though its block may continue
        if self.sandbox is None and (self._owns_run or self.resumable or paused):
            await driver.blocking(self._close, error, paused)

    def _close(self, error: BaseException | None, paused: bool) -> None:
        run, lock, client = self.run, self._run_lock, self.engine.client
        if lock is not None and client.try_call(lock.is_held) is False:
            self._stop_recording()
            if self._owns_run:
                self._runs.end(run, error, paused=paused)
            return
        self._is_suspended = paused or error is not None
        if lock is not None and self.has_steps:
            self._leave_resume_points(failed=error is not None)
        try:
            self._store_ending(error, paused)
        finally:
            self._release_lock(ended=isinstance(error, Exception | None) and not self.abandoned)

    def _leave_resume_points(self, *, failed: bool) -> None:
        """Record what a later resume from the same checkpoint would be: a duplicate, a retry or time travel."""
        info, client, retry_points = self.info, self.engine.client, self.run.stored.retry_points
        answered = self._took_answer or any(point in retry_points for point in info.resume_points)
        if info.moved_on or not self._is_suspended:
            client.try_call(resume_markers.mark, self.engine, info, answered)
        elif self._is_time_travel:
            # What it has asked at that checkpoint must be answerable there.
            client.try_call(resume_markers.unmark, self.engine, info)
        if not self._is_suspended:
            client.try_call(resume_markers.mark_ended, self.engine, info)
        if not failed or self.claims.follows_model:
            retry_points.remove(*retry_points)
        elif answered:
            for point in info.resume_points:
                retry_points[point] = True

    def _store_ending(self, error: BaseException | None, paused: bool) -> None:
        run, stored = self.run, self.run.stored
        run.lineage.graphs = self._graphs
        if error is not None and not self.has_steps and self._initial_questions:
            # The framework rejected the resume, so everything waits as it did.
            error, paused = None, True
            for key, question in self._initial_questions.items():
                stored.questions[key] = question
        elif stored.questions:
            approvals.mark_shown(run, self.interrupts or ())
        if self.resumable or stored.journal:
            self.claims.close(stored, error)
        for interceptor in run.interceptors:
            interceptor.invocation_ended(self.interrupts or {})
        if self._owns_run:
            self._runs.end(run, error, paused=paused)
            return
        if paused and run.stop is None:
            run.set_status("waiting")
        if self.resumable:
            self._runs.suspend(run)
        self.engine.recorder.run_changed(run)
        self.engine.recorder.flush()


def _is_busy(in_flight: set[StepHandle], among: Collection[str] | None) -> bool:
    return any(among is None or each.id in among for each in list(in_flight))


def _supersedes(new: str, old: str) -> bool:
    """Whether new input in one namespace means that the run left open in another can never be resumed."""
    return new == old or (bool(new and old) and new.split()[0] != old.split()[0])


class ActiveScope:
    """Makes a step, or else an invocation, the current one, with its span."""

    __slots__ = ("_runtime", "_scope", "_span", "_span_token", "_token")

    def __init__(self, invocation: Invocation, step: StepHandle | None = None) -> None:
        self._runtime, self._scope = invocation.runtime, Scope(invocation.block, invocation, step)
        root = invocation.run.span.live
        self._span = root if root is None or step is None else step.span

    def __enter__(self) -> None:
        self._token = SCOPES.set({**SCOPES.get(), self._runtime: self._scope})
        if self._span is not None:
            self._span_token = otel_context.attach(trace.set_span_in_context(self._span))

    def __exit__(self, *exc_info: object) -> None:
        if self._span is not None:
            otel_context.detach(self._span_token)
        SCOPES.reset(self._token)


# The scope in other threads and processes


@functools.cache
def follow_threads() -> None:
    """Take the scope along into a `ThreadPoolExecutor`. Any other thread may outlive the run, so it is only noted."""
    submit: Any = ThreadPoolExecutor.submit
    start = threading.Thread.start

    @functools.wraps(submit)
    def submit_in_run(self: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (scopes := _followed_scopes()):
            return submit(self, function, *args, **kwargs)
        token = SCOPES.set({})  # A worker that this starts will also do other work.
        try:
            return submit(self, _work_in_scopes, scopes, function, *args, **kwargs)
        finally:
            SCOPES.reset(token)

    @functools.wraps(start)
    def start_noting_run(self: threading.Thread) -> None:
        if (scopes := _followed_scopes()) and not self.name.startswith("governor"):
            _note_start(self, scopes)
        start(self)

    ThreadPoolExecutor.submit = submit_in_run  # type: ignore[method-assign]
    threading.Thread.start = start_noting_run  # type: ignore[method-assign]


def _followed_scopes() -> dict[Runtime, Scope]:
    return {runtime: scope for runtime, scope in SCOPES.get().items() if runtime.sees_requests}


def _note_start(thread: threading.Thread, scopes: Mapping[Runtime, Scope]) -> None:
    places = ((runtime, scope.invocation or scope.block) for runtime, scope in scopes.items())
    STARTED_IN[thread] = [(runtime, weakref.ref(place)) for runtime, place in places if place]


def _work_in_scopes(
    scopes: Mapping[Runtime, Scope], work: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    token = SCOPES.set(_WhileRunning(scopes))
    _note_start(thread := threading.current_thread(), scopes)
    try:
        return work(*args, **kwargs)
    finally:
        STARTED_IN.pop(thread, None)
        SCOPES.reset(token)


def has_ended(scope: Scope) -> bool:
    if scope.block is not None and not scope.block._ended:
        return False
    return cast(Invocation, scope.invocation).is_closed if scope.invocation else scope.block is not None


class _WhileRunning(dict[Runtime, Scope]):
    """Scopes that lapse when their runs end, since a worker may go on to serve other runs."""

    def items(self) -> Any:
        for runtime in [runtime for runtime, scope in list(super().items()) if has_ended(scope)]:
            self.pop(runtime, None)
        return list(super().items())

    def get(self, *args: Any) -> Any:
        return dict(self.items()).get(*args)

    def __len__(self) -> int:
        return len(self.items())


def _leave_runs(_: object) -> None:
    """A forked child cannot share its parent's ledger, so its calls are runs of their own, with the same labels."""

    def labels_of(scope: Scope) -> Mapping[str, str]:
        if scope.invocation is not None:
            return cast(Run, scope.invocation.run).labels
        return cast(RunBlock, scope.block)._labels if scope.block else scope.labels

    SCOPES.set({runtime: Scope(labels=labels_of(scope)) for runtime, scope in SCOPES.get().items()})


after_fork(ActiveScope, _leave_runs)
