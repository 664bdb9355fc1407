"""`governor runs`"""

from typing import Annotated

import typer

from governor.cli.options import JsonOption, StoreOption, TaskFilter, open_existing_store
from governor.cli.output import Part, print_json, print_line, print_table
from governor.records import RunSummary
from governor.util.formatting import format_ago, format_amounts, styled_status


def runs(
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, max=1_000_000, metavar="N", help="How many runs to list.")
    ] = 20,
    task: TaskFilter = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the newest runs."""
    with open_existing_store(store) as source:
        summaries = source.summaries(limit + 1, task=task)
    if as_json:
        print_json(summaries[:limit])
    elif summaries:
        print_runs(summaries[:limit])
        if len(summaries) > limit:
            print_line((f"There are older runs: --limit {limit * 5} lists more.", "dim"))
    elif task is not None:
        print_line(f"There are no runs of the task {task!r} in {source}.")
    else:
        print_line(f"There are no runs in {source} yet. Run a governed agent, or `governor demo`.")


def print_runs(summaries: list[RunSummary]) -> None:
    headers = ("RUN", "TASK", "STATUS", "STARTED", "SPENT", "FAILURES")
    print_table(headers, map(_row, summaries), right=headers[3:])


def _row(run: RunSummary) -> list[Part]:
    spent = next(iter(format_amounts(run.spent)), "-")
    failures = sum(run.failure_counts.values())
    failure_count = f"{failures:,}" if failures else "-"
    return [run.id, run.task, styled_status(run.status), format_ago(run.started_at), spent, failure_count]
