"""`governor approvals`"""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from governor.cli.options import JsonOption, StoreOption, opened
from governor.cli.output import print_fields, print_json, say
from governor.engine.approvals import pending_approvals
from governor.util.formatting import ago, count

_ANSWER_CODE = "answer = {'decisions': [{'type': 'approve'}]}"


def approvals(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List pending approvals, and why each is needed."""
    with opened(store) as source:
        questions = [
            each | {"since": datetime.fromtimestamp(each["since"], UTC)} for each in pending_approvals(source)
        ]
    if as_json:
        print_json(questions)
    elif not questions:
        say("There are no pending approvals.")
    else:
        for question in questions:
            _print_question(question)
        # Only a plan can wait without a thread.
        owner, code = (
            ("plan", _plan_resume_code) if questions[0]["thread"] is None else ("thread", _thread_resume_code)
        )
        say(
            f"{count(len(questions), 'question')} waiting. To answer, resume its {owner} in your application:"
        )
        say()
        for line in code(questions[0]):
            say((line, "cyan"), indent=2, wrap=False)


def _print_question(question: Mapping[str, Any]) -> None:
    say((question["name"], "bold"), " ", json.dumps(question["args"], ensure_ascii=False))
    fields = {
        "Why": question["description"],
        "Asked": f"{ago(question['since'])}, at {question['step']}",
        "Run": f"{question['run']} ({question['task']})",
        "Thread": question["thread"],
        "Interrupt": question["interrupt"],
        "Decisions": ", ".join(question["decisions"]),
    }
    print_fields(*((f"  {name}", value) for name, value in fields.items()))
    say()


def _thread_resume_code(question: Mapping[str, Any]) -> list[str]:
    """Resumes by interrupt id, which also works when a thread has several interrupts."""
    config = {"configurable": {"thread_id": question["thread"]}}
    return [
        "from langgraph.types import Command",
        _ANSWER_CODE,
        f"resume = Command(resume={{{question['interrupt']!r}: answer}})",
        f"agent.invoke(resume, {config!r})",
    ]


def _plan_resume_code(question: Mapping[str, Any]) -> list[str]:
    resume = f"resume={question['run']!r}, answer={{{question['interrupt']!r}: answer}}"
    return [_ANSWER_CODE, f"gov.execute(dot, operations, inputs, {resume})"]
