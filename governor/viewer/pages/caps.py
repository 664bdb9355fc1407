"""The shared caps on the spending page, as `governor budget` lists them."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from governor.budget.balances import describe_balance
from governor.records import CapBalance
from governor.stores.base import UNKNOWN_LIMIT
from governor.viewer.address import Address
from governor.viewer.frame import Frame


class CapRow(NamedTuple):
    cap: CapBalance
    has_limit: bool
    """False if no call has claimed the cap in this window."""
    overridden: bool
    runs: Address

    @property
    def used(self) -> Decimal:
        """The share that is spent or held."""
        return 1 - self.cap.left / (self.cap.total or 1) if self.has_limit else Decimal(0)


def cap_rows(frame: Frame) -> list[CapRow]:
    """The fullest first. A filter leaves out the caps of other tasks, and of other values of its label."""
    rows = []
    for ledger, balances in frame.store.balances().items():
        # A ledger that is not a task's own is shared by several.
        task = ledger if ledger in frame.finder.values("task", starting_with=ledger) else None
        if task is not None and frame.wanted.task not in (None, task):
            continue
        for balance in balances:
            cap = describe_balance(ledger, balance)
            if frame.wanted.labels.get(cap.per, cap.owner) == cap.owner:
                rows.append(CapRow(cap, balance.limit != UNKNOWN_LIMIT, balance.overridden, _runs(cap, task)))
    return sorted(rows, key=lambda row: (-row.used, row.cap.ledger, row.cap.per, row.cap.owner))


def _runs(cap: CapBalance, task: str | None) -> Address:
    runs = Address("/").changed(task=task, since=_window_start(cap), order="costliest")
    if cap.per == "task":
        return runs
    return runs.changed(thread=cap.owner) if cap.per == "thread" else runs.with_label(cap.per, cap.owner)


def _window_start(cap: CapBalance) -> datetime | None:
    if cap.resets_at is None:
        return None
    if cap.window == "month":
        return (cap.resets_at - timedelta(days=1)).replace(day=1)
    return cap.resets_at - timedelta(**{f"{cap.window}s": 1})
