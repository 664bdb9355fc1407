"""`governor export`"""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from governor.attribution.diagnosis import diagnose, find_step
from governor.cli.files import OutputOption, infer_format, write_output
from governor.cli.options import RunArgument, StoreOption, open_existing_store
from governor.export import graph, html, otlp, without_content
from governor.stores.lookup import find_run

ExportFormat = StrEnum("ExportFormat", ["html", "dot", "mermaid", "otlp"])


def export(
    run: RunArgument = "last",
    output: OutputOption = None,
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
    """Write a run as one offline HTML page, DOT, Mermaid or OTLP JSON.

    Without --output, HTML goes to run-ID.html, and the other formats are printed.
    """
    export_format = export_format or infer_format(output, ExportFormat)
    with open_existing_store(store) as source:
        report, span_step = find_run(source, run)
    report = report if content else without_content(report)
    step_name = span_step if step is None else step
    selected = None if step_name is None else find_step(report, step_name)
    if output is None and export_format is ExportFormat.html:
        output = Path(f"run-{re.sub(r'[^A-Za-z0-9_-]', '_', report.id)[:80]}.html")
    if export_format is ExportFormat.html:
        text = html.render(report, selected)
    elif export_format is ExportFormat.otlp:
        text = otlp.write(report)
    else:
        draw = graph.to_dot if export_format is ExportFormat.dot else graph.to_mermaid
        text = draw(report, diagnose(report, selected.id if selected else None))
    write_output(output, text.encode(), f"Wrote run {report.id} to ", force=force)
