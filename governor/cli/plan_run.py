"""`governor plan run` and `governor plan abandon`"""

import json
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, redirect_stdout
from typing import Annotated, Any

import typer

from governor.api import Governor
from governor.cli.options import JsonOption, RunArgument, StoreOption, open_existing_store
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
from governor.engine.approvals import pending_approvals
from governor.errors import GovernorError, PlanError, PlanFailed, PlanPaused, RunStopped
from governor.records import RunReport
from governor.util.drivers import SYNC, run_sync
from governor.util.formatting import format_amounts, pluralize, styled_status
from governor.util.messages import quoted, shorten
from governor.util.serialization import to_jsonable

ApproveOption = Annotated[list[str] | None, typer.Option(metavar="ID", help="Approve this waiting question.")]
RejectOption = Annotated[list[str] | None, typer.Option(metavar="ID", help="Reject this waiting question.")]

_SHOWN = 200
_Unfinished = PlanFailed | PlanPaused | RunStopped


def run(
    file: PlanArgument,
    operations: OperationsOption = None,
    inputs: InputOption = None,
    protocol: ProtocolOption = None,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Go on with this run, by its id or as `last`.")
    ] = None,
    rerun: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Run again this step, whose outcome is unknown.")
    ] = None,
    approve: ApproveOption = None,
    reject: RejectOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a plan, run it, and print its outputs."""
    from governor.planning.execution.executor import execute

    if resume is None and (approve or reject or rerun):
        raise GovernorError(
            "--approve, --reject and --rerun are for a plan that has begun. Add --resume RUN."
        )
    text, values, known = plan_text(file), parse_inputs(inputs), _operations(operations)
    if resume is not None:
        _check_exists(store)
    with closing(Governor(protocol, store=store)) as gov:
        options: Any = {"resume": resume, "rerun": rerun or (), "answer": _answer(gov, approve, reject)}
        try:
            with _aside(as_json):
                run_id, outputs = run_sync(execute(gov._runtime, SYNC, text, known, values, **options))
        except PlanError as error:
            _refuse(file, error, as_json)
        except (PlanFailed, PlanPaused, RunStopped) as error:
            _tell_unfinished(gov, error, as_json, resuming=True)
        else:
            _tell(report := gov.report(run_id), outputs, None, as_json)
            if report.status != "completed":  # The action `finish` ended it early.
                raise typer.Exit(1)


def abandon(
    run: RunArgument,
    operations: OperationsOption = None,
    protocol: ProtocolOption = None,
    approve: ApproveOption = None,
    reject: RejectOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give up a plan that did not complete, and undo its finished steps."""
    known = _operations(operations)
    _check_exists(store)
    with closing(Governor(protocol, store=store)) as gov:
        try:
            with _aside(as_json):
                report = gov.abandon(run, known, answer=_answer(gov, approve, reject))
        except (PlanFailed, PlanPaused, RunStopped) as error:
            _tell_unfinished(gov, error, as_json, resuming=False)
        else:
            if not as_json:
                undone = [
                    each.id for each in report.steps if each.name.startswith("undo_") and each.status == "ok"
                ]
                print_line(f"The plan was given up. Undos that ran: {', '.join(undone) or 'none'}")
            _tell(report, {}, None, as_json)


def _operations(name: str | None) -> Any:
    if name is None:
        raise GovernorError("Name the plan's operations, as in --operations my_tools:operations.")
    return load_operations(name)


def _check_exists(store: str | None) -> None:
    """A Governor would create it."""
    with open_existing_store(store) as source:
        source.summaries(1)


def _aside(as_json: bool) -> AbstractContextManager[Any]:
    """What a tool prints must not get into the JSON."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)


def _answer(gov: Governor, approve: list[str] | None, reject: list[str] | None) -> dict[str, Any] | None:
    decided = dict.fromkeys(approve or (), "approve") | dict.fromkeys(reject or (), "reject")
    if not decided:
        return None
    for id in sorted(decided.keys() - {each["interrupt"] for each in pending_approvals(gov._engine.store)}):
        raise GovernorError(f"No question {quoted(id)} waits. `governor approvals` lists those that do.")
    return {id: {"decisions": [{"type": word}]} for id, word in decided.items()}


def _refuse(file: str, error: PlanError, as_json: bool) -> None:
    if as_json:
        print_json(
            {"run": None, "status": "refused", "problems": [each._asdict() for each in error.problems]}
        )
    else:
        for line in str(error).split("\n"):
            print_line(("error: ", "red"), f"{file}: {line}")
        print_line("Nothing was run.")
    raise typer.Exit(1)


def _tell_unfinished(gov: Governor, error: _Unfinished, as_json: bool, *, resuming: bool) -> None:
    report = error.report if isinstance(error, RunStopped) else gov.report(error.run_id)
    _tell(report, getattr(error, "outputs", {}), error, as_json)
    again = f"the same command{f' with --resume {report.id}' if resuming else ''}"
    if isinstance(error, PlanPaused) and not as_json:
        print_line(f"To answer, run {again}, and --approve ID or --reject ID.")
    elif resuming and not as_json:
        print_line(f"To see why: governor why {report.id}")
        if isinstance(error, PlanFailed):
            print_line(f"To go on, run {again}.")
        print_line(
            f"To undo what has finished: governor plan abandon {report.id}, with the same operations and protocol."
        )
    raise typer.Exit(1)


def _tell(report: RunReport, outputs: Mapping[str, Any], error: _Unfinished | None, as_json: bool) -> None:
    data = {name: to_jsonable(value) for name, value in outputs.items()}
    failure, step = getattr(error, "failure", report.stopped_by), getattr(error, "step", None)
    questions = getattr(error, "questions", {})
    if as_json:
        ending = {"step": step, "failure": failure, "questions": questions}
        print_json({"run": report.id, "status": report.status, "outputs": data, **ending})
        return
    if data:
        rows = (
            [name, shorten(json.dumps(value, ensure_ascii=False), _SHOWN)] for name, value in data.items()
        )
        print_table(["output", "value"], rows)
    if failure is not None:
        print_line(("error: ", "red"), f"step {step}: " if step else "", str(failure))
    for id, question in questions.items():
        asked = question["action_requests"][0]
        print_line(
            (id, "bold"),
            f" {asked['name']} {json.dumps(asked['args'], ensure_ascii=False)}: {asked['description']}",
        )
    facts = ", ".join([pluralize(len(report.steps), "step"), *format_amounts(report.spent)])
    print_line("Run ", (report.id, "bold"), ": ", styled_status(report.status), f", {facts}")
