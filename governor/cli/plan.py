"""`governor plan`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from governor.cli.export import _check_replaceable
from governor.cli.options import JsonOption
from governor.cli.output import print_json, print_table, say
from governor.cli.plan_options import (
    InputOption,
    OperationsOption,
    PlanArgument,
    ProtocolOption,
    load_operations,
    load_plan,
    parse_inputs,
    plan_text,
)
from governor.cli.plan_run import abandon, run
from governor.errors import GovernorError, PlanError, PlanProblem
from governor.export import plan_graph
from governor.plan_format.reader import read_plan
from governor.planning import validation
from governor.protocol import load
from governor.util.formatting import count, money

plan = typer.Typer(help="Check, draw and run plans.", no_args_is_help=True)


class Format(StrEnum):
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
    """List all that is wrong with a plan, without running any of it."""
    text, signatures = plan_text(file), None
    if operations is not None:
        from governor_langchain.plans.catalog import catalog

        signatures = catalog(load_operations(operations)).signatures
    values, rules = parse_inputs(inputs) or None, None if protocol is None else load(protocol)
    checked, problems = None, tuple[PlanProblem, ...]()
    try:
        checked = validation.check(read_plan(text), signatures, inputs=values, protocol=rules)
    except PlanError as error:
        problems = error.problems
    given = {"operations": signatures, "inputs": values, "protocol": rules}
    unchecked = [name for name, value in given.items() if value is None]
    if as_json:
        listed = [problem._asdict() for problem in problems]
        print_json(
            {"file": file, "ok": not problems, "problems": listed, "unchecked": unchecked} | _facts(checked)
        )
    elif checked is not None:
        _tell(file, checked, unchecked)
    else:
        for problem in problems:
            say(("error: ", "red"), f"{file}: {problem}")
        say((file, "bold"), ": ", (count(len(problems), "error"), "red"))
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
    form: Annotated[
        Format | None,
        typer.Option(
            "--format", "-f", case_sensitive=False, help="By default, by the file's ending, else svg."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is not a drawing.")] = False,
) -> None:
    """Draw a plan as SVG, PNG or DOT, with its faulty steps in red."""
    found, problems = load_plan(file), tuple[PlanProblem, ...]()
    try:
        validation.check_alone(found)
    except PlanError as error:
        problems = error.problems
    form = form or _format_of(output)
    data = (
        plan_graph.dot(found, problems).encode()
        if form is Format.dot
        else plan_graph.picture(found, problems, form)
    )
    if output is None and form is not Format.dot:
        output = Path(f"{'plan' if file == '-' else Path(file).stem}.{form}")
    if output is None or str(output) == "-":
        typer.echo(data, nl=False)
        return
    try:
        if not force:
            _check_replaceable(output)
        output.write_bytes(data)
    except OSError as error:
        raise GovernorError(f"Cannot write {output}: {error.strerror}. Name another file with -o.") from None
    say(f"Drew {count(len(found.steps), 'step')} in ", (str(output), "bold"))


plan.command()(run)
plan.command()(abandon)


def _format_of(output: Path | None) -> Format:
    if output is None or str(output) == "-":
        return Format.svg
    try:
        return Format(output.suffix.lower().replace(".gv", ".dot")[1:])
    except ValueError:
        raise GovernorError(
            f"The name {output} does not tell the format. End it in .svg, .png or .dot, or give --format."
        ) from None


def _facts(checked: validation.Checked | None) -> dict[str, object]:
    if checked is None:
        return {"steps": [], "inputs": [], "memory": [], "usd": None}
    fields = ("id", "operation", "output", "needs")
    steps = [{name: getattr(step, name) for name in fields} for step in checked.steps]
    return {"steps": steps, "inputs": checked.inputs, "memory": checked.memory, "usd": checked.cost}


def _tell(file: str, checked: validation.Checked, unchecked: list[str]) -> None:
    rows = ([step.id, step.operation, ", ".join(step.needs), step.output or ""] for step in checked.steps)
    print_table(["step", "operation", "after", "output"], rows)
    if needed := [*checked.inputs, *(f"memory.{key}" for key in checked.memory)]:
        say(f"It needs: {', '.join(needed)}")
    if checked.cost:
        say(f"Its known cost is {money(checked.cost)}")
    if "operations" in unchecked:
        say("Only its syntax and structure were checked. For operations and arguments, give --operations.")
    say((file, "bold"), ": ", (f"valid, {count(len(checked.steps), 'step')}", "green"))
