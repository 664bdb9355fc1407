"""What one Governor knows of its tools' health. It copies the store's records, so that a call need not ask."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from governor.clock import Clock
from governor.engine.recovery.dispatch import RECOVERING
from governor.health import circuit_breaker, pins, slo
from governor.health.circuit_breaker import Breaker, FailedProbe
from governor.health.definitions import ToolDefinition
from governor.health.pins import Drift, Pin
from governor.health.probes import refresh
from governor.health.repository import tick
from governor.stores.client import StoreClient
from governor.util.drivers import Driver
from governor.util.serialization import to_payload

if TYPE_CHECKING:
    from governor.engine.policy import CompiledProtocol
    from governor.health.check_tools import Listing, ToolProbe

TRUSTED_SECONDS = 30.0
"""The least time for which other processes go by a failed probe."""
MAX_COPIES = 4096


class Monitor:
    def __init__(self, link: StoreClient, rulebook: CompiledProtocol, clock: Clock) -> None:
        self.link, self.clock = link, clock
        self.pins = pins.pins_of(link.store, rulebook.task)
        self.adopt(rulebook)
        self.listings: dict[str, Listing] = {}
        """By tool, the function that lists it. This and `probes` are what `check_tools` was given."""
        self.probes: dict[str, ToolProbe] = {}
        self._pins: dict[str, _Copy] = {}
        self._breakers: dict[str, Breaker] = {}
        self._failed: dict[str, FailedProbe] = {}
        self._read_at: object = None

    def adopt(self, rulebook: CompiledProtocol) -> None:
        """The records are the task's, so a new version of its protocol finds them as they were."""
        self.rulebook = rulebook
        store, task, ttl = self.link.store, rulebook.task, rulebook.retention
        self.breakers = circuit_breaker.breakers_of(store, task, ttl)
        self.failed_probes = circuit_breaker.failed_probes_of(store, task, ttl)
        self.windows = slo.windows_of(store, task, ttl)

    # Being down

    async def look(self, tools: Callable[[], Collection[str]], driver: Driver) -> None:
        """Bring up to date what `outage` says of some tools."""
        if self.listings or self.probes:
            await refresh({probe for tool in tools() for probe in self._own(tool)}, driver)
        if (now := tick(self.clock)) != self._read_at:
            await self.link.atry_call(driver, self.read)
            self._read_at = now

    def read(self) -> None:
        self._breakers, self._failed = self.breakers.all(), self.failed_probes.all()

    @property
    def all_well(self) -> bool:
        return not (self._breakers or self._failed or self.listings or self.probes)

    def outage(self, tool: str, rulebook: CompiledProtocol) -> str | None:
        """Why a call to the tool would be refused now, as far as this process knows."""
        breaker = self._breakers.get(tool)
        is_open = breaker is not None and breaker.wait(self.clock.now()) > 0
        if breaker and is_open and rulebook.policy("tool", tool).entry.circuit_breaker:
            return breaker.reason
        return self.probe_failure(tool)

    def withholds(self, tool: str, rulebook: CompiledProtocol) -> bool:
        """Whether a model should not be offered the tool. One that something else answers for is still of use."""
        if self.outage(tool, rulebook) is None:
            return False
        rule = rulebook.policy("tool", tool).on_failure.get("TOOL_UNAVAILABLE")
        return rule is None or rule.fallback_action not in RECOVERING

    def probe_failure(self, tool: str) -> str | None:
        if own := self._own(tool):
            return next(filter(None, (probe.failure_of(tool) for probe in own)), None)
        failed = self._failed.get(tool)
        return failed.reason if failed and self.clock.now() < failed.until else None

    def note_breaker(self, tool: str, breaker: Breaker | None) -> None:
        if breaker is None:
            self._breakers.pop(tool, None)
        else:
            self._breakers[tool] = breaker

    def publish(self, tools: Collection[str]) -> None:
        """Tell the other processes what this one's probes have found. Waits for the store."""
        stored = self.failed_probes.all()
        for tool in tools:
            if reason := self.probe_failure(tool):
                seconds = max(TRUSTED_SECONDS, *(probe.pace.every for probe in self._own(tool)))
                self.failed_probes.put(tool, FailedProbe(reason=reason, until=self.clock.now() + seconds))
            elif tool in stored:
                self.failed_probes.put(tool, None)

    async def called(self, tool: str, driver: Driver, *, failed: bool) -> None:
        """A failure is a reason to probe again, and a success ends what another process's probe found."""
        if failed:
            for probe in self._own(tool):
                probe.due_at = 0.0
        elif self._failed.pop(tool, None):
            await self.link.atry_call(driver, self.failed_probes.put, tool, None)

    def _own(self, tool: str) -> list[Listing | ToolProbe]:
        return [probe for probe in (self.listings.get(tool), self.probes.get(tool)) if probe]

    # Drifting

    async def drift(
        self, tool: str, shown: Callable[[], Mapping[str, Any] | None], driver: Driver, *, served: bool
    ) -> Drift | None:
        """While the store is down, the last copy of the pin is used."""
        copy, now = self._pins.get(tool), tick(self.clock)
        if copy is None or copy.read_at != now:
            await self.link.atry_call(driver, self._read_pin, tool)
            copy = self._pins.get(tool) or self._keep(tool, None)
            copy.read_at = now
        if not (served or (copy.pin and copy.pin.checked)) or (definition := shown()) is None:
            return None
        key = to_payload(definition).hash, served
        if key in copy.drifts:
            return copy.drifts[key]
        held = ToolDefinition.of(definition)
        if not copy.knows(held):
            copy = await self.link.atry_call(driver, self.sight, tool, held, checked=False) or copy
        drift = copy.pin.drift(held, served=served) if copy.pin else None
        if copy.knows(held):
            copy.drifts[key] = drift
        return drift

    def sight(self, tool: str, seen: ToolDefinition, *, checked: bool) -> _Copy:
        return self._keep(tool, pins.sight(self.pins, tool, seen, checked=checked))

    def _read_pin(self, tool: str) -> None:
        self._keep(tool, self.pins.get(tool))

    def _keep(self, tool: str, pin: Pin | None) -> _Copy:
        copy = self._pins.get(tool)
        if copy is None or pin is None or copy.pin != pin:
            if len(self._pins) >= MAX_COPIES:
                self._pins.clear()
            copy = self._pins[tool] = _Copy(pin, tick(self.clock))
        return copy


class _Copy:
    """A pin as it was last read, and the verdicts that have been worked out from it."""

    def __init__(self, pin: Pin | None, read_at: object) -> None:
        self.pin, self.read_at = pin, read_at
        self.drifts: dict[tuple[str, bool], Drift | None] = {}

    def knows(self, definition: ToolDefinition) -> bool:
        return self.pin is not None and self.pin.knows(definition.digest)
