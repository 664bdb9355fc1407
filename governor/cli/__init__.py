"""The `governor` command. A subcommand raises `GovernorError` for bad input, and `typer.Exit(1)` for a finding."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Annotated, Any

import typer

from governor.cli.output import print_error, print_line
from governor.errors import GovernorError

_COMMANDS_BY_HEADING = {
    "Start": ("demo", "init", "check"),
    "Explain": ("runs", "show", "why", "feedback", "ui", "export", "replay"),
    "Operate": ("budget", "spend", "approvals", "tools", "stop", "forget"),
    "Tune": ("suggest", "audit", "protocol"),
    "Plan": ("plan",),
}
COMMANDS = {name: heading for heading, names in _COMMANDS_BY_HEADING.items() for name in names}
"""Each command and its heading in the help. A command is the function or Typer app `name` in `cli/name.py`."""


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. Exits with 0 on success, 1 for a finding, and 2 for wrong usage or bad input."""
    args = sys.argv[1:] if args is None else args
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(callback=_governor, add_completion=False, no_args_is_help=True)
    # Import only the requested command, so that startup does not pay for the libraries of the others.
    for name in args[:1] if args and args[0] in COMMANDS else COMMANDS:
        command = getattr(import_module(f"governor.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=COMMANDS[name])
        else:
            app.command(rich_help_panel=COMMANDS[name])(command)
    root = typer.main.get_command(app)
    _hide_flag_types(root)
    try:
        root(args, prog_name="governor")
    except (GovernorError, OSError) as error:
        print_error(str(error))
        sys.exit(2)


def _hide_flag_types(command: Any) -> None:
    """Typer's Rich help prints the type of every option that has no metavar, so a flag would show `<bool>`."""
    for parameter in command.get_params(typer.Context(command)):  # Unlike `params`, this includes --help.
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_flag_types(subcommand)


def _print_version(requested: bool) -> None:
    if requested:
        print_line(f"governor {metadata.version('langgraph-governor')}")
        raise typer.Exit


def _governor(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Contracts, hard budgets and explanations for LLM agents."""
