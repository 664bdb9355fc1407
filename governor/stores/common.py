"""Helpers shared by all stores: the format version, decoding errors and calendar windows."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta

from governor.errors import StoreError
from governor.records import Feedback, RunSummary

FORMAT_VERSION = 1

IDEMPOTENCY_SECONDS = 600
"""How long an ended hold or a past rate-limit slot is remembered, so that a repeated request has no effect."""

WRITER_SECONDS = 30 * 86400
"""How long a writer's last batch of spending is remembered, and so the longest outage after a lost reply."""

_WINDOW_SECONDS = {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_FIRST_MONDAY = 4 * 86400
_EPOCH = date(1970, 1, 1)


class UnreadableRun(StoreError):
    """The store works, but one of its runs cannot be parsed."""


def check_format(found: int | str, store: object) -> None:
    if str(found) != str(FORMAT_VERSION):
        raise StoreError(
            f"The store {store} has format {found}, and this Governor knows only format {FORMAT_VERSION}. "
            "Upgrade langgraph-governor, or use another store."
        )


@contextmanager
def translate_decode_errors(store: object) -> Iterator[None]:
    """Turn an error in parsing a stored run into a `StoreError`."""
    try:
        yield
    except ValueError as error:
        raise UnreadableRun(
            f"The store {store} holds a run that this Governor cannot read. "
            "It is damaged, or a newer Governor wrote it."
        ) from error


def dump_summary(summary: RunSummary) -> str:
    """Without the feedback, which is stored apart so that it outlasts later writes of the run."""
    return summary.model_dump_json(exclude_defaults=True, exclude={"feedback"})


def parse_summary(text: str | bytes, feedback: str | bytes | None) -> RunSummary:
    summary = RunSummary.model_validate_json(text)
    if feedback is None:
        return summary
    return summary.model_copy(update={"feedback": Feedback.model_validate_json(feedback)})


def window_end(window: str | None, now: float) -> int:
    """The timestamp at which the UTC calendar period that contains `now` ends, or 0 if there is no window."""
    if not window:
        return 0
    if window == "month":
        next_month = datetime.fromtimestamp(int(now), UTC).replace(day=1) + timedelta(days=31)
        return int(datetime(next_month.year, next_month.month, 1, tzinfo=UTC).timestamp())
    length = _WINDOW_SECONDS[window]
    return int(now) - (int(now) - _FIRST_MONDAY) % length + length


def reset_time(ends_at: int) -> datetime | None:
    return datetime.fromtimestamp(ends_at, UTC) if ends_at else None


def day_number(day: date) -> int:
    """The days since the epoch."""
    return (day - _EPOCH).days


def day_from_number(number: int) -> date:
    return _EPOCH + timedelta(days=number)
