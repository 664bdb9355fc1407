"""Which caps a call is charged to."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Decimal
from functools import lru_cache
from typing import Any

from governor.protocol import Protocol
from governor.protocol.model import ByLabel, Threshold
from governor.records import Kind
from governor.stores.base import MILLION, UNKNOWN_LIMIT, Window
from governor.stores.keys import make_key
from governor.util.units import to_units


@dataclass(frozen=True, slots=True)
class Cap:
    key: str
    unit: str
    limit: int
    """The protocol's. A shared cap's `Balance` has the limit that applies, which may be an override."""
    setting: str
    """Where the protocol sets it."""
    per: str | None = None
    """For a shared cap: a label, `thread` or `task`."""
    window: Window | None = None
    ledger: str = ""
    at: tuple[Threshold, ...] = field(default=(), compare=False)
    by_label: ByLabel[Any] | None = field(default=None, compare=False)
    """If a label chooses the limit, it is `UNKNOWN_LIMIT` until `for_owner` is called."""

    def for_owner(self, owner: str, labels: Mapping[str, str]) -> "Cap":
        """This shared cap with the key of one owner's balance, and with the limit that `labels` choose, if any."""
        limit = self.limit
        if (table := self.by_label) is not None:
            amount = table.values.get(labels.get(table.by, ""), table.default)
            limit = UNKNOWN_LIMIT if amount is None else to_units(self.unit, amount)
        return replace(self, key=balance_key(self.per or "", owner, self.window, self.unit), limit=limit)


@lru_cache(maxsize=1024)
def balance_key(per: str, owner: str, window: Window | None, unit: str) -> str:
    return make_key(per, owner, window or "", unit)


def millionths(threshold: Threshold) -> int:
    """A threshold's share, as a ledger counts it."""
    return round(threshold.share * MILLION)


def shared_caps(protocol: Protocol) -> Iterator[Cap]:
    """A cap for each limit of each entry of `budget.shared`."""
    for entry in protocol.budget.shared:
        ledger = entry.ledger or protocol.task
        for unit, limit in (("usd", entry.total), ("tokens", entry.max_tokens), ("credits", entry.credits)):
            cap = Cap(unit, unit, UNKNOWN_LIMIT, "budget.shared", entry.per, entry.window, ledger, entry.at)
            if isinstance(limit, ByLabel):
                yield replace(cap, by_label=limit)
            elif limit is not None:
                yield replace(cap, limit=to_units(unit, limit))


def merge_caps(caps: Iterable[Cap]) -> list[Cap]:
    """Two caps on one balance are the lower of them, with the thresholds of both."""
    merged: dict[tuple[str, str], Cap] = {}
    for cap in caps:
        if (other := merged.get((cap.ledger, cap.key))) is not None:
            cap = replace(min(other, cap, key=lambda each: each.limit), at=other.at + cap.at)
        merged[cap.ledger, cap.key] = cap
    return list(merged.values())


class StepCaps:
    """The caps of one model, tool or node."""

    def __init__(self, protocol: Protocol, kind: Kind, name: str) -> None:
        budget = protocol.budget
        self.pool = "llm" if kind == "model" else f"tool.{name}"
        self.per_call: int | None = None
        """The price of a tool or a retriever."""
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
        elif kind != "node" and (pool := protocol.tool_pool(name, retriever=kind != "tool")).cost_per_call:
            units = ("usd",)
            self.per_call = to_units("usd", pool.cost_per_call, ROUND_CEILING)
            limits.append((f"usd {self.pool}", "usd", pool.total, f"budget.allocations.tool.{name}.total"))
        self.per_run = [
            Cap(key, unit, to_units(unit, limit), setting)
            for key, unit, limit, setting in limits
            if limit is not None and unit in units
        ]
        self.shared = [cap for cap in shared_caps(protocol) if cap.unit in units]
        self.units = {cap.unit for cap in (*self.per_run, *self.shared)}
