"""`governor show`"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from rich.cells import cell_len

from governor.attribution.diagnosis import find_step
from governor.cli.common import (
    JsonOption,
    Part,
    RunArgument,
    StoreOption,
    opened,
    print_json,
    print_table,
    safe,
    say,
)
from governor.records import Failure, RunReport, Step
from governor.stores.lookup import find_run
from governor.util.formatting import ago, amounts, count, duration, local_time, status

_EDGES_SHOWN = 2
_WIDEST_NAME = 32

Branch = tuple[str, Step]
"""A step, after the lines that tie it to its parent."""


def show(
    run: RunArgument = "last",
    step: Annotated[
        str | None, typer.Option("--step", metavar="STEP", help="One step in full, such as search#2.")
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
    with opened(store) as source:
        report, span_step = find_run(source, run)
    wanted = span_step if step is None else step
    chosen = None if wanted is None else find_step(report, wanted)
    if as_json:
        print_json(chosen or report)
    elif chosen:
        _print_step(report, chosen)
    else:
        _print_summary(report)
        say()
        branches = (
            [("", each) for each in report.steps if each.failures] if failures else list(_tree(report.steps))
        )
        if branches:
            _print_tree(branches, limit or len(branches), {each.id: each.parent for each in report.steps})
        else:
            say("No step had a failure." if failures else "No step has been recorded.")


def _print_summary(report: RunReport) -> None:
    took = report.ended_at and duration((report.ended_at - report.started_at).total_seconds())
    pools = report.spent.pools if len(report.spent.pools) > 1 else {}
    _print_facts(
        ("Run", (report.id, "bold")),
        ("Task", report.task),
        ("Status", status(report.status)),
        ("Stopped by", str(report.stopped_by or "")),
        ("States", " > ".join(("RUNNING", *report.states)) if report.states else ""),
        ("Labels", ", ".join(f"{name}={value}" for name, value in report.labels.items())),
        ("Thread", report.thread or ""),
        ("Started", f"{local_time(report.started_at)} ({ago(report.started_at)})"),
        ("Steps", f"{len(report.steps):,} in {took}" if took else f"{len(report.steps):,} so far"),
        ("Spent", ", ".join(amounts(report.spent)) or "nothing"),
        *(("", f"{name}: {', '.join(amounts(pool))}") for name, pool in pools.items() if amounts(pool)),
        ("Failures", ", ".join(f"{number:,} {code}" for code, number in report.failure_counts.items())),
    )


def _tree(steps: Sequence[Step]) -> Iterator[Branch]:
    """Each step under the one that it ran inside. A step that is still running is not in the store yet."""
    ids = {step.id for step in steps}
    inside = defaultdict(list)
    for step in steps:
        inside[step.parent if step.parent in ids else None].append(step)
    stack = [("", "", step) for step in reversed(inside[None])]
    while stack:
        lines, below, step = stack.pop()
        yield lines, step
        for place, child in enumerate(reversed(inside.get(step.id, ()))):
            stack.append((below + ("├ " if place else "└ "), below + ("│ " if place else "  "), child))


def _print_tree(branches: list[Branch], limit: int, parents: dict[str, str | None]) -> None:
    left_out = branches[limit // 2 : limit // 2 + max(len(branches) - limit, 0)]
    first, last = branches[: limit // 2], branches[limit // 2 + len(left_out) :]
    width = min(max(cell_len(lines + safe(step.id)) for lines, step in first + last), _WIDEST_NAME)
    width = max(width, len("STEP"))
    say((f"{'STEP':{width}}  {'STATUS':11} {'TIME':>7} {'COST':>12}  FED BY", "dim"))
    for lines, step in first:
        _print_branch(lines, step, width, parents)
    if left_out:
        failed = sum(bool(step.failures) for _, step in left_out)
        say(
            (
                f"... {count(len(left_out), 'more step')}, {failed:,} with a failure. See --limit 0 and --failures.",
                "dim",
            )
        )
    for lines, step in last:
        _print_branch(lines, step, width, parents)


def _print_branch(lines: str, step: Step, width: int, parents: dict[str, str | None]) -> None:
    word, style = status(step.status)
    cost = "~" * step.cost.estimated + next(iter(amounts(step.cost)), "")
    # The tree already shows that a node is fed by the steps inside it.
    edges = [source for source in step.upstream if parents.get(source) != step.id]
    names = [f"({source})" if source in step.control else source for source in edges[-_EDGES_SHOWN:]]
    more = f" +{len(edges) - len(names):,}" if len(edges) > len(names) else ""
    say(
        (lines, "dim"),
        (step.id, "" if step.kind == "node" else "bold"),
        " " * (width - cell_len(lines + safe(step.id))),
        (f"  {word:11}", style),
        f" {duration(step.duration_ms / 1000):>7} {cost:>12}  ",
        (" ".join(names) + more, "dim"),
        wrap=False,
    )
    for failure in step.failures:
        say((failure.code, "red"), f": {_told(failure)}", indent=len(lines) + 2)
    # A cost in tokens already says that the model has no price.
    if marks := [mark for mark in step.marks if mark != "unpriced"]:
        say((f"Marked {', '.join(marks)}.", "dim"), indent=len(lines) + 2)


def _told(failure: Failure) -> str:
    action = "In shadow mode, not taken" if failure.shadow else "Action"
    return f"{' '.join(failure.message.split())} {action}: {failure.action}."


def _print_step(report: RunReport, step: Step) -> None:
    cost = step.cost
    notes = [f"{cost.input_tokens:,} in, {cost.output_tokens:,} out"] if cost.tokens else []
    notes += ["an estimate"] * cost.estimated + ["above its hold"] * cost.over_hold
    control = set(step.control)
    _print_facts(
        ("Step", (step.id, "bold")),
        ("Run", report.id),
        ("Kind", step.kind),
        ("Status", status(step.status)),
        ("Attempt", str(step.attempt) if step.attempt > 1 else ""),
        *(("Failure", f"{failure.code}: {_told(failure)}") for failure in step.failures),
        ("Marks", ", ".join(step.marks)),
        ("Model", step.model or ""),
        ("Inside", step.parent or ""),
        ("Fed by", _listed([source for source in step.upstream if source not in control])),
        ("Led to by", _listed(step.control)),
        (
            "Feeds",
            _listed(
                [each.id for each in report.steps if step.id in each.upstream and step.id not in each.control]
            ),
        ),
        ("Started", local_time(step.started_at)),
        ("Took", f"{duration(step.duration_ms / 1000)}, with {duration(step.cpu_ms / 1000)} of CPU"),
        ("Memory", f"{step.memory_bytes / 1e6:,.0f} MB"),
        ("Cost", ", ".join(amounts(cost)) + (f" ({'; '.join(notes)})" if notes else "")),
        ("Trace", step.trace_id),
        ("Span", step.span_id),
    )
    _print_content("Input", step.input_hash, step.input_size, step.input)
    if step.output_hash is not None:
        _print_content("Output", step.output_hash, step.output_size, step.output)


def _print_content(side: str, digest: str, size: int, preview: str | None) -> None:
    say()
    say((side, "bold"), f", {count(size, 'byte')}")
    say((digest, "dim"), indent=2)
    say(("Its content was not captured.", "dim") if preview is None else preview, indent=2)


def _listed(ids: Sequence[str], most: int = 20) -> str:
    return ", ".join(ids[:most]) + (f" and {len(ids) - most:,} more" if len(ids) > most else "")


def _print_facts(*facts: tuple[str, Part]) -> None:
    print_table(("", ""), [((name, "dim"), value) for name, value in facts if value])
