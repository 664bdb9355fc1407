"""Hot reload. A thread polls for new versions of a protocol, so a run only reads an attribute."""

import math
import threading
import weakref

from governor.clock import Clock
from governor.engine.policy import CompiledProtocol
from governor.engine.policy_provider import NO_CHECKPOINTER, PolicyProvider, unmatched_names
from governor.errors import GovernorError, ProtocolError
from governor.live_protocol.document import LOAD_LOCK, ProtocolDocument, StoredDocument, parse_stored
from governor.live_protocol.sources import ProtocolSource
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.telemetry.logs import log
from governor.util.threads import after_fork, start_daemon

POLL_SECONDS = 0.25
RENEW_SECONDS = 60.0
"""How often the stored copy of a version is written again while runs need it."""


class ProtocolWatcher(PolicyProvider):
    live = True

    def __init__(self, source: ProtocolSource, store: Store, clock: Clock) -> None:
        self._source, self._store, self._clock = source, store, clock
        self._documents = weakref.WeakKeyDictionary[CompiledProtocol, ProtocolDocument]()
        self._stored_at = weakref.WeakKeyDictionary[CompiledProtocol, float]()
        self._by_hash: weakref.WeakValueDictionary[str, CompiledProtocol] = weakref.WeakValueDictionary()
        self._document = source.load(store)
        super().__init__(self._compile(self._document))
        self._last_error: str | None = None
        self._reported: set[str] = set()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        after_fork(self, ProtocolWatcher._restart)
        # If it were left to the first version with a condition, this import would take seconds beside busy threads.
        import cel  # noqa: F401

    # The thread

    def start(self, *, at_once: bool = False) -> None:
        if self._thread is None:
            with self._lock:
                if self._thread is None:
                    self._closed = threading.Event()
                    self._thread = start_daemon("watcher", _watch, weakref.ref(self), self._closed, at_once)

    def close(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
            if thread is not None:
                self._closed.set()
        if thread is not None:
            thread.join(1)  # so that it does not open the store again

    def _restart(self) -> None:
        """Restart right after a fork, since a worker may be idle for a long time before its first run."""
        was_running, self._thread, self._lock = self._thread is not None, None, threading.Lock()
        if was_running:
            self.start()

    def poll(self) -> None:
        try:
            if (document := self._source.poll(self._store, self._document)) is not None:
                self._switch_to(document)
        except Exception as error:
            message = str(error) if isinstance(error, GovernorError) else repr(error)
            # The text of one outage's error changes from try to try.
            kind = message if isinstance(error, ProtocolError) else type(error).__name__
            if kind != self._last_error:
                name, digest = self._document.name, self._document.protocol.hash
                log.error("%s\nNew runs stay under %s as it was last loaded (%s).", message, name, digest)
            self._last_error = kind
        else:
            self._last_error = None

    def _switch_to(self, document: ProtocolDocument) -> None:
        protocol = self._compile(document)
        self._document, self._reported = document, set()
        self.on_change(protocol)
        self.current = protocol
        log.info("New runs are under %s (%s).", document.name, protocol.hash)
        if self.nodes:
            for warning in unmatched_names(
                protocol, set(self.tools), set(self.nodes), set(self.retrievers), "any wrapped graph"
            ):
                log.warning("%s: %s", document.name, warning)

    def _compile(self, document: ProtocolDocument) -> CompiledProtocol:
        with LOAD_LOCK:
            protocol = self._by_hash[document.protocol.hash] = CompiledProtocol(document.protocol)
        self._documents[protocol] = document
        return protocol

    def report_cannot_pause(self, what: str) -> None:
        """A version that arrives later must not fail every run, so this is only logged, once for each version."""
        if what not in self._reported:
            self._reported.add(what)
            log.error("%s Until then, what needs a person is refused.", NO_CHECKPOINTER.format(what=what))

    # Resumes

    def save_version(self, protocol: CompiledProtocol) -> None:
        document, now = self._documents.get(protocol), self._clock.now()
        if document is not None and not 0 <= now - self._stored_at.get(protocol, -math.inf) < RENEW_SECONDS:
            kept = protocol.state_retention
            ttl = kept and 2 * kept + RENEW_SECONDS  # Each step postpones the run's own expiry.
            self._store.put(_version_space(protocol.hash or ""), {"": document.dump()}, ttl)
            self._stored_at[protocol] = now

    def load_version(self, run_id: str, protocol_hash: str) -> CompiledProtocol | None:
        protocol = self._by_hash.get(protocol_hash)
        if protocol is None and (data := self._store.get(_version_space(protocol_hash), "")) is not None:
            try:
                document = parse_stored(StoredDocument, data, protocol_hash)
                protocol = self._compile(document.load(protocol_hash))
            except ProtocolError as error:
                raise ProtocolError(
                    f"The run {run_id} began under a protocol that this process cannot load, so it still waits. "
                    f"Resume it in a process with a newer Governor.\n{error}"
                ) from None
        return protocol if protocol is not None and protocol.task == self.current.task else None


def _version_space(protocol_hash: str) -> str:
    return make_key("protocol used", protocol_hash)


def _watch(reference: weakref.ref[ProtocolWatcher], closed: threading.Event, at_once: bool) -> None:
    """References the watcher only while it polls, and ends once the watcher is garbage collected."""
    while (at_once or not closed.wait(POLL_SECONDS)) and (watcher := reference()) is not None:
        watcher.poll()
        at_once = False
        del watcher
