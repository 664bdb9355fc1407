"""`governor runs`"""

import shlex
from typing import Annotated, cast

import typer

from governor.cli.options import JsonOption, StoreOption, TaskFilter, open_existing_store, parse_label_options
from governor.cli.output import Part, print_json, print_line, print_table
from governor.queries.filters import RunFilter, parse_time
from governor.queries.finder import list_runs
from governor.records import RunOrder, RunSummary
from governor.util.formatting import format_ago, format_amounts, styled_status


def runs(
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, max=1_000_000, metavar="N", help="How many runs to list.")
    ] = 20,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Only runs with this label. Repeat to require several."),
    ] = None,
    task: TaskFilter = None,
    status: Annotated[
        str | None,
        typer.Option("--status", metavar="STATUS", help="Only runs with this status, such as failed."),
    ] = None,
    failure: Annotated[
        str | None, typer.Option(metavar="CODE", help="Only runs that have a failure with this code.")
    ] = None,
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="Only runs that called this tool.")] = None,
    thread: Annotated[str | None, typer.Option(metavar="ID", help="Only runs on this thread.")] = None,
    feedback: Annotated[
        str | None, typer.Option(metavar="good|bad", help="Only runs with this feedback.")
    ] = None,
    suspect: Annotated[
        bool | None,
        typer.Option("--suspect/--no-suspect", help="Only runs for which `why` has a suspect, or none."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Only runs that started since then: 12h, 7d or 2026-03-01."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only runs that started before then.")
    ] = None,
    order: Annotated[
        str, typer.Option("--order", metavar="ORDER", help="newest, oldest or costliest first.")
    ] = "newest",
    after: Annotated[
        str | None, typer.Option(metavar="RUN", help="List the next page: the runs that follow this one.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, the newest first. Filters can be combined."""
    wanted = RunFilter(
        labels=parse_label_options(label or []),
        task=task,
        status=status,
        failure=failure,
        tool=tool,
        thread=thread,
        feedback=feedback,
        suspect=suspect,
        since=parse_time("--since", since),
        until=parse_time("--until", until),
    )
    with open_existing_store(store) as source:
        summaries = list_runs(source, wanted, limit + 1, cast(RunOrder, order), after)
    if as_json:
        print_json(summaries[:limit])
    elif summaries:
        print_runs(summaries[:limit])
        if len(summaries) > limit:
            more, last = "older" if order == "newest" else "more", shlex.quote(summaries[limit - 1].id)
            print_line((f"There are {more} runs: --after {last} lists the next.", "dim"))
    elif wanted.since and wanted.until and wanted.since >= wanted.until:
        print_line("No run matches, because --since is not earlier than --until.")
    elif after is not None or wanted != RunFilter(task=task):
        print_line(f"No {'further ' if after else ''}run in {source} matches.")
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
