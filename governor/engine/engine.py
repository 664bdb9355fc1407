"""What all the runs of one Governor share."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from governor.adapter.calls import Substitute
from governor.budget.leases import Leases
from governor.clock import Clock
from governor.engine.attempt import Attempt
from governor.engine.policy import CompiledProtocol
from governor.engine.run_manager import Runs
from governor.engine.stop_requests import Stops
from governor.health.monitor import Monitor
from governor.protocol import Protocol
from governor.registry.watcher import ProtocolSource, ProtocolWatcher
from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.telemetry.recorder import Recorder
from governor.telemetry.spans import Spans
from governor.util.threads import at_exit


class Engine:
    rulebook: CompiledProtocol
    """For runs that have yet to begin. It may be replaced at any moment, so inside a run use the run's own."""
    follower: ProtocolWatcher | None = None

    def __init__(
        self,
        protocol: Protocol | ProtocolSource | None,
        store: Store,
        *,
        clock: Clock,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        labels: Callable[[Any], Mapping[str, Any] | None] | None = None,
    ) -> None:
        feed = None
        if isinstance(protocol, ProtocolSource):
            feed, edition = protocol, protocol.first(store)
            protocol = edition.protocol
        self.rulebook = CompiledProtocol(protocol)
        self.has_asked = feed is not None or (self.rulebook.asks and self.rulebook.enforces)
        """A thread may have been left waiting for a person, even under a version that this process never knew."""
        self.store, self.clock, self.labels = store, clock, labels
        self.link = StoreClient(store)
        self.health = Monitor(self.link, self.rulebook, clock)
        self.leases = Leases(self.link)
        self.stops = Stops(self.link)
        self.spans = Spans(tracer_provider)
        self.recorder = Recorder(store, meter_provider)
        self.runs = Runs(self)
        self.known_tools: dict[str, Any] = {}
        """The tools that were wrapped, by name, for actions that name one as their target."""
        self.known_models: dict[str, Any] = {}
        self.substitutes: list[Callable[[Attempt], Substitute | None]] = []
        self.made: dict[Any, Any] = {}
        """What the adapter has built for this Governor."""
        self._warned: set[str] = set()
        at_exit(self, Engine.close)
        if feed is not None:
            self.follower = ProtocolWatcher(self, feed, edition)
            self.follower.start()

    def adopt(self, rulebook: CompiledProtocol) -> None:
        self.health.adopt(rulebook)
        self.rulebook = rulebook

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def close(self) -> None:
        if self.follower is not None:
            self.follower.close()
        self.leases.close()
        self.recorder.close()
        self.recorder.metrics.close()
        self.spans.close()
        self.store.close()
