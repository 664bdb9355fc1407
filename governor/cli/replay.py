"""`governor replay`"""

from functools import partial
from typing import Annotated

import typer

from governor.cli.loading import import_object, parse_assignments
from governor.cli.options import JsonOption, StoreOption, open_existing_store
from governor.cli.output import print_json, print_line
from governor.errors import GovernorError
from governor.replay.result import Replay, describe_changes
from governor.util.formatting import pluralize
from governor.util.serialization import fix_surrogates, to_jsonable

_RUN_HELP = "A run id, a prefix of one, a span id, `last`, or the file of an exported recording."
_LIVE_HINT = " With --live, such calls are made and paid for. With --live-models, only model calls are."
_COLORS = {"-": "red", "+": "green"}


def replay(
    run: Annotated[str, typer.Argument(metavar="RUN", callback=fix_surrogates, help=_RUN_HELP)],
    app: Annotated[
        str,
        typer.Option(
            metavar="MODULE:ATTR", help="The governed graph or Runnable, or a function that runs the agent."
        ),
    ],
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="STEP=VALUE", help="Override a step's result: JSON, text or @FILE."),
    ] = None,
    live: Annotated[bool, typer.Option("--live", help="Make the calls that were not recorded.")] = False,
    live_models: Annotated[
        bool, typer.Option("--live-models", help="Make every model call, and run no tool.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the application again on a run's recorded model and tool results."""
    from governor.replay.runner import ReplayRunner
    from governor.replay.saved_run import find_saved_run

    if live and live_models:
        raise GovernorError("--live may run real tools, and --live-models never does. Give one of them.")
    values = parse_assignments("--set", changes, "'search#2=[]'")
    load_app = partial(import_object, "--app", app, "my_agent:graph")
    saved = find_saved_run(run, partial(open_existing_store, store))
    result = ReplayRunner(saved, load_app, values, live="models" if live_models else live).run()
    if as_json:
        print_json(result.model_copy(update={"output": to_jsonable(result.output)}))
    else:
        _print_result(result, is_live=live or live_models)
    if result.stopped or ((result.changes or result.unused) and not (values or live_models)):
        raise typer.Exit(1)


def _print_result(result: Replay, *, is_live: bool) -> None:
    replayed = sum("replayed" in step.marks for step in result.steps)
    made = "1 was" if len(result.live) == 1 else f"{len(result.live):,} were"
    print_line(
        f"Replayed run {result.run_id}: {pluralize(replayed, 'call')} came from the recording, {made} made."
    )
    for mark, text in describe_changes(result):
        if mark:
            print_line((f"{mark} {text}", _COLORS[mark]), indent=2)
        else:
            print_line((text, "bold"))
    if result.redacted:
        print_line("Secrets are not recorded, so the application saw [redacted] in their place.")
    if result.stopped:
        print_line((f"{result.stopped}.", "yellow"), "" if is_live else _LIVE_HINT)
    elif result.error:
        print_line(f"The application raised {result.error}")
    if not (result.changes or result.unused or result.stopped):
        print_line("Every step returned what it returned in the recorded run.")
