"""What the commands share: options, the store, and ways to print.

For bad input a command raises a `GovernorError` (exit code 2); for a finding, `typer.Exit(1)`.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Annotated

import typer
from pydantic_core import to_json
from rich.console import Console
from rich.table import Table
from rich.text import Text

from governor.stores import Store, open_store
from governor.util.serialization import fix_surrogates

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help="The store's URL. By default GOVERNOR_STORE, else the file .governor/governor.db.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN", callback=fix_surrogates, help="A run's id or the start of it, a span's id, or `last`."
    ),
]

# Controls, line breaks, marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNLIMITED = 100_000


def opened(store: str | None) -> closing[Store]:
    """For a `with` block. A store that does not exist is an error, and is not created."""
    return closing(open_store(store, create=False))


def safe(text: object) -> str:
    """One line that cannot steer a terminal: each control character is shown as its escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def console(*, stderr: bool = False, width: int | None = None) -> Console:
    """Reads no markup in what it prints. For colour, give it a `Text`."""
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


Part = str | tuple[str, str]
"""Text, or text and its style."""


def styled(*parts: Part) -> Text:
    """The parts as one line, each made safe."""
    return Text.assemble(
        *(safe(part) if isinstance(part, str) else (safe(part[0]), part[1]) for part in parts)
    )


def say(*parts: Part, indent: int = 0, wrap: bool = True) -> None:
    """Print one safe line. It is wrapped between words on a terminal, and never in a pipe."""
    out, text = console(), styled(*parts)
    if not out.is_terminal:
        typer.echo((" " * indent + text.plain).rstrip())
        return
    for line in text.wrap(out, max(out.width - indent, 20)) if wrap else [text]:
        line.rstrip()
        out.print(Text(" " * indent) + line, soft_wrap=True)


def complain(message: str) -> None:
    """Print an error, which may have several lines."""
    console(stderr=True).print("\n".join(map(safe, message.split("\n"))), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Part]], *, right: Sequence[str] = ()) -> None:
    """Every cell is made safe, and none is cut. The columns named in `right` are aligned to the right."""
    table = Table(box=None, pad_edge=False, show_header=any(headers), header_style="dim")
    for header in headers:
        table.add_column(header, justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(styled, row))
    out = console(width=None if console().is_terminal else _UNLIMITED)
    with out.capture() as drawn:
        out.print(table)
    typer.echo("\n".join(line.rstrip() for line in drawn.get().splitlines()), color=True)


def print_json(data: object) -> None:
    """Records, and lists and dicts of them. It is all ASCII, so it is safe in a terminal too."""
    typer.echo(to_json(data, indent=2, ensure_ascii=True, inf_nan_mode="null").decode())
