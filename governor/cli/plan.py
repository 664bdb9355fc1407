"""`governor plan`"""

import json
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from governor.api import Governor
from governor.cli.files import OutputOption, infer_format, write_output
from governor.cli.loading import import_object, parse_assignments
from governor.cli.options import JsonOption, RunArgument, StoreOption, open_existing_store
from governor.cli.output import print_json, print_line, print_table
from governor.engine.approvals import pending_approvals
from governor.errors import GovernorError, PlanError, PlanFailed, PlanPaused, PlanProblem, RunStopped
from governor.export import plan_graph
from governor.plan_format.checker import check_structure
from governor.plan_format.model import MAX_BYTES
from governor.plan_format.reader import decode_plan, read_plan, read_plan_file
from governor.planning.validation import CheckedPlan, validate_plan
from governor.protocol import load
from governor.records import RunReport
from governor.util.drivers import SYNC, run_sync
from governor.util.error_text import quoted, shorten
from governor.util.formatting import format_amounts, format_usd, pluralize, styled_status
from governor.util.serialization import to_jsonable

PlanArgument = Annotated[str, typer.Argument(metavar="FILE", help="The plan, in DOT. `-` is standard input.")]
OperationsOption = Annotated[
    str | None, typer.Option(metavar="MODULE:ATTR", help="A list of operations, or a function returning one.")
]
InputOption = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="One of the plan's inputs: JSON, text or @FILE."),
]
ProtocolOption = Annotated[str | None, typer.Option(metavar="FILE", help="The protocol to follow.")]
ApproveOption = Annotated[list[str] | None, typer.Option(metavar="ID", help="Approve this pending question.")]
RejectOption = Annotated[list[str] | None, typer.Option(metavar="ID", help="Reject this pending question.")]

DrawingFormat = StrEnum("DrawingFormat", ["svg", "png", "dot"])

_MAX_OUTPUT_LENGTH = 200
_STEP_FIELDS = ("id", "operation", "output", "needs")

plan = typer.Typer(help="Check, draw and run plans.", no_args_is_help=True)


@plan.command()
def check(
    file: PlanArgument,
    operations: OperationsOption = None,
    inputs: InputOption = None,
    protocol: ProtocolOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every problem in a plan, without running it."""
    text, signatures = _read_text(file), None
    if operations is not None:
        from governor.planning.catalog import catalog

        signatures = catalog(_load_operations(operations)).signatures
    values = parse_assignments("--input", inputs, "user_id=7") or None
    rules = None if protocol is None else load(protocol)
    checked, problems = None, tuple[PlanProblem, ...]()
    try:
        checked = validate_plan(read_plan(text), signatures, inputs=values, protocol=rules)
    except PlanError as error:
        problems = error.problems
    provided = {"operations": signatures, "inputs": values, "protocol": rules}
    unchecked = [name for name, value in provided.items() if value is None]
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
    output: OutputOption = None,
    file_format: Annotated[
        DrawingFormat | None,
        typer.Option("--format", "-f", case_sensitive=False, help="Default: by file extension, else svg."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is not a drawing.")] = False,
) -> None:
    """Draw a plan as SVG, PNG or DOT, with its invalid steps in red.

    Without --output, a picture is named after the plan, and DOT is printed.
    """
    parsed, problems = read_plan(_read_text(file)), tuple[PlanProblem, ...]()
    try:
        check_structure(parsed)
    except PlanError as error:
        problems = error.problems
    file_format = file_format or infer_format(output, DrawingFormat)
    if file_format is DrawingFormat.dot:
        data = plan_graph.to_dot(parsed, problems).encode()
    else:
        data = plan_graph.to_image(parsed, problems, file_format)
        output = output or Path(f"{'plan' if file == '-' else Path(file).stem}.{file_format}")
    write_output(output, data, f"Drew {pluralize(len(parsed.steps), 'step')} in ", force=force)


@plan.command()
def run(
    file: PlanArgument,
    operations: OperationsOption = None,
    inputs: InputOption = None,
    protocol: ProtocolOption = None,
    resume: Annotated[str | None, typer.Option(metavar="RUN", help="Resume a run: its id or `last`.")] = None,
    rerun: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Rerun this step, whose outcome is unknown.")
    ] = None,
    approve: ApproveOption = None,
    reject: RejectOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a plan, run it, and print its outputs."""
    from governor.planning.execution.executor import execute

    if resume is None and (approve or reject or rerun):
        raise GovernorError("--approve, --reject and --rerun apply to a started plan. Add --resume RUN.")
    text, values = _read_text(file), parse_assignments("--input", inputs, "user_id=7")
    known = _load_operations(operations)
    if resume is not None:
        _require_store(store)
    with Governor(protocol, store=store) as gov:
        options: Any = {"resume": resume, "rerun": rerun or (), "answer": _decisions(gov, approve, reject)}
        try:
            with redirect_stdout(sys.stderr if as_json else sys.stdout):  # A tool may print.
                run_id, outputs = run_sync(execute(gov._runtime, SYNC, text, known, values, **options))
        except PlanError as error:
            _exit_refused(file, error, as_json)
        except (PlanFailed, PlanPaused, RunStopped) as error:
            _exit_unfinished(gov, error, as_json, resumable=True)
        _print_outcome(report := gov.report(run_id), outputs, None, as_json)
    if report.status != "completed":  # The action `finish` ended it early.
        raise typer.Exit(1)


@plan.command()
def abandon(
    run: RunArgument,
    operations: OperationsOption = None,
    protocol: ProtocolOption = None,
    approve: ApproveOption = None,
    reject: RejectOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cancel a plan that did not complete, and undo its finished steps."""
    known = _load_operations(operations)
    _require_store(store)
    with Governor(protocol, store=store) as gov:
        try:
            with redirect_stdout(sys.stderr if as_json else sys.stdout):  # A tool may print.
                report = gov.abandon(run, known, answer=_decisions(gov, approve, reject))
        except (PlanFailed, PlanPaused, RunStopped) as error:
            _exit_unfinished(gov, error, as_json, resumable=False)
    if not as_json:
        undone = [step.id for step in report.steps if step.name.startswith("undo_") and step.status == "ok"]
        print_line(f"The plan was abandoned. Undos that ran: {', '.join(undone) or 'none'}")
    _print_outcome(report, {}, None, as_json)


def _read_text(file: str) -> str:
    return decode_plan(sys.stdin.buffer.read(MAX_BYTES + 1)) if file == "-" else read_plan_file(file)


def _load_operations(name: str | None) -> Any:
    if name is None:
        raise GovernorError("Name the plan's operations, as in --operations my_tools:operations.")
    return import_object("--operations", name, "my_tools:operations", call=True)


def _require_store(store: str | None) -> None:
    """Raise if the store does not exist, since a Governor would create it."""
    with open_existing_store(store) as source:
        source.summaries(1)


def _decisions(gov: Governor, approve: list[str] | None, reject: list[str] | None) -> dict[str, Any] | None:
    """The `answer` argument for the questions that were approved or rejected."""
    decided = dict.fromkeys(approve or (), "approve") | dict.fromkeys(reject or (), "reject")
    if not decided:
        return None
    if unknown := decided.keys() - {each["interrupt"] for each in pending_approvals(gov._engine.store)}:
        raise GovernorError(f"No question {quoted(min(unknown))} is pending. See `governor approvals`.")
    return {id: {"decisions": [{"type": word}]} for id, word in decided.items()}


def _summary_json(checked: CheckedPlan | None) -> dict[str, object]:
    if checked is None:
        return {"steps": [], "inputs": [], "memory": [], "usd": None}
    steps = [{name: getattr(step, name) for name in _STEP_FIELDS} for step in checked.steps]
    return {"steps": steps, "inputs": checked.inputs, "memory": checked.memory, "usd": checked.cost}


def _print_summary(file: str, checked: CheckedPlan, unchecked: list[str]) -> None:
    rows = ([step.id, step.operation, ", ".join(step.needs), step.output or ""] for step in checked.steps)
    print_table(["step", "operation", "after", "output"], rows)
    if needed := [*checked.inputs, *(f"memory.{key}" for key in checked.memory)]:
        print_line(f"It needs: {', '.join(needed)}")
    if checked.cost:
        print_line(f"Its known cost is {format_usd(checked.cost)}")
    if "operations" in unchecked:
        print_line("Only its syntax and structure were checked. To check its calls too, pass --operations.")
    print_line((file, "bold"), ": ", (f"valid, {pluralize(len(checked.steps), 'step')}", "green"))


def _exit_refused(file: str, error: PlanError, as_json: bool) -> NoReturn:
    if as_json:
        problems = [problem._asdict() for problem in error.problems]
        print_json({"run": None, "status": "refused", "problems": problems})
    else:
        for line in str(error).split("\n"):
            print_line(("error: ", "red"), f"{file}: {line}")
        print_line("Nothing was run.")
    raise typer.Exit(1)


def _exit_unfinished(
    gov: Governor, error: PlanFailed | PlanPaused | RunStopped, as_json: bool, *, resumable: bool
) -> NoReturn:
    report = error.report if isinstance(error, RunStopped) else gov.report(error.run_id)
    _print_outcome(report, getattr(error, "outputs", {}), error, as_json)
    again = f"the same command{f' with --resume {report.id}' if resumable else ''}"
    if isinstance(error, PlanPaused) and not as_json:
        print_line(f"To answer, run {again}, and --approve ID or --reject ID.")
    elif resumable and not as_json:
        print_line(f"To see why: governor why {report.id}")
        if isinstance(error, PlanFailed):
            print_line(f"To continue, run {again}.")
        print_line(f"To undo it: governor plan abandon {report.id}, with the same operations and protocol.")
    raise typer.Exit(1)


def _print_outcome(report: RunReport, outputs: dict[str, Any], error: object, as_json: bool) -> None:
    data = {name: to_jsonable(value) for name, value in outputs.items()}
    failure, step = getattr(error, "failure", report.stopped_by), getattr(error, "step", None)
    questions = getattr(error, "questions", {})
    if as_json:
        ending = {"step": step, "failure": failure, "questions": questions}
        print_json({"run": report.id, "status": report.status, "outputs": data, **ending})
        return
    if data:
        texts = (shorten(json.dumps(each, ensure_ascii=False), _MAX_OUTPUT_LENGTH) for each in data.values())
        print_table(["output", "value"], zip(data, texts, strict=True))
    if failure is not None:
        print_line(("error: ", "red"), f"step {step}: " if step else "", str(failure))
    for id, question in questions.items():
        request = question["action_requests"][0]
        args = json.dumps(request["args"], ensure_ascii=False)
        print_line((id, "bold"), f" {request['name']} {args}: {request['description']}")
    totals = ", ".join([pluralize(len(report.steps), "step"), *format_amounts(report.spent)])
    print_line("Run ", (report.id, "bold"), ": ", styled_status(report.status), f", {totals}")
