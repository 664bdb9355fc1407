"""`governor export`"""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from governor.attribution.diagnosis import diagnose, find_step
from governor.cli.common import RunArgument, StoreOption, opened, say
from governor.errors import GovernorError
from governor.export import SIGNATURE, graph, html, otlp, without_content
from governor.records import RunReport, Step
from governor.stores.lookup import find_run


class Format(StrEnum):
    html = "html"
    dot = "dot"
    mermaid = "mermaid"
    otlp = "otlp"


_ENDINGS = {
    ".html": Format.html,
    ".htm": Format.html,
    ".dot": Format.dot,
    ".gv": Format.dot,
    ".mmd": Format.mermaid,
    ".mermaid": Format.mermaid,
    ".json": Format.otlp,
    ".jsonl": Format.otlp,
}
_STDOUT = Path("-")


def export(
    run: RunArgument = "last",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Where to write, or - to print. By default HTML goes to run-ID.html, and the rest is printed.",
        ),
    ] = None,
    form: Annotated[
        Format | None,
        typer.Option(
            "--format", "-f", case_sensitive=False, help="By default, by the file's ending, else html."
        ),
    ] = None,
    step: Annotated[
        str | None, typer.Option("--step", metavar="STEP", help="Mark the suspect and path for this step.")
    ] = None,
    content: Annotated[bool, typer.Option(help="Include previews and the messages of failures.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is not an export.")] = False,
    store: StoreOption = None,
) -> None:
    """Write a run as one offline HTML page, DOT, Mermaid or OTLP JSON."""
    form = form or _format_of(output)
    with opened(store) as source:
        report, span_step = find_run(source, run)
    report = report if content else without_content(report)
    wanted = span_step if step is None else step
    chosen = None if wanted is None else find_step(report, wanted)
    if output is None and form is Format.html:
        output = Path(f"run-{re.sub(r'[^A-Za-z0-9_-]', '_', report.id)[:80]}.html")
    if output is None or output == _STDOUT:
        typer.echo(_written(form, report, chosen), nl=False)
        return
    try:
        if not force:
            _check_replaceable(output)
        output.write_bytes(_written(form, report, chosen))
    except OSError as error:
        raise GovernorError(f"Cannot write {output}: {error.strerror}. Name another file with -o.") from None
    say(f"Wrote run {report.id} to ", (str(output), "bold"))


def _format_of(output: Path | None) -> Format:
    if output is None or output == _STDOUT:
        return Format.html
    if (form := _ENDINGS.get(output.suffix.lower())) is None:
        raise GovernorError(
            f"The name {output} does not tell the format. End it in .html, .dot, .mmd or .json, or give --format."
        )
    return form


def _check_replaceable(output: Path) -> None:
    if output.is_file():
        with output.open("rb") as file:
            start = file.read(200)
        if start and SIGNATURE.encode() not in start:
            raise GovernorError(f"{output} exists and is not an export. Name another file, or give --force.")


def _written(form: Format, report: RunReport, step: Step | None) -> bytes:
    if form is Format.html:
        return html.write(report, step).encode()
    if form is Format.otlp:
        return otlp.write(report).encode()
    draw = graph.dot if form is Format.dot else graph.mermaid
    return draw(report, diagnose(report, step.id if step else None)).encode()
