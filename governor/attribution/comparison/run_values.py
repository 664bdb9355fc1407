"""Masks the values that are new in every run: the current time, and an id that was generated for the call."""

from datetime import UTC, datetime
from typing import Any

from governor.attribution.argument_provenance import NOWHERE
from governor.attribution.formats import DATE_AND_TIME, ISO_TIME, UUID, format_of
from governor.records import Step

NOW, GENERATED_ID = "(the time of the call)", "(a generated id)"
MAX_SECONDS_FROM_CALL = 300


def mask_run_values(arguments: Any, call: Step) -> Any:
    """The call's `arguments`, with a fixed text in place of each such value."""
    if not isinstance(arguments, dict):
        return arguments
    now = call.started_at.timestamp()
    return {
        name: _mask(value, now, has_source=call.origins.get(name) != (NOWHERE,))
        for name, value in arguments.items()
    }


def _mask(value: Any, now: float, *, has_source: bool) -> Any:
    if isinstance(value, dict):
        return {key: _mask(item, now, has_source=has_source) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask(item, now, has_source=has_source) for item in value]
    if any(abs(each - now) <= MAX_SECONDS_FROM_CALL for each in _as_timestamps(value)):
        return NOW
    return GENERATED_ID if not has_source and isinstance(value, str) and format_of(value) == UUID else value


def _as_timestamps(value: Any) -> tuple[float, ...]:
    """The times that a value may stand for: in seconds or milliseconds, and without a zone in local time or UTC."""
    if type(value) in (int, float) and abs(value) < 1e15:
        return value, value / 1000
    if not isinstance(value, str) or format_of(value) not in (ISO_TIME, DATE_AND_TIME):
        return ()
    try:
        time = datetime.fromisoformat(value)
        return time.timestamp(), time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except ValueError:
        return ()
