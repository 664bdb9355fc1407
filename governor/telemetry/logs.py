"""Structured log records. Each has its fields under the attribute `governor`."""

import logging
from collections.abc import Sequence
from typing import Any

from governor.events import Event
from governor.records import Cost, Failure

log = logging.getLogger("governor")
"""Problems in Governor's own work, such as a store that is down."""

events = logging.getLogger("governor.events")
"""Charges, failures and changes of state. Silent until the application sets up logging."""
events.addHandler(logging.NullHandler())

_LEVELS = {"WARNING": logging.WARNING, "ERROR": logging.ERROR, "FATAL": logging.CRITICAL}
_ROUTINE_EVENTS = ("approval_waiting", "circuit_closed", "store_recovered")


def emit(level: int, event: str, run_id: str | None, text: str, /, **fields: Any) -> None:
    # The text holds names and messages from outside, which must not pass for further lines of the log.
    line = text if run_id is None else f"run {run_id}: {text}"
    line = line if line.isprintable() else line.encode("unicode_escape").decode()
    events.log(level, "%s", line, extra={"governor": {"event": event, "run": run_id, **fields}})


def step_ended(run_id: str, step: str, cost: Cost, failures: Sequence[Failure]) -> None:
    if (cost.usd or cost.tokens) and (cost.over_hold or events.isEnabledFor(logging.INFO)):
        level = logging.WARNING if cost.over_hold else logging.INFO
        text = f"{step} cost ${cost.usd:f} and {cost.tokens} tokens{', above its hold' if cost.over_hold else ''}"
        emit(level, "charge", run_id, text, step=step, **cost.model_dump(mode="json"))
    for failure in failures:
        text = f"{failure} Action: {failure.action}"
        emit(_LEVELS[failure.level], "failure", run_id, text, **failure.model_dump())


def event_emitted(event: Event) -> None:
    level = logging.INFO if event.name in _ROUTINE_EVENTS else logging.WARNING
    fields = event.model_dump(mode="json", exclude={"run_id", "args"})
    emit(level, event.name, event.run_id, str(event), **fields)


def state_changed(run_id: str, step: str, old: str, new: str) -> None:
    emit(logging.INFO, "state", run_id, f"{old} -> {new} at {step}", step=step, previous=old, state=new)


def status_changed(run_id: str, old: str, new: str) -> None:
    emit(logging.INFO, "status", run_id, new, previous=old, status=new)
