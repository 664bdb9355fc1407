"""`governor why`: where a run first went wrong."""

from pathlib import Path
from typing import Annotated

import typer

from governor.attribution.comparison.summary import summarize_writes
from governor.attribution.evidence import EvidenceKind
from governor.attribution.explain import explain
from governor.attribution.feedback import EvidenceHistory, evidence_history
from governor.cli.options import JsonOption, StoreOption, open_existing_store
from governor.cli.output import print_json, print_line
from governor.errors import GovernorError
from governor.protocol import load
from governor.records import Diagnosis, RunReport
from governor.stores.lookup import find_run

MAX_SUSPECTS_SHOWN = 5
MAX_PATH_SHOWN = 12
_RUN_HELP = "A run's id or the start of it, a span's id, `last`, or a file of OTLP JSON."
_STEP_HELP = "Look only upstream of this step: its id or its name."
_AGAINST_HELP = "Compare its writes with those of this good run of the same request."
_PROTOCOL_HELP = "For --against: take `read_only` from this protocol, and not from what the runs recorded."
_JUDGE_HELP = "Also ask this model, such as openai:gpt-4o. It is sent the steps' redacted previews."
_PICK_HELP = "Which run or span of a file. By default its newest run."


def why(
    run: Annotated[str, typer.Argument(metavar="RUN", help=_RUN_HELP)] = "last",
    step: Annotated[str | None, typer.Option("--step", metavar="STEP", help=_STEP_HELP)] = None,
    against: Annotated[str | None, typer.Option("--against", metavar="RUN", help=_AGAINST_HELP)] = None,
    protocol: Annotated[Path | None, typer.Option("--protocol", metavar="FILE", help=_PROTOCOL_HELP)] = None,
    judge: Annotated[str | None, typer.Option("--judge", metavar="MODEL", help=_JUDGE_HELP)] = None,
    pick: Annotated[str | None, typer.Option("--run", metavar="ID", help=_PICK_HELP)] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Name the step where a run first went wrong. Exits with 1 if there is a suspect."""
    if pick is not None and not _is_file(run):
        raise GovernorError("--run chooses among the runs in a file. For a store, give the run as RUN.")
    report, span_step = _find(run, pick, store)
    history = {} if _is_file(run) else _load_history(report, store)
    good = None if against is None else _find_good_run(against, run, store)
    marks = None if protocol is None else load(protocol)
    diagnosis = explain(report, step or span_step, history=history, good=good, protocol=marks, judge=judge)
    if json:
        print_json(diagnosis)
    else:
        _print_diagnosis(report, diagnosis)
    if diagnosis.suspects:
        raise typer.Exit(1)


def _print_diagnosis(report: RunReport, diagnosis: Diagnosis) -> None:
    print_line("Run ", (report.id, "bold"), f" of {report.task}: {report.status}")
    if (feedback := report.feedback) is not None:
        print_line(
            f"Marked {'right' if feedback.ok else 'wrong'}", f": {feedback.note}" if feedback.note else ""
        )
    if diagnosis.comparison is not None:
        against = diagnosis.comparison.against
        print_line("Against ", (against, "bold"), f": {summarize_writes(diagnosis.comparison)}")
    print_line()
    if not diagnosis.suspects and diagnosis.comparison is not None:
        print_line("No suspect.")
    elif not diagnosis.suspects:
        print_line("No suspect: no step has an unrecovered failure, and none deviates from its earlier runs.")
        print_line("If the run was wrong, compare it with a good one: --against RUN.")
    for rank, suspect in enumerate(diagnosis.suspects[:MAX_SUSPECTS_SHOWN], 1):
        step = suspect.step
        location = f" ({step.kind} in {step.parent})" if step.parent else f" ({step.kind})"
        print_line(f"{rank}. ", (step.id, "bold red" if rank == 1 else "bold"), (location, "dim"))
        for line in suspect.evidence:
            print_line(line, indent=3)
    if (more := len(diagnosis.suspects) - MAX_SUSPECTS_SHOWN) > 0:
        print_line(f"And {more} more, which --json lists.")
    if len(path := diagnosis.path) > 1:
        half = MAX_PATH_SHOWN // 2
        if len(path) > MAX_PATH_SHOWN + 1:
            path = (*path[:half], f"({len(path) - MAX_PATH_SHOWN} steps)", *path[-half:])
        print_line()
        print_line(("Path: ", "dim"), " -> ".join(path))
    if (opinion := diagnosis.opinion) is not None:
        print_line()
        blamed = opinion.step.id if opinion.step else "no step is at fault"
        print_line(f"Opinion of {opinion.model}, not evidence: ", (blamed, "bold"))
        print_line(opinion.reason, indent=3)
    if diagnosis.notes:
        print_line()
    for note in diagnosis.notes:
        print_line((note, "dim"))


def _is_file(run: str) -> bool:
    path = Path(run)
    return path.suffix.lower() in (".json", ".jsonl") or bool(path.suffix and path.is_file())


def _find(run: str, pick: str | None, store: str | None) -> tuple[RunReport, str | None]:
    if _is_file(run):
        return _find_in_file(Path(run), pick)
    with open_existing_store(store) as source:
        return find_run(source, run)


def _load_history(report: RunReport, store: str | None) -> dict[EvidenceKind, EvidenceHistory]:
    with open_existing_store(store) as source:
        return evidence_history(source, report)


def _find_good_run(against: str, run: str, store: str | None) -> RunReport:
    """An id is looked up where the run itself is, unless a store is named."""
    if _is_file(run) and not _is_file(against) and store is None:
        return _find_in_file(Path(run), against)[0]
    return _find(against, None, store)[0]


def _find_in_file(path: Path, pick: str | None) -> tuple[RunReport, str | None]:
    from governor.export.otlp import read

    reports = read(path)
    span_id = (pick or "").lower().removeprefix("0x")
    for report in sorted(reports, key=lambda each: each.id != pick):
        if pick in (None, "last") or report.id.startswith(pick or "") or report.span_id == span_id:
            return report, None
        for step in report.steps:
            if step.span_id == span_id:
                return report, step.id
    ids = ", ".join(report.id for report in reports[:MAX_SUSPECTS_SHOWN])
    raise GovernorError(f"There is no run or span {pick!r} in {path}. Its newest runs: {ids or 'none'}.")
