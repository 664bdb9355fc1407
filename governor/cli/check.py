"""`governor check`"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from governor.cli.init import DEFAULT_FILE
from governor.cli.options import JsonOption
from governor.cli.output import escape_controls, print_json, print_line
from governor.errors import ProtocolError
from governor.protocol import load, warnings_for
from governor.protocol.lint import text_warnings
from governor.protocol.loader import read_text
from governor.util.formatting import pluralize


@dataclass
class ProtocolCheckResult:
    file: str
    ok: bool
    errors: list[str]
    warnings: list[str]


def check(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help=f"By default {DEFAULT_FILE}.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the errors and warnings in protocol files."""
    files = files or [str(DEFAULT_FILE)]
    results = [_check_file(file, strict) for file in files]
    if as_json:
        print_json(results)
    else:
        for result in results:
            _print_result(result)
    if any(not os.access(file, os.R_OK) or Path(file).is_dir() for file in files):
        raise typer.Exit(2)
    if not all(result.ok for result in results):
        raise typer.Exit(1)


def _check_file(file: str, strict: bool) -> ProtocolCheckResult:
    name = escape_controls(file)
    try:
        found = warnings_for(load(file))
        # A pipe can be read only once.
        found += text_warnings(read_text(Path(file), name)) if Path(file).is_file() else []
    except ProtocolError as error:
        return ProtocolCheckResult(name, False, list(map(escape_controls, str(error).split("\n"))), [])
    warnings = [f"{name}: {escape_controls(warning)}" for warning in found]
    return ProtocolCheckResult(name, not (strict and warnings), [], warnings)


def _print_result(result: ProtocolCheckResult) -> None:
    for error in result.errors:
        print_line(("error: ", "red"), error)
    for warning in result.warnings:
        print_line(("warning: ", "yellow"), warning)
    if result.errors:
        verdict = pluralize(len(result.errors), "error"), "red"
    elif result.warnings:
        verdict = f"valid, with {pluralize(len(result.warnings), 'warning')}", "yellow"
    else:
        verdict = "valid", "green"
    print_line((result.file, "bold"), ": ", verdict)
