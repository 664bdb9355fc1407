"""A run's conversation, read from its steps.

A model's step holds only the messages that were new in its prompt. Most of those repeat an earlier reply or a tool's
result, which are shown from their own steps.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json

from governor.detectors.regions import REDACTED
from governor.records import RunReport, Step
from governor.telemetry.step_record import PREVIEW_CHARACTERS
from governor.tuning.history.formats import read_messages
from governor.tuning.history.messages import ROLES, MessageError, as_dict, as_list
from governor.tuning.history.model import part_text
from governor.util.formatting import pluralize
from governor.viewer.run_data import Json

MAX_TEXT_LENGTH = 4_000
_COMPARED_LENGTH = 100
"""A reply is recognised in a later prompt by its start, since either copy may be cut."""
_RECENT_REPLIES = 50
_SPEAKERS = {"human": "User", "ai": "Assistant", "system": "System", "tool": "Tool", None: "Message"}


class _Message(NamedTuple):
    role: str | None
    """`None` if it is unknown. A preview can end before it."""
    text: str
    calls: tuple[str, ...] = ()
    is_cut: bool = False


def conversation(report: RunReport) -> Json:
    """An entry for each message and call, in order, and `notes` on what was not recorded."""
    steps = [step for step in report.steps if step.kind != "node"]
    return {"entries": list(_Reader(report).entries(steps)), "notes": list(_omissions(steps))}


def first_request(report: RunReport) -> str | None:
    """What the user last said before the run's first model call. A preview that was cut cannot tell."""
    if (first := next((step for step in report.steps if step.kind == "model"), None)) is None:
        return None
    for preview, key in (first.input, None), (_state_around(report, first), "messages"):
        messages = _messages(preview, key)
        asked = [each.text for each in messages if each.role == "human"]
        if asked and (not _parse(preview)[1] or messages[-1].role == "system"):
            return asked[-1]
    return None


class _Reader:
    def __init__(self, report: RunReport) -> None:
        self._report = report
        self._tools = {step.name for step in report.steps if step.kind == "tool"}
        self._replies: deque[str] = deque(maxlen=_RECENT_REPLIES)
        self._system_prompts: set[str] = set()

    def entries(self, steps: Iterable[Step]) -> Iterator[Json]:
        previous: Step | None = None
        for step in steps:
            if step.kind != "model":
                yield _call_entry(step)
                continue
            if previous is None:
                prompt = _opening_prompt(self._report, step)
            else:
                is_retry = step.input_hash == previous.input_hash and previous.status != "ok"
                prompt = [] if is_retry else _messages(step.input)
            for message in self._unseen(prompt):
                yield _entry(step, message.role, _SPEAKERS[message.role], _message_parts(message))
            yield self._reply_entry(step)
            previous = step

    def _unseen(self, prompt: list[_Message]) -> Iterator[_Message]:
        """All up to the last repeated reply was shown before that reply, and the results after it have steps."""
        repeated = max((place for place, each in enumerate(prompt) if self._is_repeat(each)), default=-1)
        answered = repeated >= 0 and not self._tools.isdisjoint(prompt[repeated].calls)
        for place, message in enumerate(prompt):
            if message.role == "system":
                if message.text not in self._system_prompts:
                    self._system_prompts.add(message.text)
                    yield message
            elif place > repeated and not (answered and message.role in ("tool", None)):
                yield message

    def _is_repeat(self, message: _Message) -> bool:
        start = message.text[:_COMPARED_LENGTH]
        if message.role is None and message.is_cut and start:
            return any(reply.startswith(start) for reply in self._replies)
        return message.role == "ai" and start in self._replies

    def _reply_entry(self, step: Step) -> Json:
        value, is_cut = _parse(step.output)
        reply = as_dict(value)
        text = _text(reply.get("content") if "content" in reply else value)
        parts = [_part(None, text, is_cut)] if text else []
        for call in map(as_dict, as_list(reply.get("tool_calls"))):
            name = str(call.get("name", "…"))
            # A call that has a step shows its arguments there.
            arguments = "" if name in self._tools or "args" not in call else f" {_text(call['args'])}"
            parts.append(_part("Calls", name + arguments, is_cut and "name" not in call, is_code=True))
        if step.output is not None:
            self._replies.append(text[:_COMPARED_LENGTH])
        elif step.output_hash:
            parts.append(_absent(None, step.output_size))
        return _entry(step, "ai", _SPEAKERS["ai"], parts, is_own=True)


def _opening_prompt(report: RunReport, step: Step) -> list[_Message]:
    """A long system prompt fills a preview. The user's words are then taken from the state of the node around it."""
    prompt = _messages(step.input)
    if len(prompt) > 1 and prompt[-1].role == "system":  # It was sent beside the messages.
        return [prompt[-1], *prompt[:-1]]
    if not (prompt and prompt[-1].is_cut) or any(each.role == "human" for each in prompt):
        return prompt
    state = _messages(_state_around(report, step), "messages")
    return prompt + [each for each in state if each.role == "human"]


def _state_around(report: RunReport, step: Step) -> str | None:
    return next((each.input for each in report.steps if each.id == step.parent), None)


def _call_entry(step: Step) -> Json:
    parts = [_recorded("Arguments", step.input, step.input_size)]
    if step.output_hash:
        parts.append(_recorded("Result", step.output, step.output_size))
    return _entry(step, "tool", step.name, parts, is_own=True)


def _entry(step: Step, role: str | None, speaker: str, parts: list[Json], *, is_own: bool = False) -> Json:
    """`is_own` is whether the step produced it, and did not only read it."""
    failures = [(each.code, each.message) for each in step.failures] if is_own else []
    return {
        "step": step.id,
        "role": role or "unknown",
        "speaker": speaker,
        "own": is_own,
        "parts": parts,
        "failures": failures,
    }


def _message_parts(message: _Message) -> list[Json]:
    text = [_part(None, message.text, message.is_cut, is_code=message.role == "tool")] if message.text else []
    return text + [_part("Calls", name, False, is_code=True) for name in message.calls]


def _recorded(label: str, preview: str | None, size: int) -> Json:
    if preview is None:
        return _absent(label, size)
    is_cut = preview.endswith("…")
    text = _text(_parse(preview)[0]) if preview.startswith('"') else preview.removesuffix("…")
    return _part(label, text or preview, is_cut, is_code=True)


def _part(label: str | None, text: str, is_cut: bool, *, is_code: bool = False) -> Json:
    remark = "The rest was not recorded." if is_cut else None
    if len(text) > MAX_TEXT_LENGTH:
        text, remark = (
            text[:MAX_TEXT_LENGTH],
            f"And {pluralize(len(text) - MAX_TEXT_LENGTH, 'more character')}.",
        )
    return {"label": label, "text": f"{text}…" if remark else text, "code": is_code, "remark": remark}


def _absent(label: str | None, size: int) -> Json:
    return {"label": label, "text": "", "code": False, "remark": f"Not recorded: {pluralize(size, 'byte')}."}


def _messages(preview: str | None, key: str | None = None) -> list[_Message]:
    """The messages in a preview of a list, or of an object that has the list under `key`."""
    value, is_cut = _parse(preview)
    items = as_list(as_dict(value).get(key) if key else value)
    whole, last = (items[:-1], items[-1:]) if is_cut else (items, [])
    messages = [message for item in whole for message in _read(item)]
    return messages + [_plain(item)._replace(is_cut=True) for item in last if item]


def _read(item: Any) -> list[_Message]:
    """A request that was made with a provider's SDK is recorded in that provider's format."""
    try:
        saved = read_messages(item)
    except MessageError:
        return [_plain(item)]
    return [
        _Message(each.role, _text(each.content), tuple(call.name for call in each.tool_calls))
        for each in saved
    ]


def _plain(item: Any) -> _Message:
    data = as_dict(item)
    calls = tuple(str(call["name"]) for call in as_list(data.get("tool_calls")) if "name" in as_dict(call))
    return _Message(ROLES.get(str(data.get("role"))), _text(data.get("content", item)), calls)


def _text(content: Any) -> str:
    """Text as it is, and a block that is no text as JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(part_text(each) or _text(each) for each in content)
    return json.dumps(content, ensure_ascii=False)


def _parse(preview: str | None) -> tuple[Any, bool]:
    """As much of the value as there is, and whether it was cut. What is no JSON stays text."""
    if preview is None:
        return None, False
    text = preview.removesuffix("…")
    try:
        return from_json(text, allow_partial="trailing-strings"), text != preview
    except ValueError:
        return text, text != preview


def _omissions(steps: list[Step]) -> Iterator[str]:
    sides = [(step.input, "opaque_input" in step.marks) for step in steps]
    sides += [(step.output, "opaque_output" in step.marks) for step in steps if step.output_hash]
    texts = [text for text, _ in sides if text is not None]
    if absent := sum(text is None and not is_opaque for text, is_opaque in sides):
        yield (
            f"{absent:,} of {len(sides):,} inputs and outputs have only a hash and a size, as with "
            "`capture: none` or an export without content. Prompts among them are not listed."
        )
    if cut := sum(text.endswith("…") for text in texts):
        yield (
            f"{cut:,} of {len(sides):,} inputs and outputs were cut at {PREVIEW_CHARACTERS} characters by "
            "`capture: preview`. Messages past that point in a prompt are missing. "
            "Set `telemetry.capture: full` to record all of it."
        )
    if opaque := sum(is_opaque for _, is_opaque in sides):
        yield f"{pluralize(opaque, 'value')} could not be recorded, being too large or not data."
    if any(REDACTED in text for text in texts):
        yield f"Secrets were replaced with `{REDACTED}` before they were stored."
