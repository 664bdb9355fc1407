"""Following a protocol that changes. A thread puts each new version in place, so a run only reads an attribute."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from governor.engine.approvals import NO_CHECKPOINTER
from governor.engine.policy import CompiledProtocol
from governor.engine.unmatched import unmatched
from governor.errors import GovernorError, ProtocolError
from governor.registry.document import LOADING, ProtocolDocument
from governor.stores.keys import make_key
from governor.telemetry.logs import log
from governor.util.threads import after_fork, start_daemon

if TYPE_CHECKING:
    from governor.engine.engine import Engine
    from governor.stores.base import Store

LOOK_SECONDS = 0.25
RENEW_SECONDS = 60.0
"""How often the stored copy of a version is written again while runs need it."""


class ProtocolSource(ABC):
    """Where versions come from."""

    @abstractmethod
    def first(self, store: Store) -> ProtocolDocument: ...

    @abstractmethod
    def news(self, store: Store, held: ProtocolDocument) -> ProtocolDocument | None:
        """The version that should replace `held`, if any. Raises for as long as something is wrong."""


@dataclass
class _Used:
    edition: ProtocolDocument
    stored_at: float = float("-inf")


class ProtocolWatcher:
    def __init__(self, engine: Engine, feed: ProtocolSource, edition: ProtocolDocument) -> None:
        self._engine, self._feed, self._edition = engine, feed, edition
        self._used = weakref.WeakKeyDictionary({engine.rulebook: _Used(edition)})
        self._by_hash = weakref.WeakValueDictionary({engine.rulebook.hash: engine.rulebook})
        self.tools: set[str] = set()
        self.nodes: set[str] = set()
        """The names in all the graphs that were wrapped, which each new version is compared with."""
        self._trouble: str | None = None
        self._told: set[str] = set()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        after_fork(self, ProtocolWatcher._restart)
        # Left to the first version with a condition, this import takes seconds beside threads that are busy.
        import cel  # noqa: F401

    # The thread

    def start(self, *, at_once: bool = False) -> None:
        if self._thread is None:
            with self._lock:
                if self._thread is None:
                    self._closed = threading.Event()
                    self._thread = start_daemon("follow", _follow, weakref.ref(self), self._closed, at_once)

    def close(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
            if thread is not None:
                self._closed.set()
        if thread is not None:
            thread.join(1)  # so that it does not open the store again

    def _restart(self) -> None:
        """At once, since a forked worker may be idle for long before its first run."""
        was_following, self._thread, self._lock = self._thread is not None, None, threading.Lock()
        if was_following:
            self.start()

    def look(self) -> None:
        engine = self._engine
        try:
            if (edition := self._feed.news(engine.store, self._edition)) is not None:
                self._adopt(edition)
        except Exception as error:
            trouble = str(error) if isinstance(error, GovernorError) else repr(error)
            # The words of one outage change from try to try.
            kind = trouble if isinstance(error, ProtocolError) else type(error).__name__
            if kind != self._trouble:
                held = self._edition
                log.error(
                    "%s\nNew runs stay under %s as it was last loaded (%s).",
                    trouble,
                    held.name,
                    held.protocol.hash,
                )
            self._trouble = kind
        else:
            self._trouble = None

    def _adopt(self, edition: ProtocolDocument) -> None:
        rulebook = self._compiled(edition)
        self._edition, self._told = edition, set()
        self._engine.adopt(rulebook)
        log.info("New runs are under %s (%s).", edition.name, rulebook.hash)
        if self.nodes:
            tools = {*self.tools, *self._engine.known_tools}
            for warning in unmatched(tools, set(self.nodes), rulebook, "any wrapped graph"):
                log.warning("%s: %s", edition.name, warning)

    def _compiled(self, edition: ProtocolDocument) -> CompiledProtocol:
        with LOADING:
            rulebook = self._by_hash[edition.protocol.hash] = CompiledProtocol(edition.protocol)
        self._used[rulebook] = _Used(edition)
        return rulebook

    def cannot_ask(self, what: str) -> None:
        """Log, once for each version, that `what` needs a person in a graph that cannot pause."""
        if what not in self._told:
            self._told.add(what)
            log.error("%s Until then, what needs a person is refused.", NO_CHECKPOINTER.format(what=what))

    # Resumes. These block on the store.

    def keep(self, rulebook: CompiledProtocol) -> None:
        """Leave a run's version where the process that resumes it will look."""
        used, now = self._used.get(rulebook), self._engine.clock.now()
        if used is not None and not 0 <= now - used.stored_at < RENEW_SECONDS:
            ttl = 2 * rulebook.retention + RENEW_SECONDS  # Each step puts off the run's own expiry.
            self._engine.store.put(_kept(rulebook.hash or ""), {"": used.edition.dump()}, ttl)
            used.stored_at = now

    def rulebook_of(self, run_id: str, began_under: str) -> CompiledProtocol | None:
        """The version that a run began under, or `None` if nobody kept it."""
        rulebook = self._by_hash.get(began_under)
        if rulebook is None and (data := self._engine.store.get(_kept(began_under), "")) is not None:
            try:
                rulebook = self._compiled(ProtocolDocument.load(data, began_under))
            except ProtocolError as error:
                raise ProtocolError(
                    f"The run {run_id} began under a protocol that this process cannot load, so it still waits. "
                    f"Resume it in a process with a newer Governor.\n{error}"
                ) from None
        return rulebook if rulebook is not None and rulebook.task == self._engine.rulebook.task else None


def _kept(protocol_hash: str) -> str:
    return make_key("protocol used", protocol_hash)


def _follow(reference: weakref.ref[ProtocolWatcher], closed: threading.Event, at_once: bool) -> None:
    """It holds its Governor only while it looks, and ends once that is gone."""
    while (at_once or not closed.wait(LOOK_SECONDS)) and (follower := reference()) is not None:
        follower.look()
        at_once = False
        del follower
