"""`gov.check_tools`: pins tools, sets their probes, and gives a verdict on each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from governor.errors import GovernorError, ProtocolError
from governor.health.definitions import ToolDefinition, ToolVerdict
from governor.health.monitor import Monitor
from governor.health.probes import Pace, Probe, refresh
from governor.util.drivers import Driver, Outcome
from governor.util.messages import did_you_mean

Probes = Mapping[str, Callable[[], Any] | Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Described:
    """A tool, as an adapter presents it."""

    definition: ToolDefinition
    idempotent: bool
    try_out: Callable[[Mapping[str, Any]], Any]
    """Calls the tool, ungoverned. It raises if the tool fails, and may give an awaitable."""


Describe = Callable[[Any], dict[str, Described]]


class ToolProbe(Probe):
    def __init__(self, monitor: Monitor, tool: str, work: Callable[[], Any], pace: Pace) -> None:
        super().__init__(work, pace, monitor.clock)
        self._monitor, self._tool = monitor, tool
        self._failure: str | None = None

    def failure_of(self, tool: str) -> str | None:
        return self._failure

    def take(self, outcome: Outcome) -> None:
        if outcome.error is not None:
            self._failure = f"its probe failed ({_worded(self._monitor, outcome.error)})"
        else:
            self._failure = "its probe returned False" if outcome.value is False else None
        self._monitor.link.try_call(self._monitor.publish, [self._tool])


class Listing(Probe):
    """A function that gives a server's tools as they are now. Tool objects never learn of a change themselves."""

    def __init__(self, monitor: Monitor, work: Callable[[], Any], describe: Describe, pace: Pace) -> None:
        super().__init__(work, pace, monitor.clock)
        self._monitor, self._describe = monitor, describe
        self.tools: dict[str, Described] = {}
        self.names: dict[str, None] = {}
        """Of all the tools that it has ever given."""
        self.error: BaseException | None = None

    def failure_of(self, tool: str) -> str | None:
        if self.error is not None:
            return f"its server's tools cannot be listed ({_worded(self._monitor, self.error)})"
        return None if tool in self.tools else "its server no longer lists it"

    def take(self, outcome: Outcome) -> None:
        try:
            self.tools, self.error = self._describe(outcome.unwrap()), None
        except BaseException as error:
            self.error = error
        else:
            added = [name for name in self.tools if name not in self.names]
            self.names = self.names | dict.fromkeys(added)
            self._monitor.listings.update(dict.fromkeys(added, self))
            self._monitor.link.try_call(_sight_all, self._monitor, self.tools)
        self._monitor.link.try_call(self._monitor.publish, self.names)


async def check(
    monitor: Monitor, given: Any, describe: Describe, probes: Probes | None, pace: Pace, driver: Driver
) -> dict[str, ToolVerdict]:
    _validate(probes, pace)
    tools = {} if callable(given) else describe(given)
    pinned = await monitor.link.acall(driver, monitor.pins.all)
    if callable(given):
        listing = await _list(monitor, given, describe, pace, driver)
        names, tools = list(listing.names), listing.tools
    else:
        names = list(tools)
    monitor.probes |= {
        name: ToolProbe(monitor, name, work, pace)
        for name, work in _works(monitor, probes or {}, names, tools)
    }
    # Where a function lists a tool, what it says is newer than any tool object.
    unlisted = {name: tool for name, tool in tools.items() if name not in monitor.listings}
    await monitor.link.acall(driver, _sight_all, monitor, unlisted)
    kinds = (monitor.probes,) if callable(given) else (monitor.probes, monitor.listings)
    due: set[Probe] = {kind[name] for kind in kinds for name in names if name in kind}
    for probe in due:
        probe.due_at = 0.0
    await refresh(due, driver)
    return await monitor.link.acall(driver, _verdicts, monitor, names, set(pinned))


async def _list(
    monitor: Monitor, work: Callable[[], Any], describe: Describe, pace: Pace, driver: Driver
) -> Listing:
    known = (each for each in list(monitor.listings.values()) if each.work == work)
    listing = next(known, None) or Listing(monitor, work, describe, pace)
    listing.pace, listing.due_at = pace, 0.0
    await refresh([listing], driver)
    if isinstance(listing.error, ProtocolError):
        raise listing.error
    if listing.error is not None and not listing.names:
        raise GovernorError(
            f"The tools cannot be listed: {_worded(monitor, listing.error)}"
        ) from listing.error
    return listing


def _validate(probes: object, pace: Pace) -> None:
    if probes is not None and not isinstance(probes, Mapping):
        raise ProtocolError("probes maps a tool's name to a function, or to sample arguments for the tool.")
    if not (isinstance(pace.every, int | float) and pace.every >= 0):
        raise ProtocolError(f"every is a number of seconds, 0 or more, not {pace.every!r}.")
    if not (isinstance(pace.timeout, int | float) and 0 < pace.timeout <= 3600):
        raise ProtocolError(f"timeout is a number of seconds, above 0 and up to 3600, not {pace.timeout!r}.")


def _works(
    monitor: Monitor, probes: Probes, names: list[str], tools: Mapping[str, Described]
) -> list[tuple[str, Callable[[], Any]]]:
    works = []
    for name, probe in probes.items():
        if name not in names:
            raise ProtocolError(
                f"probes names {name!r}, which is none of these tools. {did_you_mean(str(name), names)}"
            )
        if callable(probe):
            works.append((name, probe))
        elif not isinstance(probe, Mapping):
            raise ProtocolError(f"The probe of {name} must be a function, or a dict of sample arguments.")
        elif name in tools:
            entry = monitor.rulebook.policy("tool", name).entry
            if not (entry.idempotent if "idempotent" in entry.model_fields_set else tools[name].idempotent):
                raise ProtocolError(
                    f"Sample arguments would call {name} again and again, and it is not declared idempotent. "
                    "Declare it so, or give a function as its probe."
                )
            works.append((name, functools.partial(tools[name].try_out, probe)))
    return works


def _sight_all(monitor: Monitor, tools: Mapping[str, Described]) -> None:
    for name, tool in tools.items():
        monitor.sight(name, tool.definition, checked=True)


def _verdicts(monitor: Monitor, names: list[str], pinned: set[str]) -> dict[str, ToolVerdict]:
    monitor.read()
    pins, verdicts = monitor.pins.all(), {}
    for name in names:
        known = name in pinned and name in pins
        found = (
            pins[name].verdict if known else ToolVerdict(verdict="new", reasons=("pinned at first sight",))
        )
        if outage := monitor.outage(name, monitor.rulebook):
            found = ToolVerdict(verdict="unhealthy", reasons=(outage, *found.reasons))
        verdicts[name] = found
    return verdicts


def _worded(monitor: Monitor, error: BaseException) -> str:
    """It is stored and shown, so it says no more than a failure's record may."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    detail = monitor.rulebook.recordable(str(error))
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__
