"""`governor budget`"""

import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import groupby

from governor.cli.options import JsonOption, StoreOption, TaskFilter, open_existing_store
from governor.cli.output import Part, print_json, print_line, print_table
from governor.stores.base import Balance
from governor.util.formatting import format_until, format_usd
from governor.util.units import from_units


@dataclass
class CapStatus:
    """One shared cap in its current window. The fields are the keys of `--json`."""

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


def budget(task: TaskFilter = None, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Show how much of each shared cap is spent and held."""
    with open_existing_store(store) as source:
        balances = source.balances()
    tasks = balances if task is None else balances.keys() & {task}
    caps = sorted((_cap_status(name, each) for name in tasks for each in balances[name]), key=_sort_key)
    if as_json:
        print_json(caps)
        return
    if not caps:
        of_task = "" if task is None else f" of the task {task!r}"
        print_line(f"No shared cap{of_task} has been used in its current window.")
        print_line(
            "Caps across runs go under budget.shared in the protocol. `governor runs` shows what each run spent."
        )
    headers = ("CAP", "WINDOW", "LIMIT", "SPENT", "HELD", "LEFT", "RESETS")
    for index, (name, task_caps) in enumerate(groupby(caps, key=lambda cap: cap.task)):
        if index:
            print_line()
        print_line("Task ", (name, "bold"))
        print_table(headers, map(_row, task_caps), right=headers[2:6])


def _cap_status(task: str, balance: Balance) -> CapStatus:
    per, owner, window, unit = json.loads(balance.key)
    left = max(balance.limit - balance.spent - balance.held, 0)
    amounts = [from_units(unit, each) for each in (balance.limit, balance.spent, balance.held, left)]
    limit, spent, held, remaining = amounts
    return CapStatus(task, per, owner, window, unit, limit, spent, held, remaining, balance.resets_at)


def _sort_key(cap: CapStatus) -> tuple[str, Decimal, str, str]:
    """By task, and then the fullest first."""
    return cap.task, cap.left / (cap.limit or 1), cap.per, cap.owner


def _row(cap: CapStatus) -> list[Part]:
    def format_amount(amount: Decimal) -> str:
        return format_usd(amount) if cap.unit == "usd" else f"{amount:,f}"

    return [
        "whole task" if cap.per == "task" else f"{cap.per}={cap.owner}",
        cap.window or "-",
        format_amount(cap.limit) + ("" if cap.unit == "usd" else f" {cap.unit}"),
        format_amount(cap.spent),
        format_amount(cap.held),
        (format_amount(cap.left), "" if cap.left else "red"),
        "never" if cap.resets_at is None else format_until(cap.resets_at),
    ]
