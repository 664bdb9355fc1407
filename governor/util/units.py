"""Budgets count in integers: nano-dollars, tokens and nano-credits."""

from decimal import ROUND_FLOOR, Decimal
from functools import lru_cache

_DECIMAL_PLACES = {"usd": 9, "tokens": 0, "credits": 9}


def to_units(unit: str, amount: Decimal | int, rounding: str = ROUND_FLOOR) -> int:
    """A limit rounds down, and a cost should round up."""
    return int(Decimal(amount).scaleb(_DECIMAL_PLACES[unit]).to_integral_value(rounding))


@lru_cache(maxsize=1024)
def from_units(unit: str, units: int) -> Decimal:
    if units < 0:
        return from_units(unit, -units).copy_negate()
    whole, rest = divmod(units, 10 ** _DECIMAL_PLACES[unit])
    return Decimal(f"{whole}.{rest:09}".rstrip("0").rstrip(".")) if rest else Decimal(whole)


def format_units(unit: str, units: int) -> str:
    amount = f"{from_units(unit, max(units, 0)):,f}"
    return f"${amount}" if unit == "usd" else f"{amount} {unit}"
