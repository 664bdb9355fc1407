"""`governor runs`"""

from typing import Annotated

import typer

from governor.cli.options import JsonOption, StoreOption, TaskFilter, opened
from governor.cli.output import Part, print_json, print_table, say
from governor.records import RunSummary
from governor.util.formatting import ago, amounts, status


def runs(
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, max=1_000_000, metavar="N", help="How many runs to list.")
    ] = 20,
    task: TaskFilter = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the newest runs."""
    with opened(store) as source:
        summaries = source.summaries(limit + 1, task=task)
    if as_json:
        print_json(summaries[:limit])
    elif summaries:
        print_runs(summaries[:limit])
        if len(summaries) > limit:
            say((f"There are older runs: --limit {limit * 5} lists more.", "dim"))
    elif task is not None:
        say(f"There are no runs of the task {task!r} in {source}.")
    else:
        say(f"There are no runs in {source} yet. Run a governed agent, or `governor demo`.")


def print_runs(summaries: list[RunSummary]) -> None:
    headers = ("RUN", "TASK", "STATUS", "STARTED", "SPENT", "FAILURES")
    print_table(headers, map(_row, summaries), right=headers[3:])


def _row(run: RunSummary) -> list[Part]:
    spent = next(iter(amounts(run.spent)), "-")
    failures = sum(run.failure_counts.values())
    failure_count = f"{failures:,}" if failures else "-"
    return [run.id, run.task, status(run.status), ago(run.started_at), spent, failure_count]
