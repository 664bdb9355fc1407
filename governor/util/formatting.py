"""Formats money, times and statuses for display."""

from datetime import UTC, datetime
from decimal import Decimal

from governor.records import Amounts

_STATUS_STYLES = {
    **dict.fromkeys(("ok", "completed"), "green"),
    **dict.fromkeys(("waiting", "interrupted", "refused", "stopped"), "yellow"),
    "running": "cyan",
    "failed": "red",
}
_TIME_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def styled_status(word: str) -> tuple[str, str]:
    """A status and its Rich style."""
    return word, _STATUS_STYLES.get(word, "dim")


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_usd(usd: Decimal) -> str:
    """Cents, or three significant digits of less than a dollar, so that a small cost is never shown as 0."""
    whole, _, fraction = f"{abs(usd):,.{max(2, 2 - usd.adjusted())}f}".partition(".")
    return f"{'-' if usd < 0 else ''}${whole}.{fraction.rstrip('0'):0<2}"


def format_amounts(spent: Amounts) -> list[str]:
    """Each unit that is not zero, money first."""
    parts = [format_usd(spent.usd)] if spent.usd else []
    parts += [pluralize(spent.tokens, "token")] if spent.tokens else []
    return parts + ([f"{spent.credits.normalize():,f} credits"] if spent.credits else [])


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 59.95 else _largest_units(round(seconds), parts=2)


def format_ago(moment: datetime) -> str:
    seconds = int((datetime.now(UTC) - moment).total_seconds())
    return f"{_largest_units(seconds, parts=1)} ago" if seconds > 0 else "now"


def format_until(moment: datetime) -> str:
    seconds = int((moment - datetime.now(UTC)).total_seconds())
    return f"in {_largest_units(seconds, parts=2)}" if seconds > 0 else "now"


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _largest_units(seconds: int, *, parts: int) -> str:
    """A duration in its `parts` largest units, such as `2h 5m`."""
    words = []
    for unit, size in [each for each in _TIME_UNITS if each[1] <= seconds][:parts]:
        whole, seconds = divmod(seconds, size)
        words += [f"{whole}{unit}"] if whole else []
    return " ".join(words)
