"""What every store agrees on: the format version, its errors and the calendar."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from governor.errors import StoreError
from governor.stores.base import Window

FORMAT = 1

REPEAT_SECONDS = 600
"""How long an ended hold or a past turn is remembered, so that a repeat of it is harmless."""

_SECONDS = {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_FIRST_MONDAY = 4 * 86400


def check_format(found: int | str, store: object) -> None:
    if str(found) != str(FORMAT):
        raise StoreError(
            f"The store {store} has format {found}, and this Governor knows only format {FORMAT}. "
            "Upgrade langgraph-governor, or use another store."
        )


@contextmanager
def decoding(store: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise StoreError(
            f"The store {store} holds a run that this Governor cannot read. "
            "It is damaged, or a newer Governor wrote it."
        ) from error


def window_end(window: Window | None, now: float) -> int:
    """When the period of the UTC calendar that holds `now` ends, or 0 for never."""
    if window is None:
        return 0
    if window == "month":
        following = datetime.fromtimestamp(int(now), UTC).replace(day=1) + timedelta(days=31)
        return int(datetime(following.year, following.month, 1, tzinfo=UTC).timestamp())
    length = _SECONDS[window]
    return int(now) - (int(now) - _FIRST_MONDAY) % length + length


def reset_time(ends_at: int) -> datetime | None:
    return datetime.fromtimestamp(ends_at, UTC) if ends_at else None
