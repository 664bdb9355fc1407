"""`governor export`"""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from governor.attribution.diagnosis import diagnose, find_step
from governor.attribution.feedback import evidence_history, evidence_weights
from governor.cli.files import OutputOption, infer_format, write_output
from governor.cli.options import RunArgument, StoreOption, open_existing_store
from governor.errors import GovernorError
from governor.export import SIGNATURE, graph, html, otlp, without_content
from governor.replay.saved_run import SavedRun
from governor.stores.lookup import find_run

ExportFormat = StrEnum("ExportFormat", ["html", "dot", "mermaid", "otlp", "recording"])
_DEFAULT_SUFFIXES = {ExportFormat.html: ".html", ExportFormat.recording: ".recording.json"}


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
    """Write a run as one offline HTML page, DOT, Mermaid, OTLP JSON, or a recording to replay.

    Without --output, HTML goes to run-ID.html, a recording to run-ID.recording.json, and the other formats are printed.
    """
    export_format = export_format or infer_format(output, ExportFormat)
    is_recording = export_format is ExportFormat.recording
    if is_recording and not content:
        raise GovernorError("A recording cannot be replayed without its content. Leave out --no-content.")
    with open_existing_store(store) as source:
        report, span_step = find_run(source, run)
        saved = SavedRun.from_store(source, report) if is_recording else None
        weights = evidence_weights(evidence_history(source, report))
    report = report if content else without_content(report)
    step_name = span_step if step is None else step
    selected = None if step_name is None else find_step(report, step_name)
    if output is None and (suffix := _DEFAULT_SUFFIXES.get(export_format)):
        output = Path(f"run-{re.sub(r'[^A-Za-z0-9_-]', '_', report.id)[:80]}{suffix}")
    if saved is not None:
        text = saved.to_json(SIGNATURE)
    elif export_format is ExportFormat.html:
        text = html.render(report, selected, weights)
    elif export_format is ExportFormat.otlp:
        text = otlp.write(report)
    else:
        draw = graph.to_dot if export_format is ExportFormat.dot else graph.to_mermaid
        text = draw(report, diagnose(report, selected.id if selected else None, weights))
    write_output(output, text.encode(), f"Wrote run {report.id} to ", force=force)
