"""What all the runs of one Governor share."""

from __future__ import annotations

import atexit
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.trace import TracerProvider

from governor.budget.leases import Leases
from governor.clock import Clock
from governor.engine.attempt import Attempt
from governor.engine.calls import Substitute
from governor.engine.link import Link
from governor.engine.recording import Recorder
from governor.engine.rulebook import Rulebook
from governor.engine.runs import Runs
from governor.engine.stops import Stops
from governor.protocol import Protocol
from governor.stores.base import Store
from governor.telemetry.spans import Spans

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    def __init__(
        self,
        protocol: Protocol | None,
        store: Store,
        *,
        clock: Clock,
        tracer_provider: TracerProvider | None = None,
        labels: Callable[[Any], Mapping[str, Any] | None] | None = None,
    ) -> None:
        self.rulebook = Rulebook(protocol)
        self.store, self.clock, self.labels = store, clock, labels
        self.link = Link(store)
        self.leases = Leases(store)
        self.stops = Stops(self.link)
        self.spans = Spans(tracer_provider)
        self.recorder = Recorder(store)
        self.runs = Runs(self)
        self.known_tools: dict[str, Any] = {}
        """The tools that were wrapped, by name, for actions that name one as their target."""
        self.known_models: dict[str, Any] = {}
        self.substitutes: list[Callable[[Attempt], Substitute | None]] = []
        self.made: dict[Any, Any] = {}
        """What the adapter has built for this Governor."""
        self._warned: set[str] = set()
        _engines.add(self)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def close(self) -> None:
        self.leases.settle_owed()
        self.recorder.flush(insist=True)
        self.spans.close()
        self.store.close()


@atexit.register
def _close_all() -> None:
    for engine in list(_engines):
        engine.close()
