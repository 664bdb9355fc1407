"""`governor export`"""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from governor.attribution.diagnosis import diagnose, find_step
from governor.cli.options import RunArgument, StoreOption, open_existing_store
from governor.cli.output import print_line
from governor.errors import GovernorError
from governor.export import SIGNATURE, graph, html, otlp, without_content
from governor.records import RunReport, Step
from governor.stores.lookup import find_run


class ExportFormat(StrEnum):
    html = "html"
    dot = "dot"
    mermaid = "mermaid"
    otlp = "otlp"


_FORMAT_BY_SUFFIX = {
    ".html": ExportFormat.html,
    ".htm": ExportFormat.html,
    ".dot": ExportFormat.dot,
    ".gv": ExportFormat.dot,
    ".mmd": ExportFormat.mermaid,
    ".mermaid": ExportFormat.mermaid,
    ".json": ExportFormat.otlp,
    ".jsonl": ExportFormat.otlp,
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
            help="The file to write, or - for stdout. By default HTML goes to run-ID.html, and the rest to stdout.",
        ),
    ] = None,
    export_format: Annotated[
        ExportFormat | None,
        typer.Option("--format", "-f", case_sensitive=False, help="Default: by file extension, else html."),
    ] = None,
    step: Annotated[
        str | None, typer.Option("--step", metavar="STEP", help="Mark the suspect and path for this step.")
    ] = None,
    content: Annotated[bool, typer.Option(help="Include previews and failure messages.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is not an export.")] = False,
    store: StoreOption = None,
) -> None:
    """Write a run as one offline HTML page, DOT, Mermaid or OTLP JSON."""
    export_format = export_format or _infer_format(output)
    with open_existing_store(store) as source:
        report, span_step = find_run(source, run)
    report = report if content else without_content(report)
    step_name = span_step if step is None else step
    selected = None if step_name is None else find_step(report, step_name)
    if output is None and export_format is ExportFormat.html:
        output = Path(f"run-{re.sub(r'[^A-Za-z0-9_-]', '_', report.id)[:80]}.html")
    if output is None or output == _STDOUT:
        typer.echo(_render(export_format, report, selected), nl=False)
        return
    try:
        if not force:
            _check_replaceable(output)
        output.write_bytes(_render(export_format, report, selected))
    except OSError as error:
        raise GovernorError(f"Cannot write {output}: {error.strerror}. Name another file with -o.") from None
    print_line(f"Wrote run {report.id} to ", (str(output), "bold"))


def _infer_format(output: Path | None) -> ExportFormat:
    if output is None or output == _STDOUT:
        return ExportFormat.html
    if (export_format := _FORMAT_BY_SUFFIX.get(output.suffix.lower())) is None:
        raise GovernorError(
            f"Cannot infer the format of {output}. End the name in .html, .dot, .mmd or .json, or pass --format."
        )
    return export_format


def _check_replaceable(output: Path) -> None:
    if output.is_file():
        with output.open("rb") as file:
            start = file.read(200)
        if start and SIGNATURE.encode() not in start:
            raise GovernorError(f"{output} exists and is not an export. Name another file, or pass --force.")


def _render(export_format: ExportFormat, report: RunReport, step: Step | None) -> bytes:
    if export_format is ExportFormat.html:
        return html.render(report, step).encode()
    if export_format is ExportFormat.otlp:
        return otlp.write(report).encode()
    draw = graph.to_dot if export_format is ExportFormat.dot else graph.to_mermaid
    return draw(report, diagnose(report, step.id if step else None)).encode()
