"""One top-level call into governed code. A run is an invocation with its resumes, or a `gov.run` block."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import Call
from governor.engine import approvals
from governor.engine.journal import forget_errors
from governor.engine.run import Run, Stop
from governor.engine.state import Memory
from governor.errors import ProtocolError
from governor.records import Failure
from governor.replay.replayer import REHEARSAL
from governor.stores.keys import make_key
from governor.util.drivers import Driver, Handover, Outcome, Poller
from governor.util.serialization import to_payload
from governor.util.text_index import TextIndex
from governor_langchain.channel_log import Flow

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.engine import Engine
    from governor.engine.run_block import RunBlock

SIBLING_WAIT_SECONDS = 30.0


@dataclass(slots=True)
class Opening:
    """What the adapter knows when an invocation begins."""

    title: tuple[str, str]
    """The root span's operation and name."""
    labels: Mapping[str, str] = field(default_factory=dict)
    thread: str | None = None
    place: str = ""
    """Empty at the top. Inside an unwrapped graph: that graph's checkpoint, a space, and the task."""
    checkpointed: bool = False
    durable: bool = False
    """It keeps checkpoints of its own, as a plan does, so it can be resumed without a thread."""
    resuming: bool = False
    run_id: str | None = None
    """The run that it continues, where no thread says so."""
    answers: Callable[[Collection[str]], Mapping[str, Any]] = lambda waiting: {}
    """Given the ids of the questions that wait, a person's answers to them."""
    tools: Callable[[str, Mapping[str, Any]], Call | None] = lambda name, args: None
    """Makes a call to one of the application's tools, outside any conversation."""
    tidies_up: bool = False
    """A wrapped graph is there to catch a stop and to close the history."""
    notes: dict[str, Any] = field(default_factory=dict)
    """For the adapter."""

    def overtakes(self, place: str) -> bool:
        """Whether new input here means that the run left open at `place` can never be resumed."""
        if place and self.place:
            return place == self.place or place.split()[0] != self.place.split()[0]
        return place == self.place


class Invocation:
    run: Run
    _flows: dict[str, Flow]
    thread: Memory
    """What the thread remembers; the run's own record where there is no thread."""

    def __init__(self, engine: Engine, block: RunBlock | None, opening: Opening) -> None:
        self.engine, self.opening = engine, opening
        self.block = None if block is None or block._ended else block
        self.rehearsal = REHEARSAL.get()
        self.starter = engine.spans.starter()
        on_a_thread = opening.checkpointed and opening.thread is not None
        self.resumable = (opening.durable or on_a_thread) and self.rehearsal is None
        self.keeps_records = self.resumable or opening.thread is not None
        self.observed: dict[Any, Handover] = {}
        """Observed calls that have begun and not ended."""
        self.interrupts: Mapping[str, Any] | None = None
        """The values of the interrupts that paused it, by id."""
        self._seen: dict[str, Counter[str]] = {}
        self._lock = threading.Lock()
        self.is_open = self.stepped = self._landed = False
        self.in_flight: set[str] = set()
        self.left_unanswered = False
        """It overtook a run that was waiting for a person, whose tool calls are still open."""
        self._questions: list[tuple[str, Any]] = []

    async def open(self, driver: Driver) -> None:
        """Begin or take up the run. The parallel first steps of an unwrapped graph may all call this."""
        if self.is_open:
            return
        if self.rehearsal is not None:
            self.run, self._owns_run, self._flows = self.rehearsal.run_for(self.engine), False, {}
            self.thread, self.origins, self.is_open = self.run.memory, TextIndex(), True
        elif (
            self.opening.thread is None
            and self.opening.run_id is None
            and (self.block is None or not self.block._named)
        ):
            self._begin()
        else:
            await driver.blocking(self._begin)

    def is_late(self, parent: Attempt | None) -> bool:
        """Whether a call begins after the pause, outside all that the pause is waiting for."""
        return self._landed and (parent is None or parent.id not in self.in_flight)

    async def land(self, driver: Driver) -> None:
        """Before a pause, wait for the calls that are still in flight, so that their results are kept."""
        if self.interrupts is not None and self.resumable and not self._landed:
            self._landed, patience = True, Poller(driver, SIBLING_WAIT_SECONDS)
            while self.in_flight and await patience.wait():
                pass

    async def close(self, driver: Driver, error: BaseException | None) -> None:
        await self.sweep(driver, None)
        await self.land(driver)
        paused = self.interrupts is not None
        if (stop := self.run.stop) is not None:
            self.run.set_status(stop.status)  # at once, though its block may go on
        if self.rehearsal is None and (self._owns_run or self.resumable or paused):
            await driver.blocking(self._end, error, paused)

    def _begin(self) -> None:
        with self._lock:
            if self.is_open:
                return
            opening, runs = self.opening, self.engine.runs
            left = {}
            if opening.thread is not None and opening.checkpointed:
                left = runs.left_open(opening.thread, resuming=opening.resuming)
            resumed = opening.run_id or (left.get(opening.place) if opening.resuming else None)
            run = self.block._join(resumed, opening.labels, opening.title) if self.block else None
            self._owns_run = run is None or resumed not in (None, run.id)
            if run is None or self._owns_run:
                known = resumed is not None
                run = runs.begin(
                    resumed or runs.new_id(), opening.labels, opening.title, restore=known, sure=known
                )
            self.run = run
            for place, run_id in left.items():
                if not opening.resuming and run_id != run.id and opening.overtakes(place):
                    asked = self.engine.link.try_call(runs.abandon, run_id, opening.thread, place)
                    self.left_unanswered |= bool(asked)
            self._take_up(run)
            self.is_open = True

    def _take_up(self, run: Run) -> None:
        opening, thread = self.opening, self.opening.thread
        self._questions = run.memory.all("question")
        try:
            approvals.take_answers(run, opening.answers)
        except ProtocolError:
            if self._owns_run:
                self.engine.runs.end(run, None, paused=True)
            else:
                run.set_status("waiting")
            raise
        run.set_status("running")
        self._flows = run.lineage.graphs if opening.resuming else {}
        self.thread, self.origins = run.memory, TextIndex(text for _, text in run.memory.all("said"))
        if opening.durable:
            run.memory.store = self.engine.store
        if thread is not None:
            run.thread = run.thread or thread
            if opening.checkpointed:
                self.engine.runs.claim(run, thread, opening.place)
            if run.rulebook.remembers:
                name = make_key("thread", run.rulebook.task, thread)
                self.thread = Memory(self.engine.store, name, run.rulebook.retention)
                self.engine.link.try_call(self.recall_thread)

    def recall_thread(self) -> None:
        self.thread.load()
        self.origins = TextIndex(text for _, text in self.thread.all("said"))

    def _end(self, error: BaseException | None, paused: bool) -> None:
        run = self.run
        run.lineage.graphs = self._flows
        if error is not None and not self.stepped and self._questions:
            # The graph turned the resume down, so all still waits as it did.
            error, paused = None, True
            for key, question in self._questions:
                run.memory.set("question", key, question)
        else:
            approvals.keep_shown(run, self.interrupts or ())
        if error is not None:
            forget_errors(run.memory)
        if run.tape is not None:
            run.tape.set(
                "asked", "", {key: to_payload(value).hash for key, value in (self.interrupts or {}).items()}
            )
        if self._owns_run:
            self.engine.runs.end(run, error, paused=paused)
            return
        if paused and run.stop is None:
            run.set_status("waiting")
        if self.resumable:
            self.engine.runs.put_aside(run)
        self.engine.recorder.changed(run)
        self.engine.recorder.flush()

    def forget_thread(self) -> None:
        """The checkpointer has no past for this thread, so what is stored is another thread's of that name."""
        if self.thread is not self.run.memory:
            self.thread.clear()
            self.origins = TextIndex(())

    # During steps

    def flow(self, graph: str) -> Flow:
        return self._flows.get(graph) or self._flows.setdefault(graph, Flow())

    def hear(self, source: str, text: str) -> None:
        """Take a user's message or a result as ground for later arguments."""
        key = to_payload(text).hash
        if self.thread.get("said", key) is None:
            self.thread.set("said", key, text)
            self.origins.add(source, text)

    async def save(self, driver: Driver) -> None:
        """Store what a resume after a crash would need, and what the thread has learned."""
        run, link = self.run, self.engine.link
        if self.resumable and run.rulebook.limits:
            run.note_progress()
            await link.atry_call(driver, run.memory.save)
        if self.thread.unsaved and self.thread is not run.memory:
            await link.atry_call(driver, self.thread.save)

    async def heed_operator(self, attempt: Attempt) -> None:
        if self.rehearsal is not None:
            return
        reason = await self.engine.stops.reason_for(self.run, attempt.driver)
        if reason is not None and self.run.stop is None:
            code = "STOPPED_BY_OPERATOR"
            action = "finish" if self.run.rulebook.choices(code)[0].action == "finish" else "stop_and_report"
            failure = Failure(code=code, level="FATAL", message=reason, step=attempt.id, action=action)
            attempt.failures.append(failure)
            self.run.end_with(Stop(reason, failure, action == "finish"), in_shadow_too=True)

    async def sweep(self, driver: Driver, parent: Attempt | None) -> None:
        """End the observed calls under `parent`, or all, whose end was never announced."""
        for key, handover in list(self.observed.items()):
            inside = parent is None or (handover.attempt is not None and handover.attempt.parent is parent)
            if inside and handover.attempt is not None and self.observed.pop(key, None) is not None:
                await handover.advance(driver, Outcome(error=asyncio.CancelledError()))

    def key_for(self, place: str, identity: str) -> str:
        """A name for a call that is the same when its node is run again."""
        with self._lock:
            seen = self._seen.setdefault(place, Counter())
            seen[identity] += 1
            return make_key(place, identity, str(seen[identity]))

    def replay_inside(self, attempt: Attempt) -> None:
        """A node is about to be retried: the calls inside it get the names that they had."""
        if attempt.call.kind == "node":
            self._seen.pop(attempt.call.place, None)
