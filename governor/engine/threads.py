"""Opens and saves the rule state of threads, and finds what it lacks because it was lost or because a rule is new."""

import hashlib
import json
import threading
import time
from collections.abc import Mapping
from typing import Protocol

from governor.adapter.context import InvocationInfo, ThreadPast
from governor.engine.policy import CompiledProtocol
from governor.engine.state import TaintSource, ThreadState
from governor.engine.state_rules import (
    NO_RULES,
    TAINTED,
    StateRules,
    adds_to,
    facts_of,
    new_facts,
    new_facts_beyond,
)
from governor.errors import StoreError
from governor.stores.base import Store
from governor.stores.client import PROBE_SECONDS, StoreClient
from governor.stores.keys import make_key
from governor.telemetry.logs import log
from governor.util.drivers import Driver
from governor.util.threads import after_fork, start_daemon

_ERASED_SPACE = "erased threads"
_UNSAVED_PAST = ThreadPast()
"""That of a thread with no checkpointer, which shows no step."""


class RunOnThread(Protocol):
    """What is needed here of a `Run`."""

    id: str
    task: str
    thread: str | None
    protocol: CompiledProtocol
    resumed: bool


class ThreadStates:
    def __init__(self, client: StoreClient) -> None:
        self._client, self._store = client, client.store
        self._tracked_tasks: set[str] = set()
        self._reset()
        after_fork(self, ThreadStates._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._unsaved: dict[str, ThreadState] = {}
        """By space, the states with changes that the store has refused. A thread saves them once it can."""
        self._is_retrying = False

    def get(self, protocol: CompiledProtocol, thread: str, labels: Mapping[str, str]) -> ThreadState:
        """A state that has yet to be loaded."""
        space = make_key("thread", protocol.task, thread)
        if (state := self._unsaved.get(space)) is None:
            return ThreadState(self._store, space, protocol.state_retention, labels=labels)
        state.loaded, state.labels = False, labels
        return state

    def load(self, state: ThreadState, run: RunOnThread, info: InvocationInfo) -> None:
        """Blocks, and raises `StoreError`."""
        was_stored, rules = state.load(), run.protocol.state_rules
        if (earlier := state.rules.value) != rules:
            if was_stored and (earlier is None or adds_to(rules, earlier)):
                state.earlier_rules[str(info.started_at)] = earlier
            state.rules.value = rules
        if state.continuity.value is not None:
            if state.ttl is not None:
                state.continuity.value = state.continuity.value  # Each use postpones its expiry.
        elif was_stored:
            state.continuity.value = "intact"
        elif info.checkpointed:
            state.continuity.value = info.started_at
        elif self._was_erased(state):
            state.continuity.value = "lost"
        if run.task not in self._tracked_tasks and (info.checkpointed or state.earlier_rules):
            self._client.try_call(self._tracking, run, info.started_at)

    def _was_erased(self, state: ThreadState) -> bool:
        return self._store.get(_ERASED_SPACE, _hash_of(state.space)) is not None

    # Saving

    async def save(self, state: ThreadState, driver: Driver) -> None:
        await self._client.atry_call(driver, state.save)
        if state.has_changes and self._client.down:
            with self._lock:
                self._unsaved[state.space] = state
                if not self._is_retrying:
                    self._is_retrying = True
                    start_daemon("thread-state", self._retry)

    def _retry(self) -> None:
        while self._is_retrying:
            time.sleep(PROBE_SECONDS)
            self._save_unsaved()
            with self._lock:
                if not self._unsaved:
                    self._is_retrying = False
                    return

    def _save_unsaved(self) -> None:
        for space, state in list(self._unsaved.items()):
            self._client.try_call(state.save)
            with self._lock:
                if not state.has_changes:
                    self._unsaved.pop(space, None)

    def close(self) -> None:
        self._save_unsaved()
        with self._lock:
            lost, self._unsaved = len(self._unsaved), {}
        if lost:
            log.error("The latest rule state of %d threads could not be stored.", lost)

    # State that was lost, or never recorded

    async def verify(
        self, state: ThreadState, run: RunOnThread, info: InvocationInfo, driver: Driver
    ) -> None:
        """Decide what the state should have and does not, before a rule reads it. Raises `StoreError`."""
        if isinstance(missing_at := state.continuity.value, float) and info.checkpointed:
            await self._verify_missing(state, run, info, missing_at, driver)
        for changed_at, earlier in list(state.earlier_rules.items()):
            past = await _read_past(info, float(changed_at), driver) if info.checkpointed else _UNSAVED_PAST
            if earlier is None:
                _, earlier = await self._client.acall(driver, self._tracking, run, float(changed_at))
            # A parallel step may have done this meanwhile, and set a variable since.
            with self._lock:
                if past is not None and changed_at in state.earlier_rules:
                    keep_values = state.earlier_rules[changed_at] is None
                    _add_unrecorded(state, run, earlier, past, keep_values=keep_values)
                state.earlier_rules.remove(changed_at)

    async def _verify_missing(
        self, state: ThreadState, run: RunOnThread, info: InvocationInfo, missing_at: float, driver: Driver
    ) -> None:
        """The store had nothing for the thread."""
        if (past := await _read_past(info, missing_at, driver)) is None:
            state.continuity.value = "intact"
            return
        since, earlier = await self._client.acall(driver, self._tracking, run, missing_at)
        if past.began >= since or (past.maybe_this_turn and not run.resumed):
            earlier = run.protocol.state_rules  # Any governed step would have left a state.
        lost = (past.governed and past.at >= since) or any(
            facts_of(earlier, *each) for each in past.succeeded
        )
        lost = lost or await self._client.acall(driver, self._was_erased, state)
        if lost:
            log.warning("The rule state of the thread %r is lost, so its rules fail closed.", info.thread)
        else:
            _add_unrecorded(state, run, earlier, past, keep_values=True)
        state.continuity.value = "lost" if lost else "intact"

    def _tracking(self, run: RunOnThread, now: float) -> tuple[float, StateRules]:
        """Since when the store has had a state for each of the task's threads, and the rules before then."""

        def start(stored: bytes | None) -> bytes:
            if stored is not None:
                return stored
            is_unchanged = any(
                each.id != run.id
                and each.started_at.timestamp() < now
                and each.protocol_hash == run.protocol.hash
                for each in self._store.summaries(100, task=run.task)
            )
            return json.dumps([now, run.protocol.state_rules if is_unchanged else NO_RULES]).encode()

        since, rules = json.loads(self._store.update("task rules", run.task, start) or b"")
        self._tracked_tasks.add(run.task)
        return since, rules


def erase_thread_state(store: Store, space: str) -> None:
    """Delete a thread's state. A hash of its name is kept, so that its rules fail closed if it goes on."""
    store.put(_ERASED_SPACE, {_hash_of(space): b""})
    store.drop(space)


def _hash_of(space: str) -> str:
    return hashlib.sha256(space.encode()).hexdigest()[:32]


async def _read_past(info: InvocationInfo, before: float, driver: Driver) -> ThreadPast | None:
    try:
        return await info.thread_past(before, driver)
    except Exception as error:
        raise StoreError(f"The checkpointer cannot list the thread's checkpoints: {error!r}.") from error


def _add_unrecorded(
    state: ThreadState, run: RunOnThread, earlier: StateRules, past: ThreadPast, *, keep_values: bool
) -> None:
    """Take taint from the history. Any other fact that is new since `earlier` and may have been set is unknown."""
    rules = run.protocol.state_rules
    unknown = set(new_facts_beyond(rules, earlier, past.tools))
    for kind, name in sorted({*past.succeeded, *past.failed}):
        facts = new_facts(rules, earlier, kind, name)
        if TAINTED in facts:
            source = TaintSource(tool=name, run=run.id, step=None, batches=[], at=past.at)
            state.taint[f"earlier {name}"] = source
        if (kind, name) in past.succeeded:
            unknown |= facts - {TAINTED}
    for fact in unknown:
        if keep_values:
            state.unknown[fact] = True
        else:
            state.forget(fact)
    if unknown:
        message = (
            "The thread %r is older than the rules that record %s, so the rules that read that fail closed."
        )
        log.warning(message, run.thread, ", ".join(sorted(unknown)))
