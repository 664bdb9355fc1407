"""Lets one invocation at a time continue a run on a thread: a lease with a fencing token.

The lock is a key in the run's own space. Each save of the run's state is conditional on that key, so it needs no
round trip of its own, and an invocation that has been replaced can no longer claim a call. Clocks decide only
when a holder is presumed dead, so a wrong one can end an invocation early.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from governor.clock import Clock
from governor.errors import ResumeConflict
from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.stores.keys import make_key
from governor.util.threads import after_fork, start_daemon

HEARTBEAT_SECONDS = 1.0
EXPIRY_SECONDS = 5.0
"""A lock that has not been written for this long can be taken over."""
MARKER_SECONDS = 30 * 86400.0
"""How long the store remembers that a lock was taken over, or that a resume has been made."""

LockState = Literal["first", "resume", "ended", "open"]
"""Held by the invocation of new input or by a resume; released by a resume that came to its end, or otherwise."""


class LockValue(NamedTuple):
    token: str
    state: str
    at: float

    @classmethod
    def parse(cls, value: bytes) -> "LockValue":
        token, state, at, _ = value.decode().split()
        return cls(token, state, float(at))

    def dump(self) -> bytes:
        """Each is different, whatever the clock says, so that a waiter sees a live holder's writes."""
        return f"{self.token} {self.state} {self.at} {os.urandom(4).hex()}".encode()

    @property
    def is_held(self) -> bool:
        return self.state in ("first", "resume")


class RunLock:
    """Its methods block on the store, and may raise `StoreError`."""

    def __init__(self, store: Store, clock: Clock, thread: str, namespace: str, *, resuming: bool) -> None:
        self._store, self._clock, self._thread = store, clock, thread
        self.key, self.space = make_key("lock", make_key(thread, namespace)), ""
        self.ttl: float | None = None
        self.lost = False
        """Another invocation has taken the run over."""
        self.is_busy: Callable[[], bool] = bool
        """Whether it needs a heartbeat now. An idle holder, such as a stream that nobody reads, lets it expire."""
        self._token, self._mutex = os.urandom(8).hex(), threading.Lock()
        self._state: LockState = "resume" if resuming else "first"
        self._value: bytes | None = None
        self._created_at = self._written_at = clock.now()
        self._renew_at = time.monotonic() + HEARTBEAT_SECONDS
        self._waiting: tuple[float, bytes | None] | None = None
        """Since when it has waited, and for which value."""
        self._met_resume = False

    def conflict(self) -> ResumeConflict:
        if self.lost:
            return ResumeConflict(
                f"A resume has taken over the thread {self._thread!r}, because this call seemed to have ended. "
                "Read the thread's state for the outcome."
            )
        return ResumeConflict(
            f"Another call was continuing the thread {self._thread!r}, so this resume was not applied. "
            "Read the thread's state, and resume it again if it still waits."
        )

    # Taking it, for a resume

    def try_acquire(self, progress_key: str | None) -> bool:
        """Returns false if it has to be tried again, and raises `ResumeConflict` once another call has won.

        `progress_key` exists once the run has been saved. It is `None` for a run that starts with this resume.
        """
        value = self._store.get(self.space, self.key)
        holder = None if value is None else LockValue.parse(value)
        unsaved = value is None and progress_key and self._store.get(self.space, progress_key) is None
        if unsaved or (holder is not None and holder.is_held):
            if not self._has_expired(value, holder):
                return False
            # The holder may only be paused, and may wake when the run's space has been deleted.
            marker = {
                holder.token if holder else "": LockValue(self._token, self._state, self._clock.now()).dump()
            }
            self._store.put(self._takeover_space(), marker, MARKER_SECONDS)
        elif self._met_resume and (holder is None or holder.state == "ended"):
            # This answer was meant for the question that the other resume has answered, not for the next one.
            raise self.conflict()
        if (found := self._put_if(value, {})) == value:
            return True
        self._met_resume |= found is None or LockValue.parse(found).state in ("resume", "ended")
        return False

    @property
    def has_waited(self) -> bool:
        return self._waiting is not None or self._met_resume

    def give_up(self) -> None:
        """Delete the lock of a run that will not start, because another resume came first."""
        self._store.put(self.space, {self.key: None}, self.ttl)
        self._value, self._met_resume = None, True

    def _has_expired(self, value: bytes | None, holder: LockValue | None) -> bool:
        self._met_resume |= holder is not None and holder.state == "resume"
        since, first_seen = self._waiting = self._waiting or (time.monotonic(), value)
        if holder is not None and self._clock.now() - holder.at >= EXPIRY_SECONDS:
            return True
        timed_out = time.monotonic() - since >= EXPIRY_SECONDS
        if value != first_seen and (timed_out or self._met_resume):
            raise self.conflict()
        return timed_out

    # Holding it

    def write(self, values: Mapping[str, bytes | None]) -> None:
        """Store `values` and renew the lock, atomically. Raises `ResumeConflict` if it has been lost."""
        with self._mutex:
            expected = self._value
            if expected is None and self.is_stale and not self.lost:
                self.lost = self._was_taken_over()
            while not self.lost:
                if (found := self._put_if(expected, values)) == expected:
                    return
                if self._is_shared(found):
                    self._store.put(self.space, values, self.ttl)
                    return
                # One of its own values is from a write whose reply was lost.
                self.lost, expected = not (self._is_own(found) or self._may_replace(found)), found
            raise self.conflict()

    def is_held(self) -> bool:
        """It asks the store only if the lock may have been taken over since its last write."""
        if self.is_stale or self.is_released:
            try:
                self.write({})
            except ResumeConflict:
                return False
        return not self.lost

    def release(self, *, ended: bool) -> None:
        """After `ended`, the resumes that were waiting for it are duplicates."""
        self._state = "ended" if ended and self._state == "resume" else "open"
        if self._value is not None:
            self.is_held()

    @property
    def is_released(self) -> bool:
        return self._state in ("ended", "open")

    def heartbeat(self) -> None:
        """By real time, since a waiter watches in real time whichever clock the protocol runs on."""
        if time.monotonic() >= self._renew_at and not self.is_released and self.is_busy():
            with contextlib.suppress(ResumeConflict):
                self.write({})

    @property
    def is_stale(self) -> bool:
        """Whether it was written so long ago that it may have been taken over since."""
        return time.monotonic() >= self._renew_at or self._clock.now() >= self._written_at + HEARTBEAT_SECONDS

    def _put_if(self, expected: bytes | None, values: Mapping[str, bytes | None]) -> bytes | None:
        now = self._clock.now()
        new = LockValue(self._token, self._state, now).dump()
        found = self._store.put_if(self.space, self.key, expected, {**values, self.key: new}, self.ttl)
        if found in (expected, new):
            self._value, self._written_at, self._renew_at = new, now, time.monotonic() + HEARTBEAT_SECONDS
            return expected
        return found

    def _is_own(self, value: bytes | None) -> bool:
        return value is not None and LockValue.parse(value).token == self._token

    def _is_shared(self, value: bytes | None) -> bool:
        """Two inputs at once on one thread of one run are not resumes of each other, so both go on."""
        if value is None or self._value is not None or self._is_own(value):
            return False
        return self._state == LockValue.parse(value).state == "first"

    def _may_replace(self, value: bytes | None) -> bool:
        if value is None:
            # New input, or a store that has lost its data, does not stop an invocation that is under way.
            return not (self.is_released or self._was_taken_over())
        holder = LockValue.parse(value)
        return self._value is None and (not holder.is_held or holder.at + EXPIRY_SECONDS < self._created_at)

    def _was_taken_over(self) -> bool:
        markers = self._store.get_all(self._takeover_space())
        # A holder that had not written yet has no token in the store to be named by.
        unnamed = markers.get("") if self._value is None else None
        return self._token in markers or bool(unnamed and LockValue.parse(unnamed).at >= self._created_at)

    def _takeover_space(self) -> str:
        return make_key("takeover", self.space, self.key)


class Heartbeats:
    """One thread renews all the locks of a Governor. It ends when there are none."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._reset()
        after_fork(self, Heartbeats._reset)

    def _reset(self) -> None:
        self._mutex, self._has_thread = threading.Lock(), False
        self._locks: weakref.WeakSet[RunLock] = weakref.WeakSet()

    def add(self, lock: RunLock) -> None:
        with self._mutex:
            self._locks.add(lock)
            if not self._has_thread:
                self._has_thread = True
                start_daemon("heartbeat", self._work)

    def discard(self, lock: RunLock) -> None:
        with self._mutex:
            self._locks.discard(lock)

    def _work(self) -> None:
        while self._renew_all():
            time.sleep(HEARTBEAT_SECONDS / 2)

    def _renew_all(self) -> bool:
        with self._mutex:
            if not (locks := list(self._locks)):
                self._has_thread = False
        for lock in locks:
            self._client.try_call(lock.heartbeat)
        return bool(locks)
