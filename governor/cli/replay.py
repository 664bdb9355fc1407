"""`governor replay`"""

from functools import partial
from typing import Annotated

import typer

from governor.cli.loading import import_object, parse_assignments
from governor.cli.options import JsonOption, RunArgument, StoreOption, open_existing_store
from governor.cli.output import print_json, print_line
from governor.replay.result import Replay
from governor.stores.lookup import find_run
from governor.util.serialization import to_jsonable

_MAX_PREVIEW_LENGTH = 160


def replay(
    run: RunArgument,
    app: Annotated[str, typer.Option(metavar="MODULE:ATTR", help="The governed graph or Runnable.")],
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="STEP=VALUE", help="Override a step's result: JSON, text or @FILE."),
    ] = None,
    live: Annotated[bool, typer.Option("--live", help="Make the calls that were not recorded.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the application again on a run's recorded model and tool results."""
    from governor.replay.runner import replay as replay_run

    values = parse_assignments("--set", changes, "'search#2=[]'")
    load_app = partial(import_object, "--app", app, "my_agent:graph")
    with open_existing_store(store) as source:
        result = replay_run(source, find_run(source, run)[0], load_app, values, live=live)
    if as_json:
        print_json(result.model_copy(update={"output": to_jsonable(result.output)}))
    else:
        _print_result(result)
    if result.stopped or (result.changes and not values):
        raise typer.Exit(1)


def _print_result(result: Replay) -> None:
    replayed = sum("replayed" in step.marks for step in result.steps)
    print_line(
        f"Replayed run {result.run_id}: {replayed} calls came from the recording, {len(result.live)} were made."
    )
    for change in result.changes:
        step, recorded = change.step, change.recorded
        verb = "was set" if "set" in step.marks else "changed" if recorded else "is new"
        print_line((step.id, "bold"), f" {verb}")
        if recorded is not None:
            print_line((f"- {_preview(recorded.output)}", "red"), indent=2)
        print_line((f"+ {_preview(step.output)}", "green"), indent=2)
    if result.redacted:
        print_line("Secrets are not recorded, so the application saw [redacted] in their place.")
    if result.stopped:
        print_line((f"{result.stopped}.", "yellow"), " With --live, such calls are made and paid for.")
    elif result.error:
        print_line(f"The application raised {result.error}")
    if not result.changes and not result.stopped:
        print_line("Every step returned what it returned in the recorded run.")


def _preview(output: str | None) -> str:
    if output is None:
        return "(no output)"
    return output if len(output) <= _MAX_PREVIEW_LENGTH else output[:_MAX_PREVIEW_LENGTH] + "…"
