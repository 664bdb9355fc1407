"""`governor approvals`"""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from governor.cli.common import JsonOption, StoreOption, opened, print_json, print_table, say
from governor.engine.people import waiting_questions
from governor.wording import ago, count


def approvals(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List what waits for a person, and why."""
    with opened(store) as source:
        questions = [
            each | {"since": datetime.fromtimestamp(each["since"], UTC)} for each in waiting_questions(source)
        ]
    if as_json:
        print_json(questions)
    elif not questions:
        say("Nothing waits for a person.")
    else:
        for question in questions:
            _print(question)
        say(f"{count(len(questions), 'question')} waiting. To answer, resume its thread in your application:")
        _print_resume(questions[0])


def _print(question: Mapping[str, Any]) -> None:
    say((question["name"], "bold"), " ", json.dumps(question["args"], ensure_ascii=False))
    facts = {
        "Why": question["description"],
        "Asked": f"{ago(question['since'])}, at {question['step']}",
        "Run": f"{question['run']} ({question['task']})",
        "Thread": str(question["thread"]),
        "Interrupt": question["interrupt"],
        "Decisions": ", ".join(question["decisions"]),
    }
    print_table(("", ""), [((f"  {name}", "dim"), value) for name, value in facts.items()])
    say()


def _print_resume(question: Mapping[str, Any]) -> None:
    """By the interrupt's id, which also works where a thread has several."""
    config = {"configurable": {"thread_id": question["thread"]}}
    say()
    for line in (
        "from langgraph.types import Command",
        "answer = {'decisions': [{'type': 'approve'}]}",
        f"resume = Command(resume={{{question['interrupt']!r}: answer}})",
        f"agent.invoke(resume, {config!r})",
    ):
        say((line, "cyan"), indent=2, wrap=False)
