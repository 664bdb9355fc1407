"""What one Governor knows of its tools' health. It caches the store's records, so that a call need not read them."""

import functools
import math
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from governor.clock import Clock
from governor.health import circuit_breaker, pins, slo
from governor.health.circuit_breaker import BreakerState, FailedProbe
from governor.health.definitions import ToolDefinition
from governor.health.pins import Drift, Pin
from governor.health.probes import Probe, run_due_probes
from governor.protocol import Protocol
from governor.stores.client import StoreClient
from governor.stores.refresher import Refresher
from governor.util.drivers import Driver
from governor.util.serialization import to_payload

MIN_FAILED_PROBE_SECONDS = 30.0
"""How long, at least, other processes rely on a failed probe."""
MAX_CACHED_PINS = 4096
CACHE_SECONDS = 1.0
_NEVER = (-math.inf, -math.inf)


class CachedPin:
    """A pin as it was last read, and the verdicts that have been worked out from it."""

    def __init__(self, pin: Pin | None, read_at: tuple[float, float]) -> None:
        self.pin, self.read_at = pin, read_at
        self.drifts: dict[tuple[str, bool], Drift | None] = {}

    def has_seen(self, definition: ToolDefinition) -> bool:
        return self.pin is not None and self.pin.knows(definition.digest)


class HealthMonitor:
    def __init__(
        self,
        client: StoreClient,
        refresher: Refresher,
        clock: Clock,
        protocol: Protocol,
        redact: Callable[[str], str],
    ) -> None:
        self.client, self._refresher, self.clock = client, refresher, clock
        self.pins = pins.pin_repository(client.store, protocol.task)
        self.configure(protocol, redact)
        self.listings: dict[str, Probe] = {}
        """By tool, the function that lists it. This and `probes` are what `check_tools` was given."""
        self.probes: dict[str, Probe] = {}
        self._pins: dict[str, CachedPin] = {}
        self._breakers: dict[str, BreakerState] = {}
        self._failed: dict[str, FailedProbe] = {}
        self._read_at = _NEVER

    def configure(self, protocol: Protocol, redact: Callable[[str], str]) -> None:
        """The records belong to the task, so a new version of its protocol finds them as they were."""
        self.protocol, self.redact = protocol, redact
        where = self.client.store, protocol.task, protocol.telemetry.retention
        self.breakers = circuit_breaker.breaker_repository(*where)
        self.model_breakers = circuit_breaker.model_breaker_repository(*where)
        self.failed_probes = circuit_breaker.failed_probe_repository(*where)
        self.windows = slo.window_repository(*where)

    def _now_if_stale(self, read_at: tuple[float, float]) -> tuple[float, float] | None:
        """A cached record expires in real time or by the protocol's clock, whichever comes first."""
        now = time.monotonic(), self.clock.now()
        fresh = now[0] - read_at[0] < CACHE_SECONDS and abs(now[1] - read_at[1]) < CACHE_SECONDS
        return None if fresh else now

    # Outages

    async def refresh(self, tools: Callable[[], Collection[str]], driver: Driver) -> None:
        """Bring up to date what `outage` returns for some tools."""
        if self.listings or self.probes:
            await run_due_probes({probe for tool in tools() for probe in self._probes_of(tool)}, driver)
        if now := self._now_if_stale(self._read_at):
            await self._refresher.refresh(driver, "outages", self.read_outages)
            self._read_at = now

    def read_outages(self) -> None:
        self._breakers, self._failed = self.breakers.all(), self.failed_probes.all()

    @property
    def is_idle(self) -> bool:
        """Whether no tool has a breaker, a probe or a failure to look at."""
        return not (self._breakers or self._failed or self.listings or self.probes)

    def outage(self, tool: str, *, has_breaker: bool) -> str | None:
        """Why a call to the tool would be refused now, as far as this process knows."""
        breaker = self._breakers.get(tool)
        if has_breaker and breaker is not None and breaker.seconds_until_trial(self.clock.now()) > 0:
            return breaker.reason
        return self.probe_failure(tool)

    def probe_failure(self, tool: str) -> str | None:
        if probes := self._probes_of(tool):
            return next(filter(None, (probe.failures.get(tool) for probe in probes)), None)
        failed = self._failed.get(tool)
        return failed.reason if failed and self.clock.now() < failed.until else None

    def note_breaker(self, tool: str, breaker: BreakerState | None) -> None:
        if breaker is None:
            self._breakers.pop(tool, None)
        else:
            self._breakers[tool] = breaker

    def publish(self, tools: Collection[str]) -> None:
        """Store what this process's probes have found, for the others. Blocks on the store."""
        stored = self.failed_probes.all()
        for tool in tools:
            if reason := self.probe_failure(tool):
                intervals = (probe.schedule.every for probe in self._probes_of(tool))
                until = self.clock.now() + max(MIN_FAILED_PROBE_SECONDS, *intervals)
                self.failed_probes.put(tool, FailedProbe(reason=reason, until=until))
            elif tool in stored:
                self.failed_probes.put(tool, None)

    async def note_call(self, tool: str, driver: Driver, *, failed: bool) -> None:
        """A failure is a reason to probe again, and a success clears what another process's probe found."""
        if failed:
            for probe in self._probes_of(tool):
                probe.due_at = 0.0
        elif self._failed.pop(tool, None):
            await self._refresher.refresh(driver, ("probe", tool), lambda: self.failed_probes.put(tool, None))

    def _probes_of(self, tool: str) -> list[Probe]:
        return [probe for probe in (self.listings.get(tool), self.probes.get(tool)) if probe]

    # Changed definitions

    async def drift(
        self, tool: str, describe: Callable[[], Mapping[str, Any]] | None, driver: Driver, *, remote: bool
    ) -> Drift | None:
        """While the store is down or slow, the cached pin is used."""
        cached = self._pins.get(tool)
        if (now := self._now_if_stale(cached.read_at if cached else _NEVER)) or cached is None:
            read = functools.partial(self._read_pin, tool)
            if remote and cached is None:  # Its server can change it at any time, so the rule needs the pin.
                await self.client.atry_call(driver, read)
            else:
                await self._refresher.refresh(driver, ("pin", tool), read, has_copy=cached is not None)
            cached = self._pins.get(tool) or self._cache(tool, None)
            cached.read_at = now or cached.read_at
        if describe is None or not (remote or (cached.pin and cached.pin.checked)):
            return None
        key = to_payload(described := describe()).hash, remote
        if key in cached.drifts:
            return cached.drifts[key]
        definition = ToolDefinition.of(described)
        if not cached.has_seen(definition):
            note = functools.partial(self.note_definition, tool, definition, checked=False)
            await self._refresher.refresh(driver, ("definition", tool, key), note)
            cached = self._pins.get(tool, cached)
        drift = cached.pin.drift(definition, remote=remote) if cached.pin else None
        if cached.has_seen(definition):
            cached.drifts[key] = drift
        return drift

    def _read_pin(self, tool: str) -> None:
        self._cache(tool, self.pins.get(tool))

    def note_definition(self, tool: str, definition: ToolDefinition, *, checked: bool) -> CachedPin:
        """Store an observed definition. A tool's first one is pinned."""

        def observe(pin: Pin | None) -> Pin:
            return (pin or Pin(pinned=definition)).with_observed(definition, checked=checked)

        return self._cache(tool, observe(self.pins.update(tool, observe)[1]))

    def _cache(self, tool: str, pin: Pin | None) -> CachedPin:
        cached = self._pins.get(tool)
        if cached is None or pin is None or cached.pin != pin:
            if len(self._pins) >= MAX_CACHED_PINS:
                self._pins.clear()
            cached = self._pins[tool] = CachedPin(pin, (time.monotonic(), self.clock.now()))
        return cached
