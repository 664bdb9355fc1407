"""Prints text, tables and JSON. Control characters are escaped, so that a run's data cannot affect the terminal."""

import re
from collections.abc import Iterable, Sequence

import typer
from pydantic_core import to_json
from rich.console import Console
from rich.table import Table
from rich.text import Text

Part = str | tuple[str, str]
"""Text, or text and its Rich style."""

# Control characters, line breaks, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNLIMITED_WIDTH = 100_000


def escape_controls(text: object) -> str:
    """The text as one line, with each control character replaced by its escape sequence."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def console(*, stderr: bool = False, width: int | None = None) -> Console:
    """A Rich console that does not interpret markup. For colour, pass it a `Text`."""
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def _join_escaped(*parts: Part) -> Text:
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((escape_controls(text), style) for text, style in styled))


def print_line(*parts: Part, indent: int = 0, wrap: bool = True) -> None:
    """Print one line. It is word-wrapped on a terminal, and never in a pipe."""
    out, text = console(), _join_escaped(*parts)
    if not out.is_terminal:
        typer.echo((" " * indent + text.plain).rstrip())
        return
    for line in text.wrap(out, max(out.width - indent, 20)) if wrap else [text]:
        line.rstrip()
        out.print(Text(" " * indent) + line, soft_wrap=True)


def print_error(message: str) -> None:
    """Print an error, which may have several lines."""
    console(stderr=True).print("\n".join(map(escape_controls, message.split("\n"))), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Part]], *, right: Sequence[str] = ()) -> None:
    """Print a table without truncating any cell. The columns named in `right` are right-aligned."""
    table = Table(box=None, pad_edge=False, show_header=any(headers), header_style="dim")
    for header in headers:
        table.add_column(header, justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_join_escaped, row))
    out = console(width=None if console().is_terminal else _UNLIMITED_WIDTH)
    with out.capture() as captured:
        out.print(table)
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=True)


def print_fields(*fields: tuple[str, Part | None]) -> None:
    """Print names and values in two columns, skipping empty values."""
    print_table(("", ""), [((name, "dim"), value) for name, value in fields if value])


def print_json(data: object) -> None:
    """Print records, or lists and dicts of them. The output is ASCII, so it is safe in a terminal too."""
    typer.echo(to_json(data, indent=2, ensure_ascii=True, inf_nan_mode="null").decode())
