from datetime import UTC, date, datetime, timedelta
from importlib.resources import files
from typing import get_args

import pytest

from governor.stores.base import Window
from governor.stores.common import window_end


def moment(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("window", "now", "end"),
    [
        ("minute", "2026-03-01 12:00:59.999", "2026-03-01 12:01"),
        ("hour", "2026-03-01 12:00", "2026-03-01 13:00"),
        ("day", "2028-02-28 23:59", "2028-02-29"),
        ("week", "2026-03-01 23:59:59", "2026-03-02"),
        ("week", "2026-03-02", "2026-03-09"),
        ("month", "2026-01-31 23:59:59.999", "2026-02-01"),
        ("month", "2028-02-01", "2028-03-01"),
        ("month", "2026-12-15", "2027-01-01"),
    ],
)
def test_windows_end_by_the_utc_calendar(window, now, end):
    assert window_end(window, moment(now)) == moment(end)


@pytest.mark.parametrize("window", [*get_args(Window), None])
def test_lua_agrees_with_python_around_every_new_month_and_week(redis_server, window):
    days = (date(1999, 1, 1) + timedelta(days) for days in range(104 * 366))
    starts = [moment(str(day)) for day in days if day.day == 1 or day.weekday() == 0]
    moments = [start + offset for start in starts for offset in (-0.5, 0)]
    calendar = (files("governor.stores.redis") / "lua/calendar.lua").read_text()
    ends = """
        local ends = {}
        for i = 2, #ARGV do ends[i - 1] = window_end(ARGV[1], tonumber(ARGV[i])) end
        return ends
    """
    found = redis_server.admin.eval(calendar + ends, 0, window or "", *moments)
    assert found == [window_end(window, now) for now in moments]
