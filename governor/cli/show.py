"""`governor show`"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from rich.cells import cell_len

from governor.attribution.diagnosis import find_step
from governor.cli.options import JsonOption, RunArgument, StoreOption, open_existing_store
from governor.cli.output import escape_controls, print_fields, print_json, print_line
from governor.records import Failure, RunReport, Step
from governor.stores.lookup import find_run
from governor.util.formatting import (
    format_ago,
    format_amounts,
    format_duration,
    local_time,
    pluralize,
    styled_status,
)

_MAX_EDGES_SHOWN = 2
_MAX_NAME_WIDTH = 32

TreeRow = tuple[str, Step]
"""The tree-drawing prefix of a step's line, and the step."""


def show(
    run: RunArgument = "last",
    step: Annotated[
        str | None, typer.Option("--step", metavar="STEP", help="Show one step in full, such as search#2.")
    ] = None,
    failures: Annotated[bool, typer.Option("--failures", help="Only the steps with a failure.")] = False,
    limit: Annotated[
        int,
        typer.Option("--limit", "-n", min=0, metavar="N", help="Steps to list, from both ends; 0 for all."),
    ] = 200,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's steps, or one step in full."""
    with open_existing_store(store) as source:
        report, span_step = find_run(source, run)
    step_name = span_step if step is None else step
    selected = None if step_name is None else find_step(report, step_name)
    if as_json:
        print_json(selected or report)
    elif selected:
        _print_step(report, selected)
    else:
        _print_summary(report)
        print_line()
        failed = [("", each) for each in report.steps if each.failures]
        rows = failed if failures else list(_tree_rows(report.steps))
        if rows:
            _print_tree(rows, limit or len(rows), {each.id: each.parent for each in report.steps})
        else:
            print_line("No step had a failure." if failures else "No step has been recorded.")


def _print_summary(report: RunReport) -> None:
    elapsed = report.ended_at and format_duration((report.ended_at - report.started_at).total_seconds())
    pools = report.spent.pools if len(report.spent.pools) > 1 else {}
    by_pool = {name: format_amounts(pool) for name, pool in pools.items()}
    print_fields(
        ("Run", (report.id, "bold")),
        ("Task", report.task),
        ("Status", styled_status(report.status)),
        ("Stopped by", str(report.stopped_by or "")),
        ("States", " > ".join(("RUNNING", *report.states)) if report.states else None),
        ("Labels", ", ".join(f"{name}={value}" for name, value in report.labels.items())),
        ("Thread", report.thread),
        ("Started", f"{local_time(report.started_at)} ({format_ago(report.started_at)})"),
        ("Steps", f"{len(report.steps):,} in {elapsed}" if elapsed else f"{len(report.steps):,} so far"),
        ("Spent", ", ".join(format_amounts(report.spent)) or "nothing"),
        *(("", f"{name}: {', '.join(amounts)}") for name, amounts in by_pool.items() if amounts),
        ("Failures", ", ".join(f"{number:,} {code}" for code, number in report.failure_counts.items())),
    )


def _tree_rows(steps: Sequence[Step]) -> Iterator[TreeRow]:
    """The steps in depth-first order. A parent that is still running is not stored yet, so its children are roots."""
    ids = {step.id for step in steps}
    children = defaultdict(list)
    for step in steps:
        children[step.parent if step.parent in ids else None].append(step)
    stack = [("", "", step) for step in reversed(children[None])]
    while stack:
        prefix, child_prefix, step = stack.pop()
        yield prefix, step
        for index, child in enumerate(reversed(children.get(step.id, ()))):
            branch, trunk = ("├ ", "│ ") if index else ("└ ", "  ")
            stack.append((child_prefix + branch, child_prefix + trunk, child))


def _print_tree(rows: list[TreeRow], limit: int, parents: dict[str, str | None]) -> None:
    omitted = rows[limit // 2 : limit // 2 + max(len(rows) - limit, 0)]
    first, last = rows[: limit // 2], rows[limit // 2 + len(omitted) :]
    widest = max(cell_len(prefix + escape_controls(step.id)) for prefix, step in first + last)
    width = max(min(widest, _MAX_NAME_WIDTH), len("STEP"))
    print_line((f"{'STEP':{width}}  {'STATUS':11} {'TIME':>7} {'COST':>12}  FED BY", "dim"))
    for prefix, step in first:
        _print_row(prefix, step, width, parents)
    if omitted:
        failed = sum(bool(step.failures) for _, step in omitted)
        summary = f"{pluralize(len(omitted), 'more step')}, {failed:,} with a failure"
        print_line((f"... {summary}. See --limit 0 and --failures.", "dim"))
    for prefix, step in last:
        _print_row(prefix, step, width, parents)


def _print_row(prefix: str, step: Step, width: int, parents: dict[str, str | None]) -> None:
    status_text, style = styled_status(step.status)
    cost = "~" * step.cost.estimated + next(iter(format_amounts(step.cost)), "")
    # The tree already shows that a node is fed by the steps inside it.
    edges = [source for source in step.upstream if parents.get(source) != step.id]
    names = [f"({source})" if source in step.control else source for source in edges[-_MAX_EDGES_SHOWN:]]
    more = f" +{len(edges) - len(names):,}" if len(edges) > len(names) else ""
    print_line(
        (prefix, "dim"),
        (step.id, "" if step.kind == "node" else "bold"),
        " " * (width - cell_len(prefix + escape_controls(step.id))),
        (f"  {status_text:11}", style),
        f" {format_duration(step.duration_ms / 1000):>7} {cost:>12}  ",
        (" ".join(names) + more, "dim"),
        wrap=False,
    )
    for failure in step.failures:
        print_line((failure.code, "red"), f": {_describe_failure(failure)}", indent=len(prefix) + 2)
    # A cost in tokens already says that the model has no price.
    if marks := [mark for mark in step.marks if mark != "unpriced"]:
        print_line((f"Marked {', '.join(marks)}.", "dim"), indent=len(prefix) + 2)


def _describe_failure(failure: Failure) -> str:
    action = "In shadow mode, not taken" if failure.shadow else "Action"
    return f"{' '.join(failure.message.split())} {action}: {failure.action}."


def _print_step(report: RunReport, step: Step) -> None:
    cost = step.cost
    notes = [f"{cost.input_tokens:,} in, {cost.output_tokens:,} out"] if cost.tokens else []
    notes += ["an estimate"] * cost.estimated + ["above its hold"] * cost.over_hold
    elapsed, cpu_time = format_duration(step.duration_ms / 1000), format_duration(step.cpu_ms / 1000)
    control = set(step.control)
    fed = [each.id for each in report.steps if step.id in each.upstream and step.id not in each.control]
    print_fields(
        ("Step", (step.id, "bold")),
        ("Run", report.id),
        ("Kind", step.kind),
        ("Status", styled_status(step.status)),
        ("Attempt", str(step.attempt) if step.attempt > 1 else ""),
        *(("Failure", f"{failure.code}: {_describe_failure(failure)}") for failure in step.failures),
        ("Marks", ", ".join(step.marks)),
        ("Model", step.model),
        ("Inside", step.parent),
        ("Fed by", _join_ids([source for source in step.upstream if source not in control])),
        ("Triggered by", _join_ids(step.control)),
        ("Feeds", _join_ids(fed)),
        ("Started", local_time(step.started_at)),
        ("Took", f"{elapsed}, with {cpu_time} of CPU"),
        ("Memory", f"{step.memory_bytes / 1e6:,.0f} MB"),
        ("Cost", ", ".join(format_amounts(cost)) + (f" ({'; '.join(notes)})" if notes else "")),
        ("Trace", step.trace_id),
        ("Span", step.span_id),
    )
    _print_content("Input", step.input_hash, step.input_size, step.input)
    if step.output_hash is not None:
        _print_content("Output", step.output_hash, step.output_size, step.output)


def _print_content(title: str, digest: str, size: int, preview: str | None) -> None:
    print_line()
    print_line((title, "bold"), f", {pluralize(size, 'byte')}")
    print_line((digest, "dim"), indent=2)
    print_line(("Its content was not captured.", "dim") if preview is None else preview, indent=2)


def _join_ids(ids: Sequence[str], limit: int = 20) -> str:
    return ", ".join(ids[:limit]) + (f" and {len(ids) - limit:,} more" if len(ids) > limit else "")
