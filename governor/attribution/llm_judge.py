"""Asks a model where a run went wrong."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from governor.adapter import registry
from governor.attribution.judge_prompt import INSTRUCTIONS, JudgePrompt, PromptWriter, cut
from governor.errors import GovernorError
from governor.failures.error_details import causes
from governor.records import Diagnosis, Opinion, RunReport, Step

MAX_PROMPT_BYTES = 80_000
MIN_PROMPT_BYTES = 2_000
BYTES_PER_TOKEN = 2
"""Few, since escaped JSON full of ids takes far more tokens than prose."""
ANSWER_TOKENS = 500
MAX_REASON_LENGTH = 1_000
MAX_IDS_LISTED = 300
_TOO_LONG = re.compile(
    r"context.?(length|size|window|overflow|limit)|(prompt|input|request) (is )?too (long|large)|too many tokens"
    r"|maximum number of tokens",
    re.IGNORECASE,
)


class JudgeAnswer(NamedTuple):
    model: str
    text: str
    prompt: JudgePrompt

    def opinion(self) -> Opinion | str:
        """The opinion in it, or else why it is of no use."""
        if (found := _parse_answer(self.text)) is None:
            return f"The answer of {self.model} could not be read, and is ignored: {cut(self.text, 200)!r}"
        named = None if found["step"] in (None, "null") else str(found["step"]).strip()
        if named is not None and named not in self.prompt.shown:
            return f"{self.model} named {cut(named, 100)!r}, which is not a step that it was shown. It is ignored."
        reason = cut(str(found.get("reason") or "It gave no reason."), MAX_REASON_LENGTH)
        return Opinion(
            model=self.model, step=None if named is None else self.prompt.shown[named], reason=reason
        )


def add_opinion(diagnosis: Diagnosis, report: RunReport, target: Step | None, judge: Any) -> Diagnosis:
    """The diagnosis with the opinion of `judge`, which is a chat model or its name."""
    if not any(each.input or each.output for each in report.steps):
        raise GovernorError(
            f"Run {report.id} has no inputs or outputs for a judge to read. Set telemetry.capture to preview "
            "or full (and span_content, for a file of spans), and run the application again."
        )
    answer = _ask_within_context(judge, PromptWriter(diagnosis, report, target))
    if isinstance(problem := answer.opinion(), str):
        with suppress(GovernorError):  # The first answer's problem says more than this error.
            answer = _ask_again(judge, answer.prompt)
    if isinstance(opinion := answer.opinion(), str):
        return diagnosis.model_copy(update={"notes": (*diagnosis.notes, str(problem))})
    notes, prompt = list(diagnosis.notes), answer.prompt
    if prompt.omitted:
        notes.append(f"{answer.model} saw {len(prompt.shown)} steps; {prompt.omitted} were left out.")
    if any((each.output or "").endswith("…") for each in prompt.shown.values()):
        notes.append(f"{answer.model} saw only previews. With `capture: full` it sees more.")
    return diagnosis.model_copy(update={"opinion": opinion, "notes": tuple(notes)})


def _ask_within_context(judge: Any, writer: PromptWriter) -> JudgeAnswer:
    """Not every model's context window is known, so a prompt that is refused as too long is halved."""
    window = registry.primary().context_window(judge)
    size = min(MAX_PROMPT_BYTES, (window - ANSWER_TOKENS) * BYTES_PER_TOKEN) if window else MAX_PROMPT_BYTES
    while True:
        prompt = writer.write(size)
        try:
            return _ask(judge, prompt)
        except GovernorError as error:
            size = min(size, len((INSTRUCTIONS + prompt.text).encode())) // 2
            too_long = any(_TOO_LONG.search(f"{type(each).__name__} {each}") for each in causes(error))
            if size < MIN_PROMPT_BYTES or not too_long:
                raise


def _ask_again(judge: Any, prompt: JudgePrompt) -> JudgeAnswer:
    """The first answer is not quoted, since it may repeat text from a tool."""
    ids = cut(json.dumps(list(prompt.shown)), MAX_IDS_LISTED)
    reminder = (
        f"\nYour first answer was not such an object, or named no step above. Copy an id exactly: {ids}"
    )
    return _ask(judge, prompt._replace(text=prompt.text + reminder))


def _ask(judge: Any, prompt: JudgePrompt) -> JudgeAnswer:
    return JudgeAnswer(*registry.primary().ask_model(judge, INSTRUCTIONS, prompt.text, role="judge"), prompt)


def _parse_answer(answer: str) -> dict[str, Any] | None:
    """The JSON object in an answer, which may be in a code fence or follow the model's reasoning."""
    start = answer.rfind("{", 0, answer.rfind('"step"'))
    try:
        found, _ = json.JSONDecoder().raw_decode(answer, max(start, 0))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) and "step" in found else None
