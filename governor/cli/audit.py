"""`governor audit`"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, Annotated

import typer
from pydantic import TypeAdapter
from pydantic_core import to_json

from governor.cli.options import JsonOption, StoreOption
from governor.cli.output import print_table, say
from governor.cli.sources import (
    FilesArgument,
    LastOption,
    MessagesKeyOption,
    PerTurnOption,
    Sources,
    TaskOption,
    WhereOption,
)
from governor.protocol import load
from governor.tuning.audit.auditor import Auditor
from governor.tuning.audit.report import Finding, RunAudit, Saved, Summary
from governor.util.formatting import count, duration, money
from governor.util.messages import shorten

RUNS_SHOWN = 10
LATER_SHOWN = 2
MESSAGE_SHOWN = 400
_PER_RUN = ("execution.", "budget.", ".max_calls_per_task", ".max_repeats", "failure_states.states.")


def audit(
    protocol_file: Annotated[str, typer.Argument(metavar="PROTOCOL", help="The protocol to try.")],
    files: FilesArgument = None,
    messages_key: MessagesKeyOption = "messages",
    per_turn: PerTurnOption = False,
    where: WhereOption = None,
    task: TaskOption = None,
    last: LastOption = None,
    everything: Annotated[bool, typer.Option("--all", help="List every finding of every run.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what a protocol would have refused in past runs, and what that would have saved."""
    protocol, summary = load(protocol_file), Summary()
    sources = Sources(
        files=files,
        messages_key=messages_key,
        per_turn=per_turn,
        where=where,
        store=store,
        task=task or protocol.task,
        last=last,
    )
    # The runs wait on disk: there may be millions, and a bad record must not leave half a report.
    with TemporaryFile() as kept, Auditor(protocol, partial=bool(last)) as auditor:
        with sources.read("Auditing") as recordings:
            for run in auditor.audit(recordings):
                summary.add(run)
                if run.findings or (as_json and run.warnings):
                    kept.write(to_json(run, ensure_ascii=True) + b"\n")
        kept.seek(0)
        if as_json:
            _print_json(summary, auditor.notes, kept)
        else:
            print_summary(summary)
            _print_notes(auditor.notes, summary, whole_conversations=bool(files) and not per_turn)
            _print_runs(map(TypeAdapter(RunAudit).validate_json, kept), summary, everything)
    if summary.runs_with_findings:
        raise typer.Exit(1)


def print_summary(summary: Summary) -> None:
    runs = count(summary.runs, "run")
    if summary.runs_with_findings:
        stopped = f", and stopped {summary.runs_stopped:,}" if summary.runs_stopped else ""
        say(
            (
                f"The protocol would have stepped in on {summary.runs_with_findings:,} of {runs}{stopped}.",
                "bold",
            )
        )
        say()
        ranked = sorted(summary.rules.items(), key=lambda item: (-item[1].runs, item[0]))
        rows = [(rule, f"{each.runs:,}", f"{each.first:,}", f"{each.steps:,}") for rule, each in ranked]
        print_table(("Rule", "Runs", "First in", "Steps"), rows, right=("Runs", "First in", "Steps"))
        if saved := _saved(summary.saved):
            say()
            say(f"Saved, had the agent otherwise gone on as recorded: {saved}.")
    else:
        caveat = ", by the rules that could be decided" if summary.undecided else ""
        say((f"The protocol would have refused nothing in {runs}{caveat}.", "bold green"))
    if summary.waited_seconds:
        say(f"Calls would have waited {duration(summary.waited_seconds)} in all for their turn.")
    for rule, each in summary.warnings.items():
        say(f"{rule} would have recorded a warning in {count(each.runs, 'run')}.")
    for reason, blind in summary.undecided.items():
        say()
        say(("Not decided. ", "yellow"), f"{reason} {blind.mend}")
        for rule, each in blind.rules.items():
            say(rule, (f"  in {count(each.runs, 'run')}", "dim"), indent=2)


def _print_notes(notes: list[str], summary: Summary, *, whole_conversations: bool) -> None:
    if whole_conversations and any(part in rule for rule in summary.rules for part in _PER_RUN):
        notes.append(
            "Each conversation was taken as one run. If your application invokes its agent "
            "once for each turn of the user's, its limits start afresh with each: add --per-turn."
        )
    for note in notes:
        say()
        say(("Note. ", "yellow"), note)


def _print_runs(runs: Iterable[RunAudit], summary: Summary, everything: bool) -> None:
    later = False
    for run in islice(runs, None if everything else RUNS_SHOWN):
        say()
        say((run.run, "bold"))
        shown = run.findings if everything else run.findings[: 1 + LATER_SHOWN]
        for finding in shown:
            _print_finding(finding, whole=everything)
            later |= not finding.first
        if more := len(run.findings) - len(shown):
            say((f"and {more:,} more", "dim"), indent=2)
        if run.stopped and (saved := _saved(run.saved)):
            say((f"The run would have ended early. Saved: {saved}.", "dim"), indent=2)
    if later:
        say()
        say(
            (
                "A later finding follows an earlier one, after which the agent might have acted otherwise.",
                "dim",
            )
        )
    if not everything and (more := summary.runs_with_findings - RUNS_SHOWN) > 0:
        say()
        say(f"There {'is' if more == 1 else 'are'} {count(more, 'more run')}. --all or --json lists them.")


def _print_finding(finding: Finding, *, whole: bool) -> None:
    step = finding.step + (f" ({finding.place})" if finding.place else "")
    say(
        ("" if finding.first else "later: ", "dim"),
        f"{step} ",
        (finding.effect, "red"),
        f" by {finding.rule}",
        (f"  {finding.code}, then {finding.action}", "dim"),
        indent=2,
    )
    if finding.first or whole:
        words = " ".join(finding.message.split())
        say(words if whole else shorten(words, MESSAGE_SHOWN), indent=4)


def _saved(saved: Saved) -> str:
    unpriced = (
        f" (cost unknown for {count(saved.unpriced_calls, 'model call')})" if saved.unpriced_calls else ""
    )
    return ", ".join(_parts_of(saved)) + unpriced


def _parts_of(saved: Saved) -> Iterator[str]:
    about = "an estimated " if saved.estimated_calls else ""
    if saved.tool_calls:
        yield count(saved.tool_calls, "tool call")
    if saved.model_calls:
        yield count(saved.model_calls, "model call")
    if saved.tokens:
        yield about + count(saved.tokens, "token")
    if saved.usd:
        yield about + money(saved.usd)


def _print_json(summary: Summary, notes: list[str], runs: IO[bytes]) -> None:
    """One object, written a run at a time."""
    undecided = [
        {"rule": rule, "reason": reason, "mend": blind.mend, **asdict(each)}
        for reason, blind in summary.undecided.items()
        for rule, each in blind.rules.items()
    ]
    data = {"summary": asdict(summary) | {"undecided": undecided}, "notes": notes}
    head = to_json(data, indent=2, ensure_ascii=True).decode()
    typer.echo(head.removesuffix("\n}") + ',\n  "runs": [', nl=False)
    for number, line in enumerate(runs):
        typer.echo(f"{',' if number else ''}\n    {line.decode().rstrip()}", nl=False)
    typer.echo("\n  ]\n}")
