"""`governor protocol`: the versions in the store. Its commands for agents' requests are in `amendments`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from governor.cli import amendments
from governor.cli.amendments import NoteOption, fields_of
from governor.cli.init import DEFAULT_FILE
from governor.cli.options import JsonOption, StoreOption, opened
from governor.cli.output import print_json, print_table, safe, say
from governor.errors import GovernorError
from governor.protocol import warnings_for
from governor.registry.document import ProtocolDocument
from governor.registry.versions import Version, Versions, pushed_tasks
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
    edition = ProtocolDocument.read(Path(file), file)
    for warning in () if as_json else warnings_for(edition.protocol):
        say(("warning: ", "yellow"), f"{file}: {warning}")
    with closing(open_store(store)) as target:
        if str(target) == "memory://":
            raise GovernorError("No other process can read memory://. Push to SQLite or Redis.")
        versions = Versions(target, edition.protocol.task)
        _report(target, versions, versions.push(edition, note), as_json)


@protocol.command()
def show(
    task: TaskArgument = None,
    version: Annotated[int | None, typer.Option(metavar="N", help="By default the current one.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a version as it was written."""
    with opened(store) as source:
        versions = _versions(source, task)
        found = versions.numbered(version)
        text = versions.text(found)
    if as_json:
        print_json(fields_of(found) | {"text": text})
    elif sys.stdout.isatty():
        say((f"# {found.name}, pushed {local_time(found.pushed_at)}", "dim"))
        typer.echo("\n".join(map(safe, text.removesuffix("\n").split("\n"))))
    else:
        typer.echo(text.encode(), nl=False)


@protocol.command()
def history(task: TaskArgument = None, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List a task's versions, the current one first."""
    with opened(store) as source:
        found = _versions(source, task).history()
    if as_json:
        print_json([fields_of(each) for each in found])
        return
    rows = [(str(each.number), local_time(each.pushed_at), each.hash[:19], _remark(each)) for each in found]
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
    with opened(store) as source:
        versions = _versions(source, task)
        _report(source, versions, versions.roll_back(to, note), as_json)


for command in (amendments.amendments, amendments.review, amendments.accept, amendments.reject):
    protocol.command()(command)


def _versions(store: Store, task: str | None) -> Versions:
    if task is not None:
        return Versions(store, fix_surrogates(task))
    match pushed_tasks(store):
        case []:
            raise GovernorError(f"No protocol has been pushed to {store}. Run `governor protocol push FILE`.")
        case [only]:
            return Versions(store, only)
        case several:
            raise GovernorError(f"Several tasks have a protocol. Name one of: {', '.join(several)}.")


def _remark(version: Version) -> str:
    restored = "" if version.restores is None else f"Rolled back to {version.restores}."
    return f"{restored} {version.note}".strip()


def _report(store: Store, versions: Versions, pushed: Version | None, as_json: bool) -> None:
    """It names the store, since a push to one that no worker reads succeeds too."""
    version = pushed or versions.numbered(None)
    if as_json:
        print_json(fields_of(version) | {"changed": pushed is not None})
    elif pushed is None:
        say(f"That is {version.name} in {store} already. Nothing was changed.")
    else:
        same = "" if version.restores is None else f", the same as version {version.restores}"
        say(f"Pushed {version.name} to {store}{same}. Runs under it record {version.hash[:19]}.")
