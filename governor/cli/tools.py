"""`governor tools`"""

from typing import Annotated

import typer

from governor.cli.options import JsonOption, StoreOption, TaskFilter, open_existing_store
from governor.cli.output import Part, print_json, print_line, print_table
from governor.errors import GovernorError
from governor.health.circuit_breaker import (
    breaker_repository,
    failed_probe_repository,
    model_breaker_repository,
)
from governor.health.pins import accept_command, pin_repository
from governor.health.repository import tasks_with_records
from governor.health.slo import window_repository
from governor.health.summary import ToolHealth, overview, unavailable_models
from governor.stores import Store
from governor.util.error_text import did_you_mean

_STYLES = {"degraded": "yellow", "compatible": "yellow", "down": "red", "breaking": "red"}
_REPOSITORIES = (
    pin_repository,
    breaker_repository,
    model_breaker_repository,
    failed_probe_repository,
    window_repository,
)


def tools(
    task: TaskFilter = None,
    accept: Annotated[
        str | None, typer.Option(metavar="TOOL", help="Pin this tool's changed definition.")
    ] = None,
    forget: Annotated[
        str | None, typer.Option(metavar="TOOL", help="Remove this tool's pin and health records.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each tool's health, p95, failure rate and drift, or accept a changed definition."""
    if accept is not None and forget is not None:
        raise GovernorError("Give --accept or --forget, not both.")
    with open_existing_store(store) as source:
        if accept is not None:
            _accept(source, _find_task(source, accept, task), accept, as_json)
        elif forget is not None:
            _forget(source, _find_task(source, forget, task), forget, as_json)
        else:
            health_rows = overview(source, task=task) + unavailable_models(source, task=task)
            if as_json:
                print_json(health_rows)
            else:
                _print_health(health_rows, task)
            if any(tool.needs_attention for tool in health_rows):
                raise typer.Exit(1)


def _print_health(health_rows: list[ToolHealth], task: str | None) -> None:
    if not health_rows:
        scope = "yet" if task is None else f"for the task {task}"
        print_line(f"No tool has been called or checked {scope}.")
        return
    headers = ("Task", "Tool", "Health", "Calls", "p95 ms", "Failed", "Drift")
    print_table(headers, map(_row, health_rows), right=("Calls", "p95 ms", "Failed"))
    for tool in (each for each in health_rows if each.reasons):
        print_line()
        print_line((tool.name, "bold"), f" ({tool.task})")
        for reason in tool.reasons:
            print_line(reason, indent=2)
        if tool.drift == "breaking":
            print_line(f"To accept the change: {accept_command(tool.task, tool.name)}", indent=2)


def _row(tool: ToolHealth) -> list[Part]:
    health, drift = ((word, _STYLES.get(word, "")) for word in (tool.health, tool.drift))
    if tool.kind == "model":
        return [tool.task, f"{tool.name} (model)", health, "-", "-", "-", "-"]
    p95 = "-" if tool.p95_ms is None else f"{tool.p95_ms:,.1f}"
    failed = "-" if tool.failure_rate is None else f"{tool.failure_rate:.1%}"
    return [tool.task, tool.name, health, str(tool.calls), p95, failed, drift]


def _find_task(store: Store, tool: str, task: str | None) -> str:
    """The one task that has a record of the tool."""
    names = {
        each: {name for repository in _REPOSITORIES for name in repository(store, each).names()}
        for each in (sorted(tasks_with_records(store)) if task is None else [task])
    }
    tasks = [each for each in names if tool in names[each]]
    if len(tasks) > 1:
        raise GovernorError(f"Several tasks have a tool {tool!r}: {', '.join(tasks)}. Name one with --task.")
    if not tasks:
        known = sorted(set().union(*names.values()))
        hint = did_you_mean(tool, known) if known else "`governor tools` lists the tasks and their tools."
        raise GovernorError(f"There is no pin or finding for a tool {tool!r}. {hint}")
    return tasks[0]


def _accept(store: Store, task: str, tool: str, as_json: bool) -> None:
    previous, _ = pin_repository(store, task).update(tool, lambda pin: pin and pin.accept_latest())
    changes = previous.verdict.reasons if previous else ()
    if as_json:
        print_json({"task": task, "name": tool, "accepted": changes})
    elif not changes:
        print_line(f"{tool} ({task}) has no change to accept.")
    else:
        print_line(f"Accepted the change to {tool} ({task}):")
        for change in changes:
            print_line(change, indent=2)


def _forget(store: Store, task: str, tool: str, as_json: bool) -> None:
    for repository in _REPOSITORIES:
        repository(store, task).put(tool, None)
    if as_json:
        print_json({"task": task, "name": tool})
    else:
        print_line(f"Forgot {tool} ({task}). It counts as a new tool the next time it is seen.")
