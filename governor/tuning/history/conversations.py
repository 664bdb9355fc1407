"""Converts a conversation to steps: a model call for each reply, and a tool call for each call in it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from governor.tuning.history.messages import MessageError, SavedMessage, SavedToolCall, parse_message
from governor.tuning.history.model import PastRun, PastStep
from governor.util.serialization import canonical_json, maybe_parse_json, to_payload

_REFUSAL_CODES = ("TOOL_CALL_INVALID", "LOOP_DETECTED", "APPROVAL_DENIED", "TOOL_UNAVAILABLE", "TOOL_DRIFTED")
_Numbered = list[tuple[int, SavedMessage]]
"""Messages, each with its position in the conversation."""


def conversation_to_runs(
    items: Sequence[Any], name: str, origin: str, labels: Mapping[str, str], *, per_turn: bool
) -> Iterator[PastRun]:
    """One run, or with `per_turn` one for each user turn, all on one thread."""
    messages, prompt = _parse_messages(items), _PendingPrompt()
    for number, turn in enumerate(_split_turns(messages) if per_turn else [messages], 1):
        if steps := _build_steps(turn, prompt):
            run = f"{name}, turn {number}" if per_turn else name
            yield PastRun(run, origin, steps, name if per_turn else None, labels)


def _parse_messages(items: Sequence[Any]) -> _Numbered:
    found: _Numbered = []
    for number, item in enumerate(items, 1):
        try:
            message = parse_message(item)
        except MessageError as error:
            raise MessageError(f"message {number} {error}") from None
        if message is not None and message.is_reply_part and found and (last := found[-1][1]).role == "ai":
            last.tool_calls += message.tool_calls
            last.content = last.content or message.content
        elif message is not None:
            found.append((number, message))
    _check_tool_results(found)
    return found


def _check_tool_results(messages: _Numbered) -> None:
    """Reject results that have no call, so that an unsupported call format is not read as "no calls"."""
    expects_results, previous_role = True, ""  # A trimmed history may start with tool results.
    for number, message in messages:
        if message.role == "ai":
            expects_results = bool(message.tool_calls) or (expects_results and previous_role == "ai")
        elif message.role == "human" and previous_role in ("", "system"):
            expects_results = False
        # OpenAI's older `function` message, which has a name and no id, needs no call.
        elif message.role == "tool" and not expects_results and (message.tool_call_id or not message.name):
            raise MessageError(
                f"message {number} is a tool's answer, but no reply before it has `tool_calls`"
            )
        previous_role = message.role


def _split_turns(messages: _Numbered) -> list[_Numbered]:
    turns: list[_Numbered] = [[]]
    replied = False
    for number, message in messages:
        if message.role == "human" and replied:
            turns.append([])
        replied = message.role == "ai" or (replied and message.role != "human")
        turns[-1].append((number, message))
    return turns


class _PendingPrompt:
    """The size of the conversation so far, and the messages that are new to the next model call."""

    def __init__(self) -> None:
        self.size = 1
        self.new_messages: list[dict[str, Any]] = []

    def add(self, data: dict[str, Any]) -> None:
        self.size += len(canonical_json(data) or b"") + 1
        self.new_messages.append(data)


def _build_steps(messages: _Numbered, prompt: _PendingPrompt) -> list[PastStep]:
    steps: list[PastStep] = []
    counts: Counter[str] = Counter()
    pending: list[tuple[SavedToolCall, PastStep]] = []

    def add(step: PastStep, number: int) -> PastStep:
        counts[step.name] += 1
        step.id, step.place = f"{step.name}#{counts[step.name]}", f"message {number}"
        steps.append(step)
        return step

    for number, message in messages:
        data = message.as_data()
        if message.role == "ai":
            # The calls of consecutive replies stay pending together.
            if prompt.new_messages and prompt.new_messages[-1]["role"] != "ai":
                pending.clear()
            add(_model_call(message, data, prompt), number)
            pending += [(call, add(_tool_call(call), number)) for call in message.tool_calls]
        elif message.role == "tool" and (step := _pop_matching_call(pending, message)) is not None:
            _set_result(step, message)
        prompt.add(data)
    return steps


def _model_call(message: SavedMessage, data: dict[str, Any], prompt: _PendingPrompt) -> PastStep:
    step = PastStep("", "model", message.model or "model", args=prompt.new_messages, result=data)
    step.input_size, step.provider, step.usage = prompt.size, message.provider, message.usage
    prompt.new_messages = []
    return step


def _tool_call(call: SavedToolCall) -> PastStep:
    if not isinstance(call.args, dict):  # Malformed arguments cannot reach a tool.
        return PastStep("", "tool", call.name, "refused", text=call.args)
    payload = to_payload(call.args)
    step = PastStep("", "tool", call.name, "cancelled", call.args)
    step.input_hash, step.input_size = None if payload.opaque else payload.hash, payload.size
    return step


def _pop_matching_call(
    pending: list[tuple[SavedToolCall, PastStep]], result: SavedMessage
) -> PastStep | None:
    """Match by id, then by name, then by position. Ids repeat, so only pending calls are considered."""
    by_id = (at for at, (call, _) in enumerate(pending) if call.id == result.tool_call_id is not None)
    by_name = (at for at, (call, _) in enumerate(pending) if call.name == result.name)
    return pending.pop(next(chain(by_id, by_name), 0))[1] if pending else None


def _set_result(step: PastStep, result: SavedMessage) -> None:
    if step.status == "refused":
        return
    content, step.unmarked = result.content, result.unmarked
    step.text = content if isinstance(content, str) else (canonical_json(content) or b"").decode()
    code = _governor_failure_code(step.text)
    if code in _REFUSAL_CODES:
        step.status = "refused"
    elif code is not None:
        step.status, step.error = "failed", code
    else:
        payload = to_payload(content)
        step.result, step.output_hash = content, None if payload.opaque else payload.hash
        step.status, step.error = ("failed", "EXECUTION_ERROR") if result.failed else ("ok", None)


def _governor_failure_code(text: str) -> str | None:
    """The failure code, if the text is the error that Governor returns in place of a result."""
    match maybe_parse_json(text) if text.startswith('{"status": "error", "code": ') else None:
        case {"code": str(code), "error_message": str()}:
            return code
    return None
