"""Which caps a call is charged to."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal

from governor.protocol import Protocol
from governor.records import Kind
from governor.stores.base import Window
from governor.util.units import to_units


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


class StepCaps:
    """The caps of one model, tool or node."""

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
        self.per_run = [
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
        self.units = {cap.unit for cap in (*self.per_run, *self.shared)}
