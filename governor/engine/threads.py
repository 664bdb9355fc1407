"""Opens and saves the rule state of threads, and tells a thread whose state is lost from one that never had any."""

import hashlib
import json
import threading
import time
from collections.abc import Mapping

from governor.adapter.context import InvocationInfo, ThreadPast
from governor.engine.policy import CompiledProtocol
from governor.engine.state import ThreadState
from governor.errors import StoreError
from governor.stores.base import Store
from governor.stores.client import PROBE_SECONDS, StoreClient
from governor.stores.keys import make_key
from governor.telemetry.logs import log
from governor.util.drivers import Driver
from governor.util.threads import after_fork, start_daemon

_ERASED_SPACE = "erased threads"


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

    def load(self, state: ThreadState, task: str, info: InvocationInfo, run_id: str) -> None:
        """Blocks, and raises `StoreError`."""
        was_stored = state.load()
        if state.continuity.value is not None:
            if state.ttl is not None:
                state.continuity.value = state.continuity.value  # Each use postpones its expiry.
        elif was_stored:
            state.continuity.value = "intact"
        elif info.checkpointed:
            state.continuity.value = info.started_at
            if task not in self._tracked_tasks:
                self._client.try_call(self._tracking, task, info.started_at, run_id)
        elif self._was_erased(state):
            state.continuity.value = "lost"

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

    # Lost state

    async def verify(
        self,
        state: ThreadState,
        protocol: CompiledProtocol,
        info: InvocationInfo,
        run_id: str,
        driver: Driver,
    ) -> None:
        """If the store had nothing for the thread, decide whether it should have. Raises `StoreError`."""
        if not isinstance(missing_at := state.continuity.value, float) or not info.checkpointed:
            return
        try:
            past = await info.thread_past(missing_at, driver)
        except Exception as error:
            raise StoreError(f"The checkpointer cannot list the thread's checkpoints: {error!r}.") from error
        if past is None:
            state.continuity.value = "intact"
            return
        since, had_runs = await self._client.acall(driver, self._tracking, protocol.task, missing_at, run_id)
        if any(protocol.keeps_state_of(kind, name) for kind, name in past.succeeded):
            lost = True
        elif past.at >= since:
            lost = past.governed  # Each governed turn since then has left a state.
        else:
            # It is older than all that the store knows, so either the store or the protocol is new.
            lost = not (had_runs or past.maybe_this_turn or _shows_every_step(past, protocol))
        lost = lost or await self._client.acall(driver, self._was_erased, state)
        state.continuity.value = "lost" if lost else "intact"
        if lost:
            log.warning("The rule state of the thread %r is lost, so its rules fail closed.", info.thread)

    def _tracking(self, task: str, now: float, run_id: str) -> tuple[float, bool]:
        """Since when the store has had a state for each of the task's threads, and whether it had runs by then."""

        def start(stored: bytes | None) -> bytes:
            if stored is not None:
                return stored
            earlier = (each for each in self._store.summaries(100, task=task) if each.id != run_id)
            return json.dumps([now, any(each.started_at.timestamp() < now for each in earlier)]).encode()

        since, had_runs = json.loads(self._store.update("tracked tasks", task, start) or b"")
        self._tracked_tasks.add(task)
        return since, had_runs


def erase_thread_state(store: Store, space: str) -> None:
    """Delete a thread's state. A hash of its name is kept, so that its rules fail closed if it goes on."""
    store.put(_ERASED_SPACE, {_hash_of(space): b""})
    store.drop(space)


def _hash_of(space: str) -> str:
    return hashlib.sha256(space.encode()).hexdigest()[:32]


def _shows_every_step(past: ThreadPast, protocol: CompiledProtocol) -> bool:
    """Whether the history would show any step that has left a state."""
    return past.tools is not None and protocol.state_writers() <= past.tools
