"""Which caps a call is charged to, and how its cost grows with its output. All amounts are whole numbers."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from governor.protocol import Protocol
    from governor.records import Kind
    from governor.stores.base import Window

_PLACES = {"usd": 9, "tokens": 0, "credits": 9}
UNLIMITED = 1 << 62


def to_units(unit: str, amount: Decimal | int, rounding: str = ROUND_FLOOR) -> int:
    """Nano-dollars, tokens or nano-credits. A limit rounds down, and a cost should round up."""
    return int(Decimal(amount).scaleb(_PLACES[unit]).to_integral_value(rounding))


@lru_cache(maxsize=1024)
def from_units(unit: str, units: int) -> Decimal:
    whole, rest = divmod(units, 10 ** _PLACES[unit])
    return Decimal(f"{whole}.{rest:09}".rstrip("0").rstrip(".")) if rest else Decimal(whole)


def format_units(unit: str, units: int) -> str:
    amount = f"{from_units(unit, max(units, 0)):,f}"
    return f"${amount}" if unit == "usd" else f"{amount} {unit}"


class Line(NamedTuple):
    """A call's cost in one unit: a fixed part, and thousandths of the unit for each token of output."""

    fixed: int
    per_token: int = 0

    def at(self, tokens: int) -> int:
        return self.fixed - (-tokens * self.per_token // 1000)

    def tokens_within(self, room: int) -> int:
        """The most output that `room` pays for; negative if it does not cover the fixed part."""
        if room < self.fixed:
            return -1
        return (room - self.fixed) * 1000 // self.per_token if self.per_token else UNLIMITED


@dataclass(frozen=True, slots=True)
class Cap:
    key: str
    unit: str
    limit: int
    setting: str
    """Where the protocol sets it."""
    per: str | None = None
    """For a shared cap: a label, `thread` or `task`."""
    window: Window | None = None


class Caps:
    def __init__(self, protocol: Protocol, kind: Kind, name: str) -> None:
        budget = protocol.budget
        self.pool = "llm" if kind == "model" else f"tool.{name}"
        self.per_call: int | None = None
        """A tool's price."""
        limits: list[tuple[str, str, Decimal | int | None, str]] = [
            ("usd", "usd", budget.total, "budget.total")
        ]
        units: tuple[str, ...] = ()
        if kind == "model":
            units = ("usd", "tokens", "credits")
            limits += [
                ("usd llm", "usd", budget.allocations.llm.total, "budget.allocations.llm.total"),
                ("tokens", "tokens", budget.max_tokens, "budget.max_tokens"),
                (
                    "credits",
                    "credits",
                    budget.credits.total if budget.credits else None,
                    "budget.credits.total",
                ),
            ]
        elif kind == "tool" and (pool := protocol.tool_pool(name)).cost_per_call:
            units = ("usd",)
            self.per_call = to_units("usd", pool.cost_per_call, ROUND_CEILING)
            limits.append((f"usd {self.pool}", "usd", pool.total, f"budget.allocations.tool.{name}.total"))
        self.own = [
            Cap(key, unit, to_units(unit, limit), setting)
            for key, unit, limit, setting in limits
            if limit is not None and unit in units
        ]
        shared = [
            Cap(unit, unit, to_units(unit, limit), "budget.shared", cap.per, cap.window)
            for cap in budget.shared
            for unit, limit in (("usd", cap.total), ("tokens", cap.max_tokens), ("credits", cap.credits))
            if limit is not None and unit in units
        ]
        # Two caps on one balance are the lower of them.
        lowest = {(cap.unit, cap.per, cap.window): cap for cap in sorted(shared, key=lambda cap: -cap.limit)}
        self.shared = list(lowest.values())
        self.units = {cap.unit for cap in (*self.own, *self.shared)}
