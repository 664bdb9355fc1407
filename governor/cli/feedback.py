"""`governor feedback`: record whether a run was right."""

import time
from typing import Annotated

import typer

from governor.attribution.feedback import parse_feedback, record_feedback
from governor.cli.options import JsonOption, RunArgument, StoreOption, open_existing_store
from governor.cli.output import print_json, print_line
from governor.errors import GovernorError
from governor.protocol import Protocol
from governor.stores.lookup import find_run
from governor.telemetry.redaction import Redactor


def feedback(
    run: RunArgument,
    ok: Annotated[
        bool | None, typer.Option("--ok/--wrong", "--good/--bad", help="Whether the run was right.")
    ] = None,
    note: Annotated[str | None, typer.Option("--note", metavar="TEXT", help="Kept with the run.")] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Record whether a run was right. A wrong run stays out of the baselines."""
    if ok is None:
        raise GovernorError("Say whether the run was right, with --ok or --wrong.")
    given = parse_feedback(ok, note, Redactor(Protocol().telemetry.redact), time.time())
    with open_existing_store(store) as source:
        report, _ = find_run(source, run)
        record_feedback(source, report, given)
    if json:
        print_json({"id": report.id, **dict(given)})
    else:
        outcome = "right." if ok else "wrong. It stays out of the baselines."
        print_line("Run ", (report.id, "bold"), f" of {report.task} is marked {outcome}")
