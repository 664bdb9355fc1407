"""Arguments and options that the `governor plan` commands share."""

import sys
from typing import Annotated, Any

import typer

from governor.cli.loading import import_object, parse_assignment
from governor.plan_format.model import MAX_BYTES
from governor.plan_format.reader import decode_plan, read_plan_file

PlanArgument = Annotated[str, typer.Argument(metavar="FILE", help="The plan, in DOT. `-` is standard input.")]
OperationsOption = Annotated[
    str | None,
    typer.Option(
        "--operations", metavar="MODULE:ATTR", help="A list of operations, or a function that returns one."
    ),
]
InputOption = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="One of the plan's inputs: JSON, text or @FILE."),
]
ProtocolOption = Annotated[
    str | None, typer.Option("--protocol", metavar="FILE", help="The protocol that the plan must follow.")
]


def plan_text(file: str) -> str:
    return decode_plan(sys.stdin.buffer.read(MAX_BYTES + 1)) if file == "-" else read_plan_file(file)


def load_operations(name: str) -> Any:
    return import_object("--operations", name, "my_tools:operations", call=True)


def parse_inputs(options: list[str] | None) -> dict[str, Any]:
    return dict(parse_assignment("--input", each, "user_id=7") for each in options or ())
