"""Operators' overrides and adjustments. Each is stored together with its audit record, atomically."""

import contextlib
import getpass
import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal, NamedTuple, get_args

from pydantic import Field

from governor.budget.caps import balance_key
from governor.budget.spend import KeptLabels, Payer, RowName, series_name, spend_keys
from governor.budget.spend_report import Period
from governor.errors import GovernorError
from governor.records import Record
from governor.stores.base import Balance, BalanceId, SpendEntry, SpendTotals, Store, Window
from governor.util.units import format_units, from_units

WindowName = Window | Literal["none"]
WINDOW_NAMES: tuple[WindowName, ...] = ("none", *reversed(get_args(Window)))
"""The longest first."""


def _user() -> str | None:
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return None


class AuditRecord(Record):
    """One change by an operator. This is a stored format."""

    format: int = 1
    id: str = Field(default_factory=lambda: os.urandom(8).hex())
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    user: str | None = Field(default_factory=_user)
    action: Literal["set", "clear", "adjust"]
    ledger: str
    per: str
    owner: str
    windows: list[WindowName]
    """Those of the caps that it changed."""
    unit: str
    amount: Decimal | None
    month: str | None = None
    """The month that had ended, if it adjusted one."""
    reason: str

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


def audit_log(store: Store) -> list[AuditRecord]:
    """All changes, the oldest first."""
    return sorted(map(AuditRecord.model_validate_json, store.audit_records()), key=lambda each: each.at)


@dataclass(frozen=True)
class CapSelector:
    """An owner's caps. The operator has no protocol, so what is left out is found from the stored balances."""

    per: str
    owner: str
    ledger: str | None = None
    window: WindowName | None = None

    def __str__(self) -> str:
        return f"{self.per}={self.owner}"

    def balance_id(self, window: WindowName, unit: str) -> BalanceId:
        period = None if window == "none" else window
        return BalanceId(balance_key(self.per, self.owner, period, unit), period)

    def record(self, **fields: object) -> AuditRecord:
        return AuditRecord.model_validate({"per": self.per, "owner": self.owner, **fields})


class Changed(NamedTuple):
    record: AuditRecord
    balances: list[Balance]
    """After the change."""


class _StoredCap(NamedTuple):
    ledger: str
    owner: str
    window: WindowName
    unit: str
    balance: Balance


def set_override(store: Store, selector: CapSelector, unit: str, limit: int, reason: str) -> Changed:
    """Give one cap a limit of its own until that is cleared. Raises `GovernorError` unless one cap is selected."""
    caps = [cap for cap in _stored_caps(store, selector) if cap.unit == unit]
    ledger = _choose_ledger(selector, _ledgers(caps, selector), unit)
    windows = _windows(caps, selector, ledger)
    if not windows:
        raise _no_cap(selector, unit)
    if len(windows) > 1:
        raise GovernorError(f"{selector} has several caps. Choose one with --window {' or '.join(windows)}.")
    record = selector.record(
        action="set", ledger=ledger, windows=windows, unit=unit, amount=from_units(unit, limit), reason=reason
    )
    cap = selector.balance_id(windows[0], unit)
    store.set_override(ledger, cap, limit, record.encode())
    return Changed(record, store.read_balances(ledger, [cap]))


def clear_overrides(store: Store, selector: CapSelector, reason: str) -> list[Changed]:
    """Return the selected caps to the protocol's limits. Raises `GovernorError` if none is overridden."""
    changes = []
    for ledger, owner, window, unit, balance in _stored_caps(store, selector):
        if owner == selector.owner and balance.overridden:
            record = selector.record(
                action="clear", ledger=ledger, windows=[window], unit=unit, amount=None, reason=reason
            )
            cap = selector.balance_id(window, unit)
            store.set_override(ledger, cap, None, record.encode())
            changes.append(Changed(record, store.read_balances(ledger, [cap])))
    if not changes:
        raise GovernorError(f"{selector} has no override to clear. `governor budget` marks those that exist.")
    return changes


def adjust(store: Store, selector: CapSelector, usd: int, reason: str, ended_month: Period | None) -> Changed:
    """Add `usd` to an owner's spending in one ledger: to the report, and to each of their caps in USD.

    In an `ended_month`, only a cap without a window changes. Raises `GovernorError` unless one ledger is
    selected, or for a refund of more than was spent.
    """
    reported = _reported_usd(store, selector, ended_month or Period.month_of(datetime.now(UTC).date()))
    caps = [cap for cap in _stored_caps(store, selector) if cap.unit == "usd"]
    ledger = _choose_ledger(selector, _ledgers(caps, selector) or reported.keys(), "usd")
    windows = [each for each in _windows(caps, selector, ledger) if each == "none" or not ended_month]
    if not windows and ledger not in reported:
        raise _no_cap(selector, "usd")
    ids = [selector.balance_id(window, "usd") for window in windows]
    # The report lacks what the first release charged, and a short window lacks the rest of the month.
    in_report = reported.get(ledger, 0)
    in_balance = store.read_balances(ledger, ids)[0].spent if ids and not ended_month else -1
    if usd < -max(in_report, in_balance):
        raise _refund_too_large(selector, max(in_report, in_balance))
    month = ended_month and f"{ended_month.first:%Y-%m}"
    amount = from_units("usd", usd)
    record = selector.record(
        action="adjust", ledger=ledger, windows=windows, unit="usd", amount=amount, month=month, reason=reason
    )
    labels = () if selector.per in ("task", "thread") else ((selector.per, selector.owner),)
    keys = spend_keys(Payer(None, None, labels, KeptLabels(frozenset([selector.per]), frozenset(), False)))
    entry = SpendEntry(keys, SpendTotals(usd, adjusted_usd=usd), ended_month.last if ended_month else None)
    reply = store.adjust(ledger, ids, entry, record.encode(), covered=in_balance >= in_report)
    if not reply.ok:  # Another refund came first.
        raise _refund_too_large(selector, reply.balances[0].spent)
    return Changed(record, list(reply.balances))


def _stored_caps(store: Store, selector: CapSelector) -> list[_StoredCap]:
    """Those of every owner, since a new customer has none yet."""
    found = []
    for ledger, balances in store.balances().items():
        for balance in balances if selector.ledger in (None, ledger) else ():
            per, owner, window, unit = json.loads(balance.key)
            if per == selector.per and selector.window in (None, window or "none"):
                found.append(_StoredCap(ledger, owner, window or "none", unit, balance))
    return found


def _ledgers(caps: list[_StoredCap], selector: CapSelector) -> set[str]:
    """Those that the owner has used, or else all that have such a cap."""
    return {cap.ledger for cap in caps if cap.owner == selector.owner} or {cap.ledger for cap in caps}


def _choose_ledger(selector: CapSelector, candidates: Collection[str], unit: str) -> str:
    if selector.ledger is not None:
        return selector.ledger
    if len(candidates) > 1:
        choices = " or ".join(map(repr, sorted(candidates)))
        raise GovernorError(f"{selector} can be in several ledgers. Choose one with --ledger {choices}.")
    if not candidates:
        raise _no_cap(selector, unit)
    return next(iter(candidates))


def _windows(caps: list[_StoredCap], selector: CapSelector, ledger: str) -> list[WindowName]:
    found = {selector.window} if selector.window else {cap.window for cap in caps if cap.ledger == ledger}
    return [window for window in WINDOW_NAMES if window in found]


def _reported_usd(store: Store, selector: CapSelector, period: Period) -> dict[str, int]:
    """What the owner has spent, by ledger."""
    by_ledger: dict[str, int] = {}
    for stored in store.read_spend(series_name([selector.per]), *period):
        if RowName(*json.loads(stored.row)).values == [selector.owner]:
            by_ledger[stored.ledger] = by_ledger.get(stored.ledger, 0) + stored.totals.usd
    return by_ledger


def _no_cap(selector: CapSelector, unit: str) -> GovernorError:
    return GovernorError(
        f"No cap per {selector.per} in {'USD' if unit == 'usd' else unit} has been used in its current window. "
        "Check the label against `governor budget`, or name the cap with both --ledger and --window."
    )


def _refund_too_large(selector: CapSelector, spent: int) -> GovernorError:
    return GovernorError(
        f"{selector} has spent {format_units('usd', spent)}, and a refund cannot be more. Nothing was changed. "
        "For an earlier month use --month, and to allow more spending use `governor budget set`."
    )
