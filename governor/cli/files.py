"""Writes an export or a drawing to a file, or to standard output."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from governor.cli.output import print_line
from governor.errors import GovernorError
from governor.export import SIGNATURE

F = TypeVar("F", bound=StrEnum)
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="The file to write, or - to print.")
]

_STDOUT = Path("-")
_SUFFIXES = {
    "html": (".html", ".htm"),
    "dot": (".dot", ".gv"),
    "mermaid": (".mmd", ".mermaid"),
    "otlp": (".json", ".jsonl"),
    "recording": (".recording",),
    "svg": (".svg",),
    "png": (".png",),
}


def infer_format(output: Path | None, formats: type[F]) -> F:
    """The format that the file's extension names. Without a file, it is the first of `formats`."""
    for each in formats:
        if output is None or output == _STDOUT or output.suffix.lower() in _SUFFIXES[each]:
            return each
    known = ", ".join(_SUFFIXES[each][0] for each in formats)
    raise GovernorError(f"Cannot infer the format of {output}. End it in one of {known}, or pass --format.")


def write_output(output: Path | None, data: bytes, confirmation: str, *, force: bool) -> None:
    """Print the data, or write it to a file. Only `force` replaces a file that is not an earlier export."""
    if output is None or output == _STDOUT:
        typer.echo(data, nl=False)
        return
    try:
        if not force and output.is_file():
            with output.open("rb") as file:
                start = file.read(200)
            if start and SIGNATURE.encode() not in start:
                raise GovernorError(f"{output} exists and is not an export. Name another, or pass --force.")
        output.write_bytes(data)
    except OSError as error:
        raise GovernorError(f"Cannot write {output}: {error.strerror}. Name another file with -o.") from None
    print_line(confirmation, (str(output), "bold"))
