"""`governor audit`: what a protocol would have done to past runs."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, Annotated

import typer
from pydantic import TypeAdapter
from pydantic_core import to_json

from governor.cli import sources
from governor.cli.options import JsonOption, StoreOption
from governor.cli.output import print_line, print_table
from governor.protocol import load
from governor.tuning.audit.auditor import Auditor
from governor.tuning.audit.report import Finding, RunAudit, Savings, Summary
from governor.util.error_text import shorten
from governor.util.formatting import format_duration, format_usd, pluralize

MAX_RUNS_SHOWN = 10
MAX_FINDINGS_SHOWN = 3
MAX_MESSAGE_LENGTH = 400
_PER_RUN_RULES = ("execution.", "budget.", ".max_calls_per_task", ".max_repeats", "failure_states.states.")
_PER_TURN_HINT = (
    "Each conversation was taken as one run. If your application invokes its agent "
    "once for each user turn, its limits reset with each: add --per-turn."
)


def audit(
    protocol_file: Annotated[str, typer.Argument(metavar="PROTOCOL", help="The protocol to try.")],
    files: sources.FilesArgument = None,
    messages_key: sources.MessagesKeyOption = "messages",
    per_turn: sources.PerTurnOption = False,
    where: sources.WhereOption = None,
    task: sources.TaskOption = None,
    last: sources.LastOption = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every finding of every run.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what a protocol would have refused in past runs, and what that would have saved."""
    protocol, summary = load(protocol_file), Summary()
    source = sources.RunSource(files, messages_key, per_turn, where, task or protocol.task, last, store)
    # Spool to disk: there may be millions of runs, and a bad record must not leave half a report.
    with TemporaryFile() as spool, Auditor(protocol, partial=bool(last)) as auditor:
        with closing(source.read("Auditing")) as past_runs:
            for run in auditor.audit(past_runs):
                summary.add(run)
                if run.findings or (as_json and run.warnings):
                    spool.write(to_json(run, ensure_ascii=True) + b"\n")
        spool.seek(0)
        if as_json:
            _print_json(summary, auditor.notes, spool)
        else:
            has_per_run_rule = any(part in rule for rule in summary.rules for part in _PER_RUN_RULES)
            hints = [_PER_TURN_HINT] if files and not per_turn and has_per_run_rule else []
            _print_summary(summary, [*auditor.notes, *hints])
            _print_runs(map(TypeAdapter(RunAudit).validate_json, spool), summary, show_all)
    if summary.runs_with_findings:
        raise typer.Exit(1)


def _print_summary(summary: Summary, notes: list[str]) -> None:
    runs = pluralize(summary.runs, "run")
    if summary.runs_with_findings:
        stopped = f", and stopped {summary.runs_stopped:,}" if summary.runs_stopped else ""
        affected = f"{summary.runs_with_findings:,} of {runs}"
        print_line((f"The protocol would have stepped in on {affected}{stopped}.", "bold"))
        print_line()
        ranked = sorted(summary.rules.items(), key=lambda item: (-item[1].runs, item[0]))
        rows = [(rule, f"{each.runs:,}", f"{each.first:,}", f"{each.steps:,}") for rule, each in ranked]
        print_table(("Rule", "Runs", "First in", "Steps"), rows, right=("Runs", "First in", "Steps"))
        if saved := _format_savings(summary.saved):
            print_line()
            print_line(f"Saved, had the agent otherwise gone on as recorded: {saved}.")
    else:
        caveat = ", by the rules that could be decided" if summary.undecided else ""
        print_line((f"The protocol would have refused nothing in {runs}{caveat}.", "bold green"))
    if summary.waited_seconds:
        waited = format_duration(summary.waited_seconds)
        print_line(f"Calls would have waited {waited} in all for their turn.")
    for rule, each in summary.warnings.items():
        print_line(f"{rule} would have recorded a warning in {pluralize(each.runs, 'run')}.")
    for reason, group in summary.undecided.items():
        print_line()
        print_line(("Not decided. ", "yellow"), f"{reason} {group.hint}")
        for rule, each in group.rules.items():
            print_line(rule, (f"  in {pluralize(each.runs, 'run')}", "dim"), indent=2)
    for note in notes:
        print_line()
        print_line(("Note. ", "yellow"), note)


def _print_runs(runs: Iterable[RunAudit], summary: Summary, show_all: bool) -> None:
    later = False
    for run in islice(runs, None if show_all else MAX_RUNS_SHOWN):
        print_line()
        print_line((run.run, "bold"))
        shown = run.findings if show_all else run.findings[:MAX_FINDINGS_SHOWN]
        for finding in shown:
            _print_finding(finding, in_full=show_all)
            later |= not finding.first
        if more := len(run.findings) - len(shown):
            print_line((f"and {more:,} more", "dim"), indent=2)
        if run.stopped and (saved := _format_savings(run.saved)):
            print_line((f"The run would have ended early. Saved: {saved}.", "dim"), indent=2)
    if later:
        print_line()
        note = "A later finding follows an earlier one, after which the agent might have acted otherwise."
        print_line((note, "dim"))
    if not show_all and (more := summary.runs_with_findings - MAX_RUNS_SHOWN) > 0:
        print_line()
        verb = "is" if more == 1 else "are"
        print_line(f"There {verb} {pluralize(more, 'more run')}. --all or --json lists them.")


def _print_finding(finding: Finding, *, in_full: bool) -> None:
    step = finding.step + (f" ({finding.place})" if finding.place else "")
    print_line(
        ("" if finding.first else "later: ", "dim"),
        f"{step} ",
        (finding.effect, "red"),
        f" by {finding.rule}",
        (f"  {finding.code}, then {finding.action}", "dim"),
        indent=2,
    )
    if finding.first or in_full:
        message = " ".join(finding.message.split())
        print_line(message if in_full else shorten(message, MAX_MESSAGE_LENGTH), indent=4)


def _format_savings(saved: Savings) -> str:
    estimated = "an estimated " if saved.estimated_calls else ""
    parts = [
        (saved.tool_calls, pluralize(saved.tool_calls, "tool call")),
        (saved.model_calls, pluralize(saved.model_calls, "model call")),
        (saved.tokens, estimated + pluralize(saved.tokens, "token")),
        (saved.usd, estimated + format_usd(saved.usd)),
    ]
    text = ", ".join(part for amount, part in parts if amount)
    if saved.unpriced_calls:
        text += f" (cost unknown for {pluralize(saved.unpriced_calls, 'model call')})"
    return text


def _print_json(summary: Summary, notes: list[str], runs: IO[bytes]) -> None:
    """Print one JSON object, streaming its runs."""
    undecided = [
        {"rule": rule, "reason": reason, "mend": group.hint, **asdict(each)}
        for reason, group in summary.undecided.items()
        for rule, each in group.rules.items()
    ]
    data = {"summary": asdict(summary) | {"undecided": undecided}, "notes": notes}
    head = to_json(data, indent=2, ensure_ascii=True).decode()
    typer.echo(head.removesuffix("\n}") + ',\n  "runs": [', nl=False)
    for number, line in enumerate(runs):
        typer.echo(f"{',' if number else ''}\n    {line.decode().rstrip()}", nl=False)
    typer.echo("\n  ]\n}")
