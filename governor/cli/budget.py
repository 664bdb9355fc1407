"""`governor budget`"""

import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated

import typer

from governor.budget.caps import from_units
from governor.cli.common import JsonOption, Part, StoreOption, opened, print_json, print_table, say
from governor.stores.base import Balance
from governor.util.formatting import money, until


@dataclass
class SharedCap:
    task: str
    per: str
    owner: str
    window: str | None
    unit: str
    limit: Decimal
    spent: Decimal
    held: Decimal
    left: Decimal
    resets_at: datetime | None


def budget(
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only the caps of this task.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what is spent and held of each shared cap."""
    with opened(store) as source:
        balances = source.balances()
    by_task = {
        name: sorted((_cap(name, balance) for balance in balances[name]), key=_fullest_first)
        for name in sorted(balances)
        if task in (None, name) and balances[name]
    }
    if as_json:
        print_json([cap for caps in by_task.values() for cap in caps])
        return
    if not by_task:
        whose = "" if task is None else f" of the task {task!r}"
        say(f"No shared cap{whose} has been used in its current window.")
        say(
            "Caps across runs go under budget.shared in the protocol. `governor runs` shows what each run spent."
        )
    headers = ("CAP", "WINDOW", "LIMIT", "SPENT", "HELD", "LEFT", "RESETS")
    for place, (name, caps) in enumerate(by_task.items()):
        if place:
            say()
        say("Task ", (name, "bold"))
        print_table(headers, map(_row, caps), right=headers[2:6])


def _cap(task: str, balance: Balance) -> SharedCap:
    per, owner, window, unit = json.loads(balance.key)
    left = max(balance.limit - balance.spent - balance.held, 0)
    limit, spent, held, free = (
        from_units(unit, each) for each in (balance.limit, balance.spent, balance.held, left)
    )
    return SharedCap(task, per, owner, window, unit, limit, spent, held, free, balance.resets_at)


def _fullest_first(cap: SharedCap) -> tuple[Decimal, str, str]:
    return cap.left / (cap.limit or 1), cap.per, cap.owner


def _row(cap: SharedCap) -> list[Part]:
    def figure(amount: Decimal) -> str:
        return money(amount) if cap.unit == "usd" else f"{amount:,f}"

    return [
        "whole task" if cap.per == "task" else f"{cap.per}={cap.owner}",
        cap.window or "-",
        figure(cap.limit) + ("" if cap.unit == "usd" else f" {cap.unit}"),
        figure(cap.spent),
        figure(cap.held),
        (figure(cap.left), "" if cap.left else "red"),
        "never" if cap.resets_at is None else until(cap.resets_at),
    ]
