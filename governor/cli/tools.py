"""`governor tools`."""

from typing import Annotated

import typer

from governor.cli.common import JsonOption, Part, StoreOption, opened, print_json, print_table, say
from governor.errors import GovernorError
from governor.health import ToolHealth, overview
from governor.health.circuit_breaker import breakers_of, failed_probes_of
from governor.health.pins import accept_command, pins_of
from governor.health.repository import tasks_in
from governor.health.slo import windows_of
from governor.stores import Store
from governor.util.messages import did_you_mean

_STYLES = {"degraded": "yellow", "compatible": "yellow", "down": "red", "breaking": "red"}
_SHELVES = (pins_of, breakers_of, failed_probes_of, windows_of)


def tools(
    task: Annotated[
        str | None, typer.Option("--task", metavar="TASK", help="Only this task's tools.")
    ] = None,
    accept: Annotated[
        str | None, typer.Option(metavar="TOOL", help="Pin the definition that this tool has changed to.")
    ] = None,
    forget: Annotated[
        str | None, typer.Option(metavar="TOOL", help="Remove this tool's pin, breaker and other findings.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Show each tool's health, p95, failure rate and drift, or accept a changed definition."""
    if accept is not None and forget is not None:
        raise GovernorError("Give --accept or --forget, not both.")
    with opened(store) as source:
        if accept is not None:
            _accept(source, _task_of(source, accept, task), accept, json)
        elif forget is not None:
            _forget(source, _task_of(source, forget, task), forget, json)
        else:
            found = overview(source, task=task)
            if json:
                print_json(found)
            else:
                _show(found, task)
            if any(tool.needs_attention for tool in found):
                raise typer.Exit(1)


def _show(found: list[ToolHealth], task: str | None) -> None:
    if not found:
        say("No tool has been called or checked" + (" yet." if task is None else f" for the task {task}."))
        return
    headers = ("Task", "Tool", "Health", "Calls", "p95 ms", "Failed", "Drift")
    print_table(headers, map(_row, found), right=("Calls", "p95 ms", "Failed"))
    for tool in (each for each in found if each.reasons):
        say()
        say((tool.name, "bold"), f" ({tool.task})")
        for reason in tool.reasons:
            say(reason, indent=2)
        if tool.drift == "breaking":
            say(f"To accept the change: {accept_command(tool.task, tool.name)}", indent=2)


def _row(tool: ToolHealth) -> list[Part]:
    health, drift = ((word, _STYLES.get(word, "")) for word in (tool.health, tool.drift))
    p95 = "-" if tool.p95_ms is None else f"{tool.p95_ms:,.1f}"
    failed = "-" if tool.failure_rate is None else f"{tool.failure_rate:.1%}"
    return [tool.task, tool.name, health, str(tool.calls), p95, failed, drift]


def _task_of(store: Store, tool: str, task: str | None) -> str:
    """The one task that has a record of the tool."""
    names = {
        each: {name for shelf in _SHELVES for name in shelf(store, each).names()}
        for each in (sorted(tasks_in(store)) if task is None else [task])
    }
    tasks = [each for each in names if tool in names[each]]
    if len(tasks) > 1:
        raise GovernorError(f"Several tasks have a tool {tool!r}: {', '.join(tasks)}. Name one with --task.")
    if not tasks:
        known = sorted(set().union(*names.values()))
        mend = did_you_mean(tool, known) if known else "`governor tools` lists the tasks and their tools."
        raise GovernorError(f"There is no pin or finding for a tool {tool!r}. {mend}")
    return tasks[0]


def _accept(store: Store, task: str, tool: str, json: bool) -> None:
    was, _ = pins_of(store, task).change(tool, lambda pin: pin and pin.accepting())
    changes = was.verdict.reasons if was else ()
    if json:
        print_json({"task": task, "name": tool, "accepted": changes})
        return
    say(
        f"Accepted the change to {tool} ({task}):" if changes else f"{tool} ({task}) has no change to accept."
    )
    for change in changes:
        say(change, indent=2)


def _forget(store: Store, task: str, tool: str, json: bool) -> None:
    for shelf in _SHELVES:
        shelf(store, task).put(tool, None)
    if json:
        print_json({"task": task, "name": tool})
    else:
        say(f"Forgot {tool} ({task}). It is new when it is next seen.")
