"""Starts, suspends, restores and ends runs, and finds the one that a thread has left open."""

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, TypeVar, cast

from governor.adapter import runtime
from governor.adapter.context import InvocationInfo, Superseded
from governor.engine import approvals
from governor.engine.engine import Engine
from governor.engine.interceptor import CallInterceptor
from governor.engine.policy import CompiledProtocol
from governor.engine.run import PROGRESS_KEY, Run, state_space, stored_protocol_hash
from governor.engine.run_lock import RunLock
from governor.engine.state import RunState
from governor.errors import StoreError
from governor.records import RunStatus
from governor.stores.base import RunWrite
from governor.stores.client import StoreClient
from governor.stores.keys import make_key
from governor.telemetry import logs
from governor.telemetry.step_record import RunEnd

T = TypeVar("T")
Title = tuple[str, str]
"""The operation and the name of a run's root span."""


class ReplaySandbox(runtime.Sandbox):
    """While one is active, every Governor takes its runs from it, and nothing reaches the real store."""

    client: StoreClient
    """A temporary store."""
    expected_call_ids: Collection[str]

    @abstractmethod
    def run_for(self, engine: Engine) -> Run: ...

    @abstractmethod
    def stop(self, run: Run, step_id: str, why: str) -> None:
        """End the replay at a step that it cannot get past."""


SANDBOX = cast(ContextVar[ReplaySandbox | None], runtime.SANDBOX)


class RunManager:
    """Every method may block on the store."""

    def __init__(self, engine: Engine, full_capture: Callable[[Run], CallInterceptor] | None = None) -> None:
        """`full_capture` makes the interceptor for a run under `capture: full`."""
        self.engine, self._full_capture = engine, full_capture

    @staticmethod
    def new_id() -> str:
        return os.urandom(8).hex()

    def start(
        self,
        run_id: str,
        labels: Mapping[str, str],
        title: Title,
        *,
        restore: bool,
        must_exist: bool,
        recorded: bool = True,
    ) -> Run:
        """`restore` continues the stored run of this id. With `must_exist`, its limits must not start afresh."""
        engine, protocol = self.engine, None
        read = self.call_for_resume if must_exist else engine.client.try_call
        if engine.policies.live:
            engine.policies.start(at_once=True)  # The Governor may be closed after each run, however short.
        if restore:
            engine.recorder.flush()
            protocol = read(self._original_protocol, run_id) if engine.policies.live else None
        run = Run(engine, run_id, labels, protocol)
        run.recorded = recorded
        if self._full_capture is not None and run.telemetry.capture == "full":
            run.add_interceptor(self._full_capture(run))
        if restore:
            read(run.restore)
            engine.stop_requests.read_for_resume()
            if run.stored.open_threads:
                run.stored.ttl = run.protocol.state_retention
            self._save_version(run)
        run.span = engine.spans.start_run(*title, run.first_span, sampled=run.stored.sampled.get("", True))
        engine.recorder.run_changed(run)
        engine.stop_requests.open_runs.add(run)
        if not engine.stop_requests.is_polling:
            engine.stop_requests.start_polling()
        return run

    def end(self, run: Run, error: BaseException | None, *, paused: bool) -> None:
        run.set_status(_final_status(run, error, paused))
        self.engine.stop_requests.open_runs.discard(run)
        if run.reserve:
            self.engine.reserves.drop(run.id)
        client, stored = self.engine.client, run.stored
        # A failed or cancelled run on a checkpointed thread can still be resumed. So can an unfinished plan.
        resumable = run.status in ("waiting", "failed", "cancelled") and stored.open_threads
        if any(each.lost for each in run.locks.values()):
            run.recorded = False  # The store is left to the invocation that has taken it over.
        elif not run.recorded:
            client.try_call(self._delete_state, run)
        elif resumable or (stored.unfinished_plans and run.stop is None):
            self.suspend(run)
        elif run.stop is not None and (stored.unfinished_plans or stored.open_threads):
            client.try_call(self._keep_only_stop, run)
        elif stored.store is not None or stored.questions:
            client.try_call(self._delete_state, run)
        for interceptor in run.interceptors if run.recorded else ():
            client.try_call(interceptor.save)
        run.reset_caches()
        error_type = None if error is None else type(error).__name__
        end = RunEnd(run, run.status, error_type, run.seconds, time.time_ns(), run.may_be_continued)
        self.engine.recorder.run_ended(end)

    def suspend(self, run: Run) -> None:
        """Store all that a resume needs."""
        self.engine.recorder.wait_for_steps(run)
        if run.status == "waiting":
            run.stored.ttl = run.protocol.state_retention
        run.snapshot_progress()
        run.stored.lineage.value, run.stored.sampled.value = run.lineage.dump(), run.span.sampled
        questions = approvals.mark_announced(run)
        try:
            self.engine.client.call(self._save, run)
        except StoreError as error:
            logs.log.error("Run %s could not be stored for its resume: %s", run.id, error)
        for question in questions:  # Only now, since a callback may resume the run at once.
            approvals.announce(run, question)

    def check_locks(self, run: Run) -> None:
        """Learn whether a resume has taken over a run that was left waiting in this process."""
        for lock in list(run.locks.values()):
            self.engine.client.try_call(lock.is_held)

    # Threads

    def open_runs(self, thread: str, *, resuming: bool) -> dict[str, str]:
        """By namespace, the ids of the runs that this thread has left unfinished."""
        read = self.call_for_resume if resuming else self.engine.client.try_call
        found: dict[str, bytes] | None = read(self.engine.store.get_all, self._thread_space(thread))
        return {namespace: run_id.decode() for namespace, run_id in (found or {}).items()}

    def try_lock(self, lock: RunLock, run_id: str, exists: bool) -> bool:
        """Take a run's lock for a resume. Returns false if that has to be tried again. Raises `ResumeConflict`."""
        lock.space, lock.ttl = state_space(run_id), self.engine.policies.current.state_retention
        return lock.try_acquire(PROGRESS_KEY if exists else None)

    def try_first_resume(self, lock: RunLock, info: InvocationInfo, run_id: str) -> bool:
        """A thread that has no open run gets this one, unless another resume has just given it one."""
        space = self._thread_space(info.thread or "")
        if self.engine.store.swap(space, info.namespace, None, run_id.encode(), lock.ttl):
            return True
        lock.give_up()
        return False

    def attach_to_thread(self, run: Run, thread: str, namespace: str) -> bool:
        """Make `run` the one that a resume of this thread continues. Returns whether the store knows it."""
        space = self._thread_space(thread)
        run.persist()
        run.stored.ttl = run.protocol.state_retention
        run.stored.open_threads[make_key(thread, namespace)] = [space, namespace]
        stored = self.engine.client.try_call(self._point_at, run, space, namespace)
        self._save_version(run)
        return bool(stored)

    def save_open_threads(self, run: Run) -> None:
        for space, namespace in list(run.stored.open_threads.values()):
            self._point_at(run, space, namespace)

    def _point_at(self, run: Run, space: str, namespace: str) -> bool:
        self.engine.store.put(space, {namespace: run.id.encode()}, run.stored.ttl)
        return True

    def cancel_superseded(self, run_id: str, thread: str, namespace: str) -> Superseded | None:
        """End a run that new input has replaced, and return what it was left at."""
        engine = self.engine
        store, protocol = engine.store, engine.policies.current
        store.swap(self._thread_space(thread), namespace, run_id.encode(), None, protocol.state_retention)
        engine.recorder.flush()
        summary = store.summary(run_id)
        (left := RunState(store, state_space(run_id))).load()
        left.discard()
        had_questions = approvals.withdraw(store, run_id)
        if summary is not None and summary.status == "waiting":
            logs.status_changed(run_id, "waiting", "cancelled")
            ended = summary.model_copy(update={"status": "cancelled", "ended_at": datetime.now(UTC)})
            store.write([RunWrite(ended, (), protocol.retention)])
        if any(entry.get("ended") is False for entry in left.journal.values()):
            return "claim"
        return "question" if had_questions else None

    def _thread_space(self, thread: str) -> str:
        return make_key("open", self.engine.policies.current.task, thread)

    # The store

    def call_for_resume(self, work: Callable[..., T], *args: Any) -> T | None:
        """Fails closed: a resume that cannot read what its run has spent would start the budget again."""
        try:
            # Tried even in an outage, since a store that refuses writes may still have the run to read.
            return self.engine.client.call(work, *args)
        except StoreError:
            if self.engine.policies.current.fails_closed:
                raise
            return None

    def _original_protocol(self, run_id: str) -> CompiledProtocol | None:
        protocol_hash = stored_protocol_hash(self.engine.store, run_id)
        return self.engine.policies.load_version(run_id, protocol_hash) if protocol_hash else None

    def _save_version(self, run: Run) -> None:
        if self.engine.policies.live:
            self.engine.client.try_call(self.engine.policies.save_version, run.protocol)

    def _save(self, run: Run) -> None:
        run.stored.save()
        self.save_open_threads(run)  # Again, in case the store was down when the run started.
        approvals.publish(run)
        self._save_version(run)
        for interceptor in run.interceptors:
            interceptor.save()

    def _keep_only_stop(self, run: Run) -> None:
        """So that a resume meets the stop again, and cannot start on a fresh budget."""
        if run.stored.questions:
            approvals.withdraw(self.engine.store, run.id)
        run.stored.clear(keep=run.stored.open_threads)
        run.snapshot_progress()
        run.stored.save()

    def _delete_state(self, run: Run) -> None:
        for space, namespace in list(run.stored.open_threads.values()):
            self.engine.store.swap(space, namespace, run.id.encode(), None, run.stored.ttl)
        if run.stored.questions:
            approvals.withdraw(self.engine.store, run.id)
        run.stored.discard()


def _final_status(run: Run, error: BaseException | None, paused: bool) -> RunStatus:
    if run.stop is not None:
        return run.stop.status
    if paused:
        return "waiting"
    if error is None:
        return "completed"
    return "failed" if isinstance(error, Exception) else "cancelled"
