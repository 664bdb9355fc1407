"""`governor protocol push | show | history | rollback`. The other subcommands are in `amendments`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from governor.cli import amendments
from governor.cli.amendments import NoteOption, json_fields
from governor.cli.init import DEFAULT_FILE
from governor.cli.options import JsonOption, StoreOption, open_existing_store
from governor.cli.output import escape_controls, print_json, print_line, print_table
from governor.errors import GovernorError
from governor.live_protocol.document import ProtocolDocument
from governor.live_protocol.versions import Version, Versions, pushed_tasks
from governor.protocol import warnings_for
from governor.stores import Store, open_store
from governor.util.formatting import local_time
from governor.util.serialization import fix_surrogates

protocol = typer.Typer(
    help="Push and roll back versions of a protocol, and decide on agents' requests.", no_args_is_help=True
)

TaskArgument = Annotated[
    str | None, typer.Argument(metavar="[TASK]", help="Needed only if several tasks have been pushed.")
]


@protocol.command()
def push(
    file: Annotated[str, typer.Argument(metavar="[FILE]")] = str(DEFAULT_FILE),
    note: NoteOption = "",
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a file the current version of its task, for every Governor.from_store."""
    document = ProtocolDocument.read(Path(file), file)
    for warning in () if as_json else warnings_for(document.protocol):
        print_line(("warning: ", "yellow"), f"{file}: {warning}")
    with closing(open_store(store)) as target:
        if str(target) == "memory://":
            raise GovernorError("No other process can read memory://. Push to SQLite or Redis.")
        versions = Versions(target, document.protocol.task)
        _print_push_result(target, versions, versions.push(document, note), as_json)


@protocol.command()
def show(
    task: TaskArgument = None,
    version: Annotated[int | None, typer.Option(metavar="N", help="By default the current one.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a version as it was written."""
    with open_existing_store(store) as source:
        versions = _versions_for(source, task)
        found = versions.get(version)
        text = versions.stored_document(found).text
    if as_json:
        print_json(json_fields(found) | {"text": text})
    elif sys.stdout.isatty():
        print_line((f"# {found.name}, pushed {local_time(found.pushed_at)}", "dim"))
        typer.echo("\n".join(map(escape_controls, text.removesuffix("\n").split("\n"))))
    else:
        typer.echo(text.encode(), nl=False)


@protocol.command()
def history(task: TaskArgument = None, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List a task's versions, the current one first."""
    with open_existing_store(store) as source:
        found = _versions_for(source, task).history()
    if as_json:
        print_json([json_fields(each) for each in found])
        return
    rows = []
    for each in found:
        note = each.note if each.restores is None else f"Rolled back to {each.restores}. {each.note}"
        rows.append((str(each.number), local_time(each.pushed_at), each.hash[:19], note.strip()))
    print_table(("Version", "Pushed", "Hash", "Note"), rows, right=("Version",))


@protocol.command()
def rollback(
    task: TaskArgument = None,
    to: Annotated[int | None, typer.Option(metavar="N", help="By default the version before.")] = None,
    note: NoteOption = "",
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Push an earlier version again."""
    with open_existing_store(store) as source:
        versions = _versions_for(source, task)
        _print_push_result(source, versions, versions.roll_back(to, note), as_json)


for command in (amendments.amendments, amendments.review, amendments.accept, amendments.reject):
    protocol.command()(command)


def _versions_for(store: Store, task: str | None) -> Versions:
    if task is not None:
        return Versions(store, fix_surrogates(task))
    match pushed_tasks(store):
        case []:
            raise GovernorError(f"No protocol has been pushed to {store}. Run `governor protocol push FILE`.")
        case [only]:
            return Versions(store, only)
        case several:
            raise GovernorError(f"Several tasks have a protocol. Name one of: {', '.join(several)}.")


def _print_push_result(store: Store, versions: Versions, pushed: Version | None, as_json: bool) -> None:
    """Name the store, since a push to one that no worker reads also succeeds."""
    version = pushed or versions.get(None)
    if as_json:
        print_json(json_fields(version) | {"changed": pushed is not None})
    elif pushed is None:
        print_line(f"That is {version.name} in {store} already. Nothing was changed.")
    else:
        same = "" if version.restores is None else f", the same as version {version.restores}"
        print_line(f"Pushed {version.name} to {store}{same}. Runs under it record {version.hash[:19]}.")
