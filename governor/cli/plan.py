"""`governor plan`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from governor.cli.export import _check_replaceable
from governor.cli.options import JsonOption
from governor.cli.output import print_json, print_line, print_table
from governor.cli.plan_options import (
    InputOption,
    OperationsOption,
    PlanArgument,
    ProtocolOption,
    load_operations,
    parse_inputs,
    plan_text,
)
from governor.cli.plan_run import abandon, run
from governor.errors import GovernorError, PlanError, PlanProblem
from governor.export import plan_graph
from governor.plan_format.reader import read_plan
from governor.plan_format.structure import check_structure
from governor.planning import validation
from governor.protocol import load
from governor.util.formatting import format_usd, pluralize

plan = typer.Typer(help="Check, draw and run plans.", no_args_is_help=True)


class DrawingFormat(StrEnum):
    svg = "svg"
    png = "png"
    dot = "dot"


@plan.command()
def check(
    file: PlanArgument,
    operations: OperationsOption = None,
    inputs: InputOption = None,
    protocol: ProtocolOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every problem in a plan, without running it."""
    text, signatures = plan_text(file), None
    if operations is not None:
        from governor.planning.catalog import catalog

        signatures = catalog(load_operations(operations)).signatures
    values, rules = parse_inputs(inputs) or None, None if protocol is None else load(protocol)
    checked, problems = None, tuple[PlanProblem, ...]()
    try:
        checked = validation.validate_plan(read_plan(text), signatures, inputs=values, protocol=rules)
    except PlanError as error:
        problems = error.problems
    given = {"operations": signatures, "inputs": values, "protocol": rules}
    unchecked = [name for name, value in given.items() if value is None]
    if as_json:
        listed = [problem._asdict() for problem in problems]
        result = {"file": file, "ok": not problems, "problems": listed, "unchecked": unchecked}
        print_json(result | _summary_json(checked))
    elif checked is not None:
        _print_summary(file, checked, unchecked)
    else:
        for problem in problems:
            print_line(("error: ", "red"), f"{file}: {problem}")
        print_line((file, "bold"), ": ", (pluralize(len(problems), "error"), "red"))
    if problems:
        raise typer.Exit(1)


@plan.command()
def draw(
    file: PlanArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Where to write, or - to print. By default, NAME.svg."
        ),
    ] = None,
    file_format: Annotated[
        DrawingFormat | None,
        typer.Option(
            "--format", "-f", case_sensitive=False, help="By default, by the file's extension, else svg."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is not a drawing.")] = False,
) -> None:
    """Draw a plan as SVG, PNG or DOT, with its invalid steps in red."""
    parsed, problems = read_plan(plan_text(file)), tuple[PlanProblem, ...]()
    try:
        check_structure(parsed)
    except PlanError as error:
        problems = error.problems
    file_format = file_format or _format_from_suffix(output)
    if file_format is DrawingFormat.dot:
        data = plan_graph.to_dot(parsed, problems).encode()
    else:
        data = plan_graph.to_image(parsed, problems, file_format)
    if output is None and file_format is not DrawingFormat.dot:
        output = Path(f"{'plan' if file == '-' else Path(file).stem}.{file_format}")
    if output is None or str(output) == "-":
        typer.echo(data, nl=False)
        return
    try:
        if not force:
            _check_replaceable(output)
        output.write_bytes(data)
    except OSError as error:
        raise GovernorError(f"Cannot write {output}: {error.strerror}. Name another file with -o.") from None
    print_line(f"Drew {pluralize(len(parsed.steps), 'step')} in ", (str(output), "bold"))


plan.command()(run)
plan.command()(abandon)


def _format_from_suffix(output: Path | None) -> DrawingFormat:
    if output is None or str(output) == "-":
        return DrawingFormat.svg
    try:
        return DrawingFormat(output.suffix.lower().replace(".gv", ".dot")[1:])
    except ValueError:
        raise GovernorError(
            f"The name {output} does not indicate a format. End it in .svg, .png or .dot, or give --format."
        ) from None


def _summary_json(checked: validation.CheckedPlan | None) -> dict[str, object]:
    if checked is None:
        return {"steps": [], "inputs": [], "memory": [], "usd": None}
    fields = ("id", "operation", "output", "needs")
    steps = [{name: getattr(step, name) for name in fields} for step in checked.steps]
    return {"steps": steps, "inputs": checked.inputs, "memory": checked.memory, "usd": checked.cost}


def _print_summary(file: str, checked: validation.CheckedPlan, unchecked: list[str]) -> None:
    rows = ([step.id, step.operation, ", ".join(step.needs), step.output or ""] for step in checked.steps)
    print_table(["step", "operation", "after", "output"], rows)
    if needed := [*checked.inputs, *(f"memory.{key}" for key in checked.memory)]:
        print_line(f"It needs: {', '.join(needed)}")
    if checked.cost:
        print_line(f"Its known cost is {format_usd(checked.cost)}")
    if "operations" in unchecked:
        print_line(
            "Only its syntax and structure were checked. For operations and arguments, give --operations."
        )
    print_line((file, "bold"), ": ", (f"valid, {pluralize(len(checked.steps), 'step')}", "green"))
