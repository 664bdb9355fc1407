"""Options and arguments that several commands share."""

from contextlib import closing
from typing import Annotated

import typer

from governor.errors import GovernorError
from governor.stores import Store, open_store
from governor.util.serialization import fix_surrogates

_STORE_HELP = "The store's URL. Defaults to GOVERNOR_STORE, then to the file .governor/governor.db."
_RUN_HELP = "A run id, a prefix of one, a span id, or `last`."

StoreOption = Annotated[str | None, typer.Option("--store", metavar="URL", help=_STORE_HELP)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TaskFilter = Annotated[str | None, typer.Option("--task", metavar="NAME", help="Only this task.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", callback=fix_surrogates, help=_RUN_HELP)]


def open_existing_store(store: str | None) -> closing[Store]:
    """Open the store that `--store` names, for a `with` block. A missing store is an error, and is not created."""
    return closing(open_store(store, create=False))


def parse_label_options(pairs: list[str]) -> dict[str, str]:
    """Read the values of `--label NAME=VALUE`. Raises `GovernorError`."""
    labels: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = fix_surrogates(pair).partition("=")
        if not (name and equals):
            raise GovernorError(f"Write a label as NAME=VALUE, such as tenant=acme, not {pair!r}.")
        if labels.setdefault(name, value) != value:
            raise GovernorError(f"A run has only one value of {name!r}. Run the command once for each value.")
    return labels
