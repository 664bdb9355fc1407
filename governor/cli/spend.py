"""`governor spend`"""

from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated

import typer

from governor.budget.spend_report import (
    LABEL_PREFIX,
    Period,
    SpendAmounts,
    SpendQuery,
    SpendReport,
    spend_report,
)
from governor.cli.csv_output import print_csv
from governor.cli.options import JsonOption, StoreOption, TaskFilter, open_existing_store, parse_label_options
from governor.cli.output import Part, print_error, print_json, print_line, print_table
from governor.errors import GovernorError
from governor.stores.base import MAX_BOUNDED_ROWS
from governor.util.formatting import format_usd
from governor.util.serialization import fix_surrogates

_HEADERS = ("USD", "ESTIMATED", "ADJUSTED", "TOKENS", "CREDITS", "CALLS")


def spend(
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A label, model, task or day. Repeat for several. Defaults to task."
        ),
    ] = None,
    month: Annotated[
        str | None, typer.Option(metavar="YYYY-MM", help="A month in UTC. Defaults to this one.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The first day, in UTC.")] = None,
    until: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The last day, in UTC.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only spending with this label.")
    ] = None,
    task: TaskFilter = None,
    ledger: Annotated[str | None, typer.Option(metavar="NAME", help="Only this ledger.")] = None,
    store: StoreOption = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Report what was spent, by label, model, task or day."""
    if as_csv and as_json:
        raise GovernorError("Choose one of --csv and --json.")
    columns = [_column(fix_surrogates(name)) for name in dict.fromkeys(by or ["task"])]
    only = parse_one_label(label) if label else None
    query = SpendQuery(_period(month, since, until), columns, only, task, ledger)
    with open_existing_store(store) as source:
        report = spend_report(source, query)
    names = [*columns, *SpendAmounts._fields]
    if as_json:
        rows = ([*row.group, *map(_exact, row.amounts)] for row in report.rows)
        print_json([dict(zip(names, row, strict=True)) for row in rows])
    elif as_csv:
        print_csv(names, ([*row.group, *row.amounts] for row in report.rows))
    else:
        _print_report(query, report)
    for name in report.overflowed:
        print_error(
            f"The label {name} had over {MAX_BOUNDED_ROWS:,} rows on some days, so part of the spending lacks it. "
            "To keep all its values from now on, list it in budget.spend_labels."
        )
    if report.unpaired:
        print_error(
            f"The labels {' and '.join(report.unpaired)} were not kept together, so part of the spending lacks the "
            "second. To keep them together from now on, list them in budget.spend_labels."
        )


def parse_one_label(pairs: list[str]) -> tuple[str, str]:
    """Read a `--label` that can be given only once. Raises `GovernorError`."""
    labels = parse_label_options(pairs)
    if len(labels) != 1:
        raise GovernorError("Give one label, such as --label tenant=acme.")
    return labels.popitem()


def parse_month(text: str) -> Period:
    """Read `--month`. Raises `GovernorError`."""
    try:
        return Period.month_of(date.fromisoformat(f"{text.strip()}-01"))
    except ValueError:
        raise GovernorError(f"Write --month as YYYY-MM, such as 2026-12, not {text!r}.") from None


def _parse_day(option: str, text: str) -> date:
    try:
        return date.fromisoformat(text.strip())
    except ValueError:
        raise GovernorError(f"Write {option} as YYYY-MM-DD, such as 2026-12-31, not {text!r}.") from None


def _period(month: str | None, since: str | None, until: str | None) -> Period:
    today = datetime.now(UTC).date()
    if since is None and until is None:
        return Period.month_of(today) if month is None else parse_month(month)
    if month is not None:
        raise GovernorError("Give either --month, or --since and --until.")
    last = today if until is None else _parse_day("--until", until)
    first = last.replace(day=1) if since is None else _parse_day("--since", since)
    if first > last:
        raise GovernorError(f"The first day, {first}, is after the last, {last}. Check --since and --until.")
    return Period(first, last)


def _column(name: str) -> str:
    return LABEL_PREFIX + name if name in SpendAmounts._fields else name


def _exact(amount: object) -> object:
    return f"{amount:f}" if isinstance(amount, Decimal) else amount


def _print_report(query: SpendQuery, report: SpendReport) -> None:
    days = f"from {query.period.first} to {query.period.last}, UTC"
    if not report.rows:
        print_line(f"No such spending is recorded {days}.")
        return
    headers = [header for header in _HEADERS if header != "CREDITS" or report.total.credits]

    def cells(amounts: SpendAmounts) -> list[Part]:
        texts = [*map(format_usd, amounts[:3]), *(f"{Decimal(amount):,f}" for amount in amounts[3:])]
        return [text for header, text in zip(_HEADERS, texts, strict=True) if header in headers]

    rows = [
        [*(value or ("(none)", "dim") for value in row.group), *cells(row.amounts)] for row in report.rows
    ]
    rows.append([("Total", "bold"), *[""] * (len(query.by) - 1), *cells(report.total)])
    print_line(f"Spending {days}")
    print_table([*(column.upper() for column in query.by), *headers], rows, right=headers)
