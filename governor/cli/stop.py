"""`governor stop`"""

import itertools
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated

import typer

from governor.cli.options import JsonOption, StoreOption, open_existing_store, parse_label_options
from governor.cli.output import print_json, print_line
from governor.cli.runs import print_runs
from governor.engine.stop_requests import request_stop
from governor.errors import GovernorError
from governor.records import RunSummary
from governor.stores import Store
from governor.stores.lookup import find_run
from governor.util.formatting import pluralize
from governor.util.serialization import fix_surrogates

_OPEN_STATUSES = ("running", "waiting")
_PAGE_SIZE = 1000


def stop(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run id, a prefix of one, or `last`.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Stop all runs with this label. Repeat to require several."),
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Recorded in the run's failure message.")] = "",
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop one run, or all runs with a label, at their next step."""
    if (run is None) == (not label):
        raise GovernorError(
            "Name one run, or give labels: governor stop RUN, or governor stop --label NAME=VALUE"
        )
    labels = parse_label_options(label or [])
    message = "An operator stopped the run" + (f": {fix_surrogates(reason)}" if reason else ".")
    with open_existing_store(store) as source:
        if run is None:
            requested_at = datetime.now(UTC)
            request_stop(source, run_id=None, labels=labels, reason=message)
            affected = list(_open_runs(source, labels, requested_at))
            no_match = f"No running or waiting run is recorded with {' and '.join(label or [])}."
        else:
            report = find_run(source, fix_surrogates(run))[0]
            affected = [RunSummary(**dict(report))] if report.status in _OPEN_STATUSES else []
            if affected:
                request_stop(source, run_id=report.id, labels={}, reason=message)
            no_match = f"The run {report.id} has already ended, as {report.status}. There is nothing to stop."
    if as_json:
        print_json(affected)
    elif affected:
        print_line(
            f"Asked {pluralize(len(affected), 'run')} to stop. A run ends at its next step, or when resumed."
        )
        print_runs(affected)
    else:
        print_line(no_match)


def _open_runs(store: Store, labels: Mapping[str, str], at: datetime) -> Iterator[RunSummary]:
    """The runs with these labels that were open at the time `at`. Some may have stopped since."""
    seen = set()  # New runs push old ones onto the next page.
    for offset in itertools.count(0, _PAGE_SIZE):
        page = store.summaries(_PAGE_SIZE, offset=offset)
        for run in page:
            was_open = run.status in _OPEN_STATUSES or (run.ended_at is not None and run.ended_at >= at)
            matches = run.started_at <= at and labels.items() <= run.labels.items()
            if was_open and matches and run.id not in seen:
                seen.add(run.id)
                yield run
        if len(page) < _PAGE_SIZE:
            return
