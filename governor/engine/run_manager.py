"""The beginning and end of runs, and finding the one that a thread left open."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar

from governor.engine import approvals
from governor.engine.run import Run
from governor.errors import StoreError
from governor.records import RunStatus
from governor.stores.base import RunWrite
from governor.stores.keys import make_key
from governor.telemetry import logs

if TYPE_CHECKING:
    from governor.engine.engine import Engine
    from governor.engine.policy import CompiledProtocol


T = TypeVar("T")


class Runs:
    """Every method here may block on the store."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @staticmethod
    def new_id() -> str:
        return os.urandom(8).hex()

    def begin(
        self, run_id: str, labels: Mapping[str, str], title: tuple[str, str], *, restore: bool, sure: bool
    ) -> Run:
        """`restore` takes up a stored run of this id; `sure` says that there is one, with limits to keep."""
        engine = self._engine
        if engine.follower is not None:
            engine.follower.start(at_once=True)  # It may be closed after each run, however short.
        if restore:
            engine.recorder.flush()
            read = self._closed if sure else engine.link.try_call
            run = Run(engine, run_id, labels, read(self._rulebook_of, run_id) if engine.follower else None)
            read(run.restore)
            self._keep_version(run)
        else:
            run = Run(engine, run_id, labels)
        run.span = engine.spans.start_run(title, run.root_ids, sampled=run.memory.get("sampled", "", True))
        engine.recorder.changed(run)
        return run

    def _rulebook_of(self, run_id: str) -> CompiledProtocol | None:
        engine = self._engine
        began_under = Run.began_under(engine.store, run_id)
        return engine.follower.rulebook_of(run_id, began_under) if engine.follower and began_under else None

    def _keep_version(self, run: Run) -> None:
        if (follower := self._engine.follower) is not None:
            self._engine.link.try_call(follower.keep, run.rulebook)

    def end(self, run: Run, error: BaseException | None, *, paused: bool) -> None:
        run.set_status(_status(run, error, paused))
        link = self._engine.link
        # A failed or cancelled run on a checkpointed thread can still be resumed.
        resumable = run.status in ("waiting", "failed", "cancelled") and any(run.memory.all("open"))
        # So can a plan that was left unfinished, even if its error was caught.
        planned = bool(run.memory.all("plan"))
        if resumable or (planned and run.stop is None):
            self.put_aside(run)
        elif run.stop is not None and (planned or run.memory.all("open")):
            link.try_call(self._keep_stopped, run)
        else:
            link.try_call(self._forget, run)
        if run.tape is not None:
            link.try_call(run.tape.save)
        self._engine.recorder.ended(run, error)

    def put_aside(self, run: Run) -> None:
        """Store all that a resume needs."""
        self._engine.recorder.catch_up(run)
        run.note_progress()
        run.memory.set("lineage", "", run.lineage.dump())
        run.memory.set("sampled", "", run.span.sampled)
        try:
            self._engine.link.call(self._store, run)
        except StoreError as error:
            logs.log.error("Run %s could not be stored for its resume: %s", run.id, error)

    def _store(self, run: Run) -> None:
        run.memory.save()
        # The claim is made again, in case the store was down when the run began.
        for _, (name, place) in run.memory.all("open"):
            self._engine.store.put(name, {place: run.id.encode()}, run.rulebook.retention)
        approvals.publish(run)
        self._keep_version(run)
        if run.tape is not None:
            run.tape.save()

    def left_open(self, thread: str, *, resuming: bool) -> dict[str, str]:
        """By place, the ids of the runs that this thread has left unfinished."""
        engine = self._engine
        read = self._closed if resuming else engine.link.try_call
        found: dict[str, bytes] | None = read(engine.store.get_all, self._thread_space(thread))
        return {place: run_id.decode() for place, run_id in (found or {}).items()}

    def claim(self, run: Run, thread: str, place: str) -> None:
        """Make `run` the one that a resume of this thread continues."""
        name = self._thread_space(thread)
        run.memory.store = store = self._engine.store
        run.memory.set("open", make_key(thread, place), [name, place])
        self._engine.link.try_call(store.put, name, {place: run.id.encode()}, run.rulebook.retention)
        self._keep_version(run)

    def abandon(self, run_id: str, thread: str, place: str) -> bool:
        """End a run that new input has overtaken, and say whether it was waiting for an answer to Governor."""
        engine = self._engine
        engine.store.swap(self._thread_space(thread), place, run_id.encode(), None, engine.rulebook.retention)
        engine.recorder.flush()
        summary = engine.store.summary(run_id)
        engine.store.drop(make_key("run", run_id))
        asked = approvals.withdraw(engine.store, run_id)
        if summary is not None and summary.status == "waiting":
            logs.status_changed(run_id, "waiting", "cancelled")
            ended = summary.model_copy(update={"status": "cancelled", "ended_at": datetime.now(UTC)})
            engine.store.write([RunWrite(ended, (), engine.rulebook.retention)])
        return asked

    def _keep_stopped(self, run: Run) -> None:
        """Only the stop is kept, so that a resume meets it again and cannot start on a fresh budget."""
        if run.memory.all("question"):
            approvals.withdraw(self._engine.store, run.id)
        run.memory.clear(but="open")
        run.note_progress()
        run.memory.save()

    def _forget(self, run: Run) -> None:
        store = self._engine.store
        for _, (name, place) in run.memory.all("open"):
            store.swap(name, place, run.id.encode(), None, run.rulebook.retention)
        if any(run.memory.all("question")):
            approvals.withdraw(store, run.id)
        run.memory.discard()

    def _closed(self, work: Callable[..., T], *args: Any) -> T | None:
        """A resume that cannot learn what its run has spent would start the budget again."""
        rulebook, link = self._engine.rulebook, self._engine.link
        return (link.call if rulebook.fails_closed else link.try_call)(work, *args)

    def _thread_space(self, thread: str) -> str:
        return make_key("open", self._engine.rulebook.task, thread)


def _status(run: Run, error: BaseException | None, paused: bool) -> RunStatus:
    if run.stop is not None:
        return run.stop.status
    if paused:
        return "waiting"
    if error is None:
        return "completed"
    return "failed" if isinstance(error, Exception) else "cancelled"
