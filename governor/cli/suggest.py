"""`governor suggest`: a protocol learned from past runs."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from governor.cli import sources
from governor.cli.options import JsonOption, StoreOption
from governor.cli.output import print_json
from governor.errors import GovernorError
from governor.protocol import parse
from governor.tuning.history.json_files import read_error
from governor.tuning.suggest.evidence import Evidence
from governor.tuning.suggest.suggester import build_draft

MAX_POLICY_BYTES = 2**20
_MODEL_HELP = (
    "Ask this model, such as openai:gpt-4o, for more rules. "
    "It is sent the policy, and the names of the tools and their fields."
)


def suggest(
    files: sources.FilesArgument = None,
    messages_key: sources.MessagesKeyOption = "messages",
    per_turn: sources.PerTurnOption = False,
    where: sources.WhereOption = None,
    task: sources.TaskOption = None,
    last: sources.LastOption = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)] = None,
    policy: Annotated[
        Path | None, typer.Option("--policy", metavar="FILE", help="The written policy for --model, as text.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Print a protocol that fits past runs, with the evidence for each value."""
    if (model is None) != (policy is None):
        raise GovernorError("--model proposes rules from the written policy that --policy names. Give both.")
    policy_text = "" if policy is None else _read_policy(policy)
    if model is not None and any(path.is_fifo() for path in files or ()):
        raise GovernorError("With --model the runs are read twice, so a pipe fails. Save them in a file.")
    source = sources.RunSource(files, messages_key, per_turn, where, task, last, store)
    with closing(source.read()) as runs:
        evidence = Evidence(runs)
    draft = build_draft(evidence, task or evidence.task)
    if model is not None:
        from governor.adapter import registry
        from governor.tuning.suggest import llm_rules

        if not evidence.tools:
            raise GovernorError("No run calls a tool, so there is nothing for --model to write rules on.")
        _, answer = registry.primary().ask_model(
            model, llm_rules.INSTRUCTIONS, llm_rules.build_question(policy_text, evidence), role="model"
        )
        with closing(source.read("Auditing")) as runs:
            llm_rules.add_proposals(draft, answer, model, evidence, runs, partial=bool(last))
    parse(text := draft.text(), name="The suggested protocol")
    if json:
        print_json({"runs": evidence.runs, "values": draft.values, "left_out": draft.left_out, "yaml": text})
    else:
        typer.echo(text.encode(), nl=False)  # UTF-8 whatever the locale, since it is meant for a file.


def _read_policy(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_POLICY_BYTES + 1)
        if len(data) > MAX_POLICY_BYTES:
            raise GovernorError(f"{path} is past the limit of 1 MB for a policy. Give the part about tools.")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise read_error(path, error) from None
    except UnicodeError:
        raise GovernorError(f"{path} is not UTF-8 text. Save the policy as plain text, in UTF-8.") from None
    if not text.strip():
        raise GovernorError(f"{path} is empty. Write the policy in it.")
    return text
