"""`governor approvals`"""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from governor.cli.options import JsonOption, StoreOption, open_existing_store
from governor.cli.output import print_fields, print_json, print_line
from governor.engine.approvals import pending_approvals, resume_code
from governor.util.formatting import format_ago, pluralize


def approvals(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List pending approvals, and why each is needed."""
    with open_existing_store(store) as source:
        questions = [
            each | {"since": datetime.fromtimestamp(each["since"], UTC)} for each in pending_approvals(source)
        ]
    if as_json:
        print_json(questions)
    elif not questions:
        print_line("There are no pending approvals.")
    else:
        for question in questions:
            _print_question(question)
        owner = "plan" if questions[0]["thread"] is None else "thread"  # Only a plan waits without a thread.
        waiting = pluralize(len(questions), "question")
        print_line(f"{waiting} waiting. To answer, resume its {owner} in your application:")
        print_line()
        for line in resume_code(questions[0]):
            print_line((line, "cyan"), indent=2, wrap=False)


def _print_question(question: Mapping[str, Any]) -> None:
    print_line((question["name"], "bold"), " ", json.dumps(question["args"], ensure_ascii=False))
    print_fields(
        ("  Why", question["description"]),
        ("  Asked", f"{format_ago(question['since'])}, at {question['step']}"),
        ("  Run", f"{question['run']} ({question['task']})"),
        ("  Thread", question["thread"]),
        ("  Interrupt", question["interrupt"]),
        ("  Decisions", ", ".join(question["decisions"])),
    )
    print_line()
