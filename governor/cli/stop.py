"""`governor stop`"""

import itertools
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated

import typer

from governor.cli.common import JsonOption, StoreOption, opened, print_json, say
from governor.cli.runs import print_runs
from governor.engine.stop_requests import request_stop
from governor.errors import GovernorError
from governor.records import RunSummary
from governor.stores import Store
from governor.stores.lookup import find_run
from governor.util.formatting import count
from governor.util.serialization import fix_surrogates

_OPEN = ("running", "waiting")
_PAGE = 1000


def stop(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id or the start of it, or `last`.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="All runs that have this label. Repeat it to need several."),
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Goes into the run's failure.")] = "",
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """End one run, or all with a label, at their next step."""
    if (run is None) == (not label):
        raise GovernorError(
            "Name one run, or give labels: governor stop RUN, or governor stop --label NAME=VALUE"
        )
    labels = _labels(label or [])
    message = fix_surrogates(
        f"An operator stopped the run: {reason}" if reason else "An operator stopped the run."
    )
    with opened(store) as source:
        if run is None:
            ordered_at = datetime.now(UTC)
            request_stop(source, run_id=None, labels=labels, reason=message)
            reached = list(_open_runs(source, labels, ordered_at))
            otherwise = f"No running or waiting run is recorded with {' and '.join(label or [])}."
        else:
            report = find_run(source, fix_surrogates(run))[0]
            reached = [RunSummary(**dict(report))] if report.status in _OPEN else []
            if reached:
                request_stop(source, run_id=report.id, labels={}, reason=message)
            otherwise = (
                f"The run {report.id} has already ended, as {report.status}. There is nothing to stop."
            )
    if as_json:
        print_json(reached)
    elif reached:
        say(f"Told {count(len(reached), 'run')} to stop. A run ends at its next step, or when it is resumed.")
        print_runs(reached)
    else:
        say(otherwise)


def _labels(pairs: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = fix_surrogates(pair).partition("=")
        if not (name and equals):
            raise GovernorError(f"Write a label as NAME=VALUE, such as tenant=acme, not {pair!r}.")
        if labels.setdefault(name, value) != value:
            raise GovernorError(f"A run has only one value of {name!r}. Run the command once for each value.")
    return labels


def _open_runs(store: Store, labels: Mapping[str, str], at: datetime) -> Iterator[RunSummary]:
    """Those with the labels that were open at that moment. Some may have heeded the order since."""
    seen = set()  # New runs push old ones onto the next page.
    for offset in itertools.count(0, _PAGE):
        page = store.summaries(_PAGE, offset=offset)
        for run in page:
            was_open = run.status in _OPEN or (run.ended_at is not None and run.ended_at >= at)
            if (
                was_open
                and run.started_at <= at
                and labels.items() <= run.labels.items()
                and run.id not in seen
            ):
                seen.add(run.id)
                yield run
        if len(page) < _PAGE:
            return
