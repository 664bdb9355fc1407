"""The approvals and amendments that wait for a person."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from governor.engine.approvals import pending_approvals, resume_code
from governor.live_protocol.amendments.requests import amendments
from governor.live_protocol.amendments.yaml_edit import as_yaml
from governor.viewer.frame import Frame, Values

PAGE_SIZE = 20
MAX_ARGUMENTS_LENGTH = 20_000


def content(frame: Frame) -> Values:
    wanted = frame.wanted

    def matches(task: str, labels: Mapping[str, str]) -> bool:
        return wanted.task in (None, task) and wanted.labels.items() <= labels.items()

    pending = pending_approvals(frame.store)
    summaries = frame.store.summaries_of([each["run"] for each in pending])
    labelled: list[Values] = [
        each | {"labels": summary.labels if summary else {}}
        for each, summary in zip(pending, summaries, strict=True)
    ]
    questions, question_paging = frame.paged(
        [q for q in labelled if matches(q["task"], q["labels"])], PAGE_SIZE
    )
    asked = [
        each
        for each in amendments(frame.store)
        if each.status == "pending" and matches(each.task, each.labels)
    ]
    requests, request_paging = frame.paged(asked, PAGE_SIZE, "amendment_page")
    return {
        "questions": [_question(each) for each in questions],
        "question_paging": question_paging,
        "requests": requests,
        "request_paging": request_paging,
        "as_yaml": as_yaml,
    }


def _question(question: Values) -> Values:
    arguments = json.dumps(question["args"], ensure_ascii=False, indent=2)
    if len(arguments) > MAX_ARGUMENTS_LENGTH:
        arguments = arguments[:MAX_ARGUMENTS_LENGTH] + "…\n`governor approvals` prints the rest."
    asked_at = datetime.fromtimestamp(question["since"], UTC)
    return question | {"arguments": arguments, "asked_at": asked_at, "code": "\n".join(resume_code(question))}
