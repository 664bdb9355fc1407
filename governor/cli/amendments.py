"""`governor protocol amendments | review | accept | reject`"""

import difflib
from pathlib import Path
from typing import Annotated, Any

import typer

from governor.cli.options import JsonOption, StoreOption, open_existing_store
from governor.cli.output import print_fields, print_json, print_line, print_table
from governor.errors import GovernorError
from governor.live_protocol.amendments import requests
from governor.live_protocol.amendments.requests import Amendment
from governor.live_protocol.amendments.review import Review
from governor.live_protocol.amendments.yaml_edit import as_yaml
from governor.records import Record
from governor.tuning.audit.report import Finding
from governor.util.formatting import format_ago, pluralize
from governor.util.serialization import fix_surrogates

MAX_NOTE_LENGTH = 1000
MAX_RUNS_LISTED = 10


def _validate_note(text: str) -> str:
    if len(text) > MAX_NOTE_LENGTH:
        raise GovernorError(f"--note is longer than the limit of {MAX_NOTE_LENGTH} characters. Shorten it.")
    return fix_surrogates(text)


NoteOption = Annotated[
    str, typer.Option("--note", metavar="TEXT", callback=_validate_note, help="The reason, which is stored.")
]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="A request's id, or the start of it.")]
FileOption = Annotated[
    Path | None,
    typer.Option("--file", metavar="FILE", help="The protocol to change, in place of the one in the store."),
]


def json_fields(record: Record) -> dict[str, Any]:
    """A record's fields for `--json`, without the internal ones."""
    key = {"key": record.key} if isinstance(record, Amendment) else {}
    return record.model_dump(exclude={"format", "digest", "path"}) | key


def amendments(
    decided: Annotated[bool, typer.Option("--all", help="Also list decided requests.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the changes that agents have asked for."""
    with open_existing_store(store) as source:
        found = [each for each in requests.amendments(source) if decided or each.status == "pending"]
    if as_json:
        print_json([json_fields(each) for each in found])
    elif not found:
        print_line("No request waits for a decision.")
    else:
        for each in found:
            _print_request(each)
        pending = next((each for each in found if each.status == "pending"), None)
        hint = f" To see what one would do: governor protocol review {pending.id}" if pending else ""
        print_line(f"{pluralize(len(found), 'request')}.{hint}")


def review(
    id: IdArgument,
    file: FileOption = None,
    last: Annotated[int, typer.Option(metavar="N", min=1, help="Audit the newest N runs.")] = 200,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the difference that a request would make, and audit it on the task's runs."""
    # Imported here, so that the other protocol commands do not load the engine.
    from governor.tuning.comparison import compare_protocols
    from governor.tuning.history.sources import from_store

    with open_existing_store(store) as source:
        change = Review(source, requests.find(source, id), file)
        if not as_json:
            _print_request(change.amendment)
            _print_change(change)
        runs = from_store(source, change.amendment.task, last=last)
        effect = compare_protocols(change.current.protocol, change.amended.protocol, runs)
    if as_json:
        details = {"diff": _diff(change), "remarks": change.remarks(), "audit": effect}
        print_json(json_fields(change.amendment) | details)
        return
    print_line(
        f"Of {pluralize(effect.runs, 'stored run')}, the protocol refuses something in {effect.with_findings_now:,} "
        f"now, and would in {effect.with_findings_after:,} with this change."
    )
    if rows := [(each.run, _summarize(each.lifted), _summarize(each.added)) for each in effect.differences]:
        print_table(("Run", "No longer refused", "Newly refused"), rows[-MAX_RUNS_LISTED:])
    if len(rows) > MAX_RUNS_LISTED:
        print_line(f"{pluralize(len(rows) - MAX_RUNS_LISTED, 'older run')} differ too. --json lists them.")
    for rule in effect.undecided:
        print_line(("undecided: ", "yellow"), rule)


def accept(
    id: IdArgument,
    file: FileOption = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    note: NoteOption = "",
    store: StoreOption = None,
) -> None:
    """Make the change that a request asks for, in the current version."""
    with open_existing_store(store) as source:
        requests.check_pending(amendment := requests.find(source, id))
        change = Review(source, amendment, file)
        _print_change(change)
        if not (yes or typer.confirm("Accept this change?")):
            print_line("Nothing was changed, and the request still waits.")
            raise typer.Exit(1)
        version = change.accept(note)
    if file is not None:
        print_line(f"Accepted, and written to {file}.")
    elif version is None:
        print_line("Accepted. The current version says so already.")
    else:
        print_line(f"Accepted, and pushed as {version.name}.")
        print_line("Update your own file, or its next push undoes this: governor protocol show > FILE")


def reject(id: IdArgument, note: NoteOption = "", store: StoreOption = None) -> None:
    """Reject a request."""
    with open_existing_store(store) as source:
        requests.decide(source, amendment := requests.find(source, id), "rejected", note)
    print_line(f"Rejected the request {amendment.id}.")


def _print_request(amendment: Amendment) -> None:
    print_line((amendment.id, "bold"), f" {amendment.key}: {amendment.was} -> {as_yaml(amendment.value)}")
    print_fields(
        ("  Agent says", amendment.reason),
        ("  Asked", f"{format_ago(amendment.asked_at)}, under {amendment.base[:19]}"),
        ("  Run", f"{amendment.run} ({amendment.task})"),
        ("  Status", f"{amendment.status}: {amendment.note}".removesuffix(": ")),
    )
    print_line()


def _summarize(findings: list[Finding]) -> str:
    more = f" and {len(findings) - 1:,} more" if len(findings) > 1 else ""
    return f"{findings[0].step} ({findings[0].rule}){more}" if findings else ""


def _diff(change: Review) -> list[str]:
    old, new = (each.text.removesuffix("\n").split("\n") for each in (change.current, change.amended))
    return list(difflib.unified_diff(old, new, change.current.name, "with this change", lineterm=""))


def _print_change(change: Review) -> None:
    for line in _diff(change):
        print_line((line, {"+": "green", "-": "red", "@": "dim"}.get(line[0], "")), wrap=False)
    for remark in change.remarks():
        print_line(("note: ", "yellow"), remark)
    print_line()
