"""`governor budget`"""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from itertools import groupby
from typing import Annotated

import typer

from governor.budget import changes
from governor.budget.balances import describe_balance
from governor.budget.changes import WINDOW_NAMES, AuditRecord, CapSelector, Changed
from governor.cli.options import JsonOption, StoreOption, open_existing_store
from governor.cli.output import Part, print_json, print_line, print_table
from governor.cli.spend import parse_month, parse_one_label
from governor.errors import GovernorError
from governor.protocol.scalars import MAX_AMOUNT, MAX_NUMBER
from governor.stores.base import UNKNOWN_LIMIT, Balance
from governor.util.formatting import format_until, format_usd, local_time
from governor.util.serialization import fix_surrogates
from governor.util.units import from_units, to_units

budget = typer.Typer()

OwnerOption = Annotated[list[str], typer.Option(metavar="NAME=VALUE", help="Whose cap, such as tenant=acme.")]
OwnerFilter = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only this owner.")]
LedgerOption = Annotated[
    str | None, typer.Option("--ledger", metavar="NAME", help="The cap's ledger, or else its task.")
]
WindowOption = Annotated[
    str | None,
    typer.Option("--window", metavar="WINDOW", help=f"The cap's window: {', '.join(WINDOW_NAMES)}."),
]
ReasonOption = Annotated[str, typer.Option(metavar="TEXT", help="Kept in the audit record.")]


@dataclass
class CapStatus:
    """One shared cap in its current window. The fields are the keys of `--json`."""

    task: str
    """The name of its ledger."""
    per: str
    owner: str
    window: str | None
    unit: str
    limit: Decimal | None
    """`None` if no call has claimed the cap in this window."""
    spent: Decimal
    held: Decimal
    left: Decimal | None
    resets_at: datetime | None
    overridden: bool


@budget.callback(invoke_without_command=True)
def show(
    context: typer.Context,
    task: Annotated[
        str | None, typer.Option("--task", "--ledger", metavar="NAME", help="Only this task or ledger.")
    ] = None,
    label: OwnerFilter = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how much of each shared cap is spent and held, override a cap, or give a refund."""
    if command := context.invoked_subcommand:
        if task or label or store or as_json:
            raise GovernorError(f"Put the options after the command: governor budget {command} --store ...")
        return
    owner = parse_one_label(label) if label else None
    with open_existing_store(store) as source:
        balances = source.balances()
    caps = [_cap_status(name, each) for name in balances if task in (None, name) for each in balances[name]]
    caps = sorted((cap for cap in caps if owner in (None, (cap.per, cap.owner))), key=_sort_key)
    if as_json:
        print_json(caps)
    elif caps:
        _print_caps(caps)
    else:
        of_task = "" if task is None else f" of the task {task!r}"
        of_owner = "" if owner is None else f" for {'='.join(owner)}"
        print_line(f"No shared cap{of_task}{of_owner} has been used in its current window.")
        print_line(
            "Caps across runs go under budget.shared in the protocol. `governor runs` shows what each run spent."
        )


@budget.command("set")
def set_cap(
    label: OwnerOption,
    total: Annotated[str | None, typer.Option(metavar="USD", help="The new cap in USD.")] = None,
    max_tokens: Annotated[str | None, typer.Option(metavar="N", help="The new cap in tokens.")] = None,
    credits: Annotated[str | None, typer.Option(metavar="N", help="The new cap in credits.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Go back to the protocol's caps.")] = False,
    ledger: LedgerOption = None,
    window: WindowOption = None,
    reason: ReasonOption = "",
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Override one customer's cap, in this window and all later ones."""
    options = [
        ("usd", "--total", total),
        ("tokens", "--max-tokens", max_tokens),
        ("credits", "--credits", credits),
    ]
    limits = [(unit, _parse_amount(unit, option, text)) for unit, option, text in options if text is not None]
    if len(limits) + clear != 1:
        raise GovernorError("Give one of --total, --max-tokens, --credits and --clear.")
    if any(limit < 0 for _, limit in limits):
        raise GovernorError("A cap cannot be negative. Give 0 to refuse all spending.")
    selector, reason = _selector(label, ledger, window), fix_surrogates(reason)
    with open_existing_store(store) as source:
        if clear:
            made = changes.clear_overrides(source, selector, reason)
        else:
            made = [changes.set_override(source, selector, *limits[0], reason)]
    _print_changes(made, as_json)


@budget.command()
def adjust(
    label: OwnerOption,
    usd: Annotated[
        str, typer.Option("--usd", metavar="USD", help="The amount to add. Negative for a refund.")
    ],
    reason: ReasonOption = "",
    month: Annotated[
        str | None, typer.Option(metavar="YYYY-MM", help="Correct the report of a month that has ended.")
    ] = None,
    ledger: LedgerOption = None,
    window: WindowOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change what one customer has spent, under their caps and in the report."""
    if not (amount := _parse_amount("usd", "--usd", usd)):
        raise GovernorError("--usd is 0, which changes nothing. Give an amount, negative for a refund.")
    period, today = None if month is None else parse_month(month), datetime.now(UTC).date()
    if period and period.first > today:
        raise GovernorError(f"The month {month} has not begun. Leave --month out to adjust this one.")
    ended_month = period if period and period.last < today else None
    selector = _selector(label, ledger, window)
    with open_existing_store(store) as source:
        made = changes.adjust(source, selector, amount, fix_surrogates(reason), ended_month)
    _print_changes([made], as_json)


@budget.command()
def log(label: OwnerFilter = None, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List the audit records of overrides and adjustments, the oldest first."""
    owner = parse_one_label(label) if label else None
    with open_existing_store(store) as source:
        records = [each for each in changes.audit_log(source) if owner in (None, (each.per, each.owner))]
    if as_json:
        print_json(records)
    elif records:
        rows = (
            [local_time(each.at), each.user or "-", each.ledger, _describe(each), each.reason]
            for each in records
        )
        print_table(("WHEN", "USER", "LEDGER", "CHANGE", "REASON"), rows)
    else:
        print_line(f"No override or adjustment is recorded{f' for {owner[0]}={owner[1]}' if owner else ''}.")


def _selector(label: list[str], ledger: str | None, window: str | None) -> CapSelector:
    per, owner = parse_one_label(label)
    if not owner:
        raise GovernorError(f"The label {per} has no value. Write it like --label {per}=acme.")
    known = next((name for name in WINDOW_NAMES if name == (window or "").lower()), None)
    if window is not None and known is None:
        raise GovernorError(f"--window is one of {', '.join(WINDOW_NAMES)}, not {window!r}.")
    return CapSelector(per, owner, ledger and fix_surrogates(ledger), known)


def _parse_amount(unit: str, option: str, text: str) -> int:
    """In the ledger's units."""
    largest = MAX_NUMBER if unit == "tokens" else MAX_AMOUNT
    try:
        amount = Decimal(text.replace("$", "", 1) if unit == "usd" else text)
        too_large = amount.copy_abs() > largest  # This raises for NaN.
    except InvalidOperation:
        raise GovernorError(f"{option} must be a number such as 50 or 0.25, not {text!r}.") from None
    if too_large:
        raise GovernorError(f"{option} is above the limit of {largest:,}. Give a smaller number.")
    if from_units(unit, units := to_units(unit, amount)) != amount:
        raise GovernorError(f"{option} is counted in steps of {from_units(unit, 1):f}. Round {text!r}.")
    return units


def _describe(record: AuditRecord) -> str:
    owner, amount = f"{record.per}={record.owner}", record.amount or Decimal(0)
    size = f"${abs(amount):,f}" if record.unit == "usd" else f"{amount:,f} {record.unit}"
    if record.action == "adjust":
        month = f" for {record.month}" if record.month else ""
        return f"{'Refunded' if amount < 0 else 'Charged'} {size} to {owner}{month}"
    window = "" if record.windows == ["none"] else f" for each {record.windows[0]}"
    if record.action == "clear":
        return f"Cleared the override of {owner} in {record.unit}{window}"
    return f"Set the cap of {owner} to {size}{window}"


def _print_changes(made: list[Changed], as_json: bool) -> None:
    if as_json:
        print_json([each.record for each in made])
        return
    for change in made:
        print_line(f"{_describe(change.record)}.")
    _print_caps([_cap_status(record.ledger, each) for record, balances in made for each in balances])


def _cap_status(ledger: str, balance: Balance) -> CapStatus:
    cap = describe_balance(ledger, balance)
    limit, left = (None, None) if balance.limit == UNKNOWN_LIMIT else (cap.total, cap.left)
    where = ledger, cap.per, cap.owner, cap.window or "", cap.unit
    return CapStatus(*where, limit, cap.spent, cap.held, left, cap.resets_at, balance.overridden)


def _sort_key(cap: CapStatus) -> tuple[str, Decimal, str, str]:
    """By ledger, and then the fullest first."""
    return cap.task, Decimal(1) if cap.left is None else cap.left / (cap.limit or 1), cap.per, cap.owner


def _print_caps(caps: list[CapStatus]) -> None:
    headers = ("CAP", "WINDOW", "LIMIT", "SPENT", "HELD", "LEFT", "RESETS")
    for index, (name, ledger_caps) in enumerate(groupby(caps, key=lambda cap: cap.task)):
        if index:
            print_line()
        print_line("Ledger ", (name, "bold"))
        print_table(headers, map(_row, ledger_caps), right=headers[2:6])


def _row(cap: CapStatus) -> list[Part]:
    def format_amount(amount: Decimal | None) -> str:
        if amount is None:
            return "-"
        return format_usd(amount) if cap.unit == "usd" else f"{amount:,f}"

    unit = "" if cap.unit == "usd" else f" {cap.unit}"
    return [
        "whole task" if cap.per == "task" else f"{cap.per}={cap.owner}",
        cap.window or "-",
        format_amount(cap.limit) + unit + (" (override)" if cap.overridden else ""),
        format_amount(cap.spent),
        format_amount(cap.held),
        (format_amount(cap.left), "red" if cap.left == 0 else ""),
        "never" if cap.resets_at is None else format_until(cap.resets_at),
    ]
