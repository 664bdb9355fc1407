"""`governor approvals`"""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from governor.cli.common import JsonOption, StoreOption, opened, print_json, print_table, say
from governor.engine.approvals import pending_approvals
from governor.util.formatting import ago, count

_APPROVAL = "answer = {'decisions': [{'type': 'approve'}]}"


def approvals(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List what waits for a person, and why."""
    with opened(store) as source:
        questions = [
            each | {"since": datetime.fromtimestamp(each["since"], UTC)} for each in pending_approvals(source)
        ]
    if as_json:
        print_json(questions)
    elif not questions:
        say("Nothing waits for a person.")
    else:
        for question in questions:
            _print(question)
        # Only a plan can wait without a thread.
        what, code = ("plan", _for_a_plan) if questions[0]["thread"] is None else ("thread", _for_a_thread)
        say(f"{count(len(questions), 'question')} waiting. To answer, resume its {what} in your application:")
        say()
        for line in code(questions[0]):
            say((line, "cyan"), indent=2, wrap=False)


def _print(question: Mapping[str, Any]) -> None:
    say((question["name"], "bold"), " ", json.dumps(question["args"], ensure_ascii=False))
    facts = {
        "Why": question["description"],
        "Asked": f"{ago(question['since'])}, at {question['step']}",
        "Run": f"{question['run']} ({question['task']})",
        "Thread": question["thread"],
        "Interrupt": question["interrupt"],
        "Decisions": ", ".join(question["decisions"]),
    }
    print_table(("", ""), [((f"  {name}", "dim"), value) for name, value in facts.items() if value])
    say()


def _for_a_thread(question: Mapping[str, Any]) -> list[str]:
    """By the interrupt's id, which also works where a thread has several."""
    config = {"configurable": {"thread_id": question["thread"]}}
    return [
        "from langgraph.types import Command",
        _APPROVAL,
        f"resume = Command(resume={{{question['interrupt']!r}: answer}})",
        f"agent.invoke(resume, {config!r})",
    ]


def _for_a_plan(question: Mapping[str, Any]) -> list[str]:
    resume = f"resume={question['run']!r}, answer={{{question['interrupt']!r}: answer}}"
    return [_APPROVAL, f"gov.execute(dot, operations, inputs, {resume})"]
