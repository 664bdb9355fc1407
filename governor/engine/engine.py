"""The services that all the runs of one Governor share."""

import functools
import time
import warnings
from collections.abc import Callable, Sequence

from opentelemetry.trace import TracerProvider

from governor.budget.history import model_histories
from governor.budget.leases import Leases
from governor.budget.reserves import SharedReserves
from governor.budget.spend import SpendBuffer
from governor.clock import BackdatedClock, Clock
from governor.engine.interceptor import CallInterceptor
from governor.engine.policy import CompiledProtocol
from governor.engine.policy_provider import PolicyProvider
from governor.engine.reply_taint import ReplyTaint
from governor.engine.run_lock import Heartbeats
from governor.engine.stop_requests import StopRequests
from governor.engine.threads import ThreadStates
from governor.events import ApprovalRequest, StoreDownEvent, StoreRecoveredEvent
from governor.health.monitor import HealthMonitor
from governor.stores.base import Balance, Store
from governor.stores.client import StoreClient
from governor.stores.refresher import Refresher
from governor.telemetry.event_bus import EventBus
from governor.telemetry.recorder import NullRecorder, Recorder, StepListener
from governor.telemetry.run_writer import IndexTerms
from governor.telemetry.spans import SpanFactory
from governor.util.threads import at_exit


class Engine:
    def __init__(
        self,
        policies: PolicyProvider,
        client: StoreClient,
        clock: Clock,
        *,
        listeners: Sequence[StepListener] | None = None,
        index_terms: IndexTerms | None = None,
        tracer_provider: TracerProvider | None = None,
        approver: Callable[[ApprovalRequest], object] | None = None,
    ) -> None:
        """Without `listeners`, nothing is recorded."""
        self.policies, self.client, self.clock = policies, client, clock
        self.approver = approver
        self.timestamp = clock.now if isinstance(clock, BackdatedClock) else time.time
        """Dates runs and steps. A test's clock may stand still, and so would leave them in no order."""
        self.store: Store = client.store
        self.interceptors: list[CallInterceptor] = []
        """These see the calls of every run."""
        refresher = Refresher(client)
        self.health = HealthMonitor(
            client, refresher, clock, policies.current.config, policies.current.redact_detail
        )
        self.leases = Leases(client)
        self.spend = SpendBuffer(client)
        self.threads = ThreadStates(client)
        self.reply_taint = ReplyTaint()
        self.heartbeats = Heartbeats(client)
        self.model_history = model_histories()
        self.reserves = SharedReserves()
        self.known_balances: dict[tuple[str, str], Balance] = {}
        """By ledger and key, as last seen, for the caps that can switch models."""
        self.stop_requests = StopRequests(client, refresher)
        self.spans = SpanFactory(tracer_provider)
        self.recorder = (
            NullRecorder(client)
            if listeners is None
            else Recorder(client, listeners, index_terms, self.spend.flush)
        )
        self.events = EventBus(listeners or ())
        client.on_change = functools.partial(_report_store, self.events, policies.current.task)
        self._warned: set[str] = set()
        at_exit(self, Engine.close)
        policies.on_change = self._on_protocol_change
        policies.start()

    def warn_once(self, message: str, stacklevel: int = 1) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=stacklevel + 1)

    def close(self) -> None:
        self.policies.close()
        self.stop_requests.open_runs.clear()
        self.leases.close()
        self.threads.close()
        self.recorder.close()
        self.spend.close()
        self.events.close()
        self.spans.close()
        self.client.close()

    def _on_protocol_change(self, protocol: CompiledProtocol) -> None:
        self.health.configure(protocol.config, protocol.redact_detail)


def _report_store(events: EventBus, task: str, reason: str | None) -> None:
    events.emit(
        StoreRecoveredEvent(task=task) if reason is None else StoreDownEvent(task=task, reason=reason)
    )
