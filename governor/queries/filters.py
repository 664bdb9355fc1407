"""Which runs a query asks for, and the checks of what a user gave for that."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, get_args

from pydantic import TypeAdapter

from governor.engine.runtime import parse_labels
from governor.errors import GovernorError
from governor.failures.codes import ALIASES, GROUPS
from governor.protocol.scalars import Period
from governor.queries.terms import Cause, Latency
from governor.records import RunStatus
from governor.stores.keys import make_key
from governor.util.serialization import fix_surrogates

TEXT_FILTERS = ("task", "status", "failure", "tool", "failed_tool", "model", "thread", "feedback")


@dataclass(frozen=True, kw_only=True)
class RunFilter:
    """A run must match every field that is set. Raises `GovernorError` for a value that no run can have."""

    labels: Mapping[str, Any] = field(default_factory=dict)
    task: str | None = None
    status: str | None = None
    failure: str | None = None
    """A code that any of its failures has, in any spelling that a protocol takes."""
    tool: str | None = None
    failed_tool: str | None = None
    """A tool that was called, and failed."""
    model: str | None = None
    """By the name that was asked for, as in the reports of spending."""
    thread: str | None = None
    feedback: str | None = None
    suspect: bool | None = None
    cause: Cause | None = None
    has_cause: bool | None = None
    latency: Latency | None = None
    since: datetime | None = None
    """It started at this time or later."""
    until: datetime | None = None
    """It started before this time."""

    def __post_init__(self) -> None:
        if len(parse_labels(self.labels, "labels")) < len(self.labels):
            raise GovernorError("A label to filter by cannot be None. Leave it out to match any value.")
        check_choice("status", self.status, (None, *get_args(RunStatus)))
        check_choice("feedback", self.feedback, (None, "good", "bad"))
        check_choice("suspect", self.suspect, (None, True, False))
        for name in ("task", "failure", "tool"):
            if not isinstance(value := getattr(self, name), str | None):
                raise GovernorError(f"{name} must be one name, as text, not a {type(value).__name__}.")
        if self.failure is not None:
            code = self.failure.upper()
            if code in GROUPS:
                raise GovernorError(f"{code} names several codes. Filter by {' or '.join(GROUPS[code])}.")
            object.__setattr__(self, "failure", ALIASES.get(code, code))

    def terms(self) -> set[str]:
        """The terms that a matching run has, as `index_terms` makes them."""
        texts = {name.replace("_", " "): getattr(self, name) for name in TEXT_FILTERS}
        flags = {"has suspect": self.suspect, "has cause": self.has_cause}
        parts = [
            *(("label", *label) for label in parse_labels(self.labels, "labels").items()),
            *((name, fix_surrogates(str(text))) for name, text in texts.items() if text is not None),
            *((name, "yes" if flag else "no") for name, flag in flags.items() if flag is not None),
            *([("cause", *self.cause)] if self.cause else []),
            *([("latency", *map(str, self.latency))] if self.latency else []),
        ]
        return {make_key(*each) for each in parts}


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise a `GovernorError` that lists the choices, unless the value is one of them."""
    if value not in choices:
        listed = ", ".join(repr(each) for each in choices if each is not None)
        raise GovernorError(f"{name} cannot be {value!r}. Use one of {listed}.")


def parse_time(name: str, given: date | timedelta | str | None) -> datetime | None:
    """Read a time, or how long ago it was. One without a zone is local. Raises `GovernorError`."""
    if given is None:
        return None
    with suppress(ValueError, OverflowError):
        moment = _parse_time_text(given) if isinstance(given, str) else given
        if isinstance(moment, timedelta) and moment >= timedelta(0):
            return datetime.now(UTC) - moment
        if isinstance(moment, datetime):
            return moment if moment.tzinfo else moment.astimezone()
        if isinstance(moment, date):
            return datetime.combine(moment, time()).astimezone()
    raise GovernorError(
        f"{name} cannot be {given!r}. Give a time, such as 2026-03-01 or 2026-03-01T09:30Z, "
        "or how long ago, such as 90m, 12h or 7d."
    )


def _parse_time_text(text: str) -> datetime | timedelta:
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        return timedelta(seconds=TypeAdapter(Period).validate_python(text))
