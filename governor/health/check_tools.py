"""`gov.check_tools`: pins tools, sets up their probes, and returns a verdict on each."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from governor.errors import GovernorError, ProtocolError
from governor.health.definitions import ToolDefinition, ToolVerdict
from governor.health.monitor import HealthMonitor
from governor.health.probes import Probe, ProbeSchedule, run_due_probes
from governor.util.drivers import Driver, Outcome
from governor.util.error_text import did_you_mean

Probes = Mapping[str, Callable[[], Any] | Mapping[str, Any]]
"""By tool, a function that checks its health, or sample arguments to call it with."""
_NEW = ToolVerdict(verdict="new", reasons=("pinned at first sight",))


class ToolDescription(NamedTuple):
    """A tool, as an adapter presents it."""

    name: str
    definition: Mapping[str, Any]
    """Its `description` and `parameters`."""
    idempotent: bool
    call: Callable[[Mapping[str, Any]], Any]
    """Calls the tool, ungoverned. It raises if the tool fails, and may return an awaitable."""
    idempotent_hint: bool = False
    """Its MCP server says that it is idempotent."""


Describe = Callable[[Any], ToolDescription]


class ToolProbe(Probe):
    def __init__(
        self, monitor: HealthMonitor, tool: str, check: Callable[[], Any], schedule: ProbeSchedule
    ) -> None:
        super().__init__(check, schedule, monitor.clock)
        self._monitor, self._tool = monitor, tool

    def on_result(self, outcome: Outcome) -> None:
        if outcome.error is not None:
            self.failures[self._tool] = f"its probe failed ({_format_error(self._monitor, outcome.error)})"
        else:
            self.failures[self._tool] = "its probe returned False" if outcome.value is False else None
        self._monitor.client.try_call(self._monitor.publish, self.failures)


class ListingProbe(Probe):
    """A function that lists a server's tools as they are now. Tool objects never learn of a change themselves."""

    def __init__(
        self, monitor: HealthMonitor, check: Callable[[], Any], describe: Describe, schedule: ProbeSchedule
    ) -> None:
        super().__init__(check, schedule, monitor.clock)
        self._monitor, self._describe = monitor, describe
        self.tools: dict[str, ToolDescription] = {}
        self.error: BaseException | None = None

    def on_result(self, outcome: Outcome) -> None:
        """`failures` keeps a key for every tool that has ever been listed."""
        try:
            self.tools, self.error = _describe_all(outcome.unwrap(), self._describe), None
        except BaseException as error:
            reason = f"its server's tools cannot be listed ({_format_error(self._monitor, error)})"
            self.error, self.failures = error, dict.fromkeys(self.failures, reason)
        else:
            self._monitor.listings.update({name: self for name in self.tools if name not in self.failures})
            unlisted = dict.fromkeys(self.failures, "its server no longer lists it")
            self.failures = unlisted | dict.fromkeys(self.tools)
            self._monitor.client.try_call(_note_definitions, self._monitor, self.tools.values())
        self._monitor.client.try_call(self._monitor.publish, self.failures)


async def check_tools(
    monitor: HealthMonitor,
    given: Any,
    describe: Describe,
    probes: Probes | None,
    schedule: ProbeSchedule,
    driver: Driver,
) -> dict[str, ToolVerdict]:
    _validate(probes, schedule)
    tools = {} if callable(given) else _describe_all(given, describe)
    names, pinned = list(tools), await monitor.client.acall(driver, monitor.pins.all)
    if callable(given):
        known = (each for each in list(monitor.listings.values()) if each.check == given)
        listing = cast(ListingProbe, next(known, None) or ListingProbe(monitor, given, describe, schedule))
        listing.schedule, listing.due_at = schedule, 0.0
        await _run_listing(listing, monitor, driver)
        names, tools = list(listing.failures), listing.tools
    checks = _probe_functions(monitor, probes or {}, names, tools)
    monitor.probes |= {name: ToolProbe(monitor, name, check, schedule) for name, check in checks}
    # Where a function lists a tool, what it returns is newer than any tool object.
    unlisted = [tool for name, tool in tools.items() if name not in monitor.listings]
    await monitor.client.acall(driver, _note_definitions, monitor, unlisted)
    kinds = (monitor.probes,) if callable(given) else (monitor.probes, monitor.listings)
    due = {kind[name] for kind in kinds for name in names if name in kind}
    for probe in due:
        probe.due_at = 0.0
    await run_due_probes(due, driver)
    return await monitor.client.acall(driver, _verdicts, monitor, names, set(pinned))


def _describe_all(tools: Any, describe: Describe) -> dict[str, ToolDescription]:
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        if inspect.iscoroutine(tools):
            tools.close()
        raise ProtocolError(
            f"check_tools takes a list of tools, or a function that gives one; it got a {type(tools).__name__}."
        )
    found: dict[str, ToolDescription] = {}
    # A dict is a tool that the provider runs itself.
    for tool in (describe(each) for each in tools if not isinstance(each, dict)):
        other, found[tool.name] = found.get(tool.name), tool
        if other and ToolDefinition.of(other.definition).digest != ToolDefinition.of(tool.definition).digest:
            raise ProtocolError(
                f"Two of these tools are named {tool.name}, and a pin goes by name. Rename one."
            )
    return found


async def _run_listing(listing: ListingProbe, monitor: HealthMonitor, driver: Driver) -> None:
    await run_due_probes([listing], driver)
    if isinstance(error := listing.error, ProtocolError):
        raise error
    if error is not None and not listing.failures:
        raise GovernorError(f"The tools cannot be listed: {_format_error(monitor, error)}") from error


def _validate(probes: object, schedule: ProbeSchedule) -> None:
    if probes is not None and not isinstance(probes, Mapping):
        raise ProtocolError("probes maps a tool's name to a function, or to sample arguments for the tool.")
    if not (isinstance(schedule.every, int | float) and schedule.every >= 0):
        raise ProtocolError(f"every is a number of seconds, 0 or more, not {schedule.every!r}.")
    if not (isinstance(schedule.timeout, int | float) and 0 < schedule.timeout <= 3600):
        raise ProtocolError(
            f"timeout is a number of seconds, above 0 and up to 3600, not {schedule.timeout!r}."
        )


def _probe_functions(
    monitor: HealthMonitor, probes: Probes, names: list[str], tools: Mapping[str, ToolDescription]
) -> Iterator[tuple[str, Callable[[], Any]]]:
    for name, probe in probes.items():
        if name not in names:
            raise ProtocolError(
                f"probes names {name!r}, which is none of these tools. {did_you_mean(str(name), names)}"
            )
        if callable(probe):
            yield name, probe
        elif not isinstance(probe, Mapping):
            raise ProtocolError(f"The probe of {name} must be a function, or a dict of sample arguments.")
        elif name in tools:
            entry, tool = monitor.protocol.entry("tool", name), tools[name]
            if entry.is_idempotent(tool.idempotent):
                yield name, functools.partial(tool.call, probe)
            elif entry.is_idempotent(tool.idempotent_hint):  # It was once enough, so it is no error.
                warnings.warn(
                    f"{name} is not probed on its server's idempotentHint alone. "
                    f"If you trust the hint, set tools.{name}.idempotent to true.",
                    stacklevel=1,
                )
            else:
                raise ProtocolError(
                    f"Sample arguments would call {name} again and again, and it is not declared idempotent. "
                    "Declare it so, or give a function as its probe."
                )


def _note_definitions(monitor: HealthMonitor, tools: Iterable[ToolDescription]) -> None:
    for tool in tools:
        monitor.note_definition(tool.name, ToolDefinition.of(tool.definition), checked=True)


def _verdicts(monitor: HealthMonitor, names: list[str], pinned: set[str]) -> dict[str, ToolVerdict]:
    monitor.read_outages()
    pins, verdicts = monitor.pins.all(), {}
    for name in names:
        found = pins[name].verdict if name in pinned and name in pins else _NEW
        has_breaker = bool(monitor.protocol.entry("tool", name).circuit_breaker)
        if outage := monitor.outage(name, has_breaker=has_breaker):
            found = ToolVerdict(verdict="unhealthy", reasons=(outage, *found.reasons))
        verdicts[name] = found
    return verdicts


def _format_error(monitor: HealthMonitor, error: BaseException) -> str:
    """It is stored and shown, so it says no more than a failure's record may."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    detail = monitor.redact(str(error))
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__
