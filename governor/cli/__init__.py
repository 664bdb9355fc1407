"""The `governor` command."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Annotated

import typer

from governor.cli.common import complain, say
from governor.errors import GovernorError

COMMANDS = {
    "demo": "Start",
    "init": "Start",
    "check": "Start",
    "runs": "Explain",
    "show": "Explain",
    "why": "Explain",
    "ui": "Explain",
    "export": "Explain",
    "replay": "Explain",
    "budget": "Operate",
    "approvals": "Operate",
    "tools": "Operate",
    "stop": "Operate",
    "suggest": "Tune",
    "audit": "Tune",
    "protocol": "Tune",
    "plan": "Plan",
}
"""Each command, and its heading in the help. `name` is the function or Typer `name` in `cli/name.py`."""


def main(args: Sequence[str] | None = None) -> None:
    """Exits with 0 if all is fine, 1 for a finding, and 2 for bad use or bad input."""
    args = sys.argv[1:] if args is None else args
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(
        callback=_governor, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )
    # Only the command that is asked for is imported, so that none waits for another's libraries.
    for name in args[:1] if args and args[0] in COMMANDS else COMMANDS:
        command = getattr(import_module(f"governor.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=COMMANDS[name])
        else:
            app.command(rich_help_panel=COMMANDS[name])(command)
    try:
        app(args, prog_name="governor")
    except (GovernorError, OSError) as error:
        complain(str(error))
        sys.exit(2)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"governor {metadata.version('langgraph-governor')}")
        raise typer.Exit


def _governor(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Contracts, hard budgets and explanations for LangChain and LangGraph agents."""
