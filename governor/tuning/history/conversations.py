"""Converts a conversation to steps: a model call for each reply, and a tool call for each call in it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from governor.errors import GovernorError
from governor.tuning.history.formats import read_messages
from governor.tuning.history.messages import MessageError, SavedMessage, SavedToolCall
from governor.tuning.history.model import REFUSAL_CODES, PastRun, PastStep, reported_code
from governor.tuning.history.records import Transcript
from governor.util.serialization import canonical_json, to_payload

_Numbered = list[tuple[int, SavedMessage]]
"""Messages, each with its position in the conversation."""


@dataclass
class _PendingPrompt:
    """The size of the conversation so far, and the messages that are new to the next model call."""

    size: int = 1
    new_messages: list[dict[str, Any]] = field(default_factory=list)


def conversation_to_runs(
    transcript: Transcript | list[Any], name: str, origin: str, labels: Mapping[str, str], *, per_turn: bool
) -> Iterator[PastRun]:
    """One run, or with `per_turn` one for each user turn, all on one thread."""
    transcript = Transcript(transcript) if isinstance(transcript, list) else transcript
    messages, prompt = _read_transcript(transcript, name), _PendingPrompt()
    for number, turn in enumerate(_split_turns(messages) if per_turn else [messages], 1):
        if steps := _build_steps(turn, prompt):
            run = f"{name}, turn {number}" if per_turn else name
            yield PastRun(run, origin, steps, name if per_turn else None, labels)


def _read_transcript(transcript: Transcript, place: str) -> _Numbered:
    found = list(_read_items(transcript.messages, 1, place))
    if not (found and found[-1][1].role == "ai"):  # Otherwise the messages have the reply already.
        response = list(_read_items(transcript.response, len(transcript.messages) + 1, place))
        found += response if response and response[0][1].role == "ai" else ()
    if transcript.system and not (found and found[0][1].role == "system"):
        found.insert(0, (0, SavedMessage("system", transcript.system)))
    found = _join_reply_parts(_without_hosted_calls(found))
    _check_tool_results(found, place)
    return found


def _read_items(items: Sequence[Any], start: int, place: str) -> Iterator[tuple[int, SavedMessage]]:
    for number, item in enumerate(items, start):
        try:
            yield from ((number, message) for message in read_messages(item))
        except MessageError as error:
            raise GovernorError(f"{place}: message {number} {error}.") from None


def _without_hosted_calls(messages: _Numbered) -> Iterator[tuple[int, SavedMessage]]:
    hosted_ids: list[Any] = []
    for number, message in messages:
        if message.tool_calls:
            hosted_ids += [call.id for call in message.tool_calls if call.hosted and call.id is not None]
            message.tool_calls = [call for call in message.tool_calls if not call.hosted]
        if message.tool_call_id in hosted_ids:
            hosted_ids.remove(message.tool_call_id)
        else:
            yield number, message


def _join_reply_parts(messages: Iterable[tuple[int, SavedMessage]]) -> _Numbered:
    joined: _Numbered = []
    for number, message in messages:
        if message.is_reply_part and joined and (last := joined[-1][1]).role == "ai":
            last.tool_calls += message.tool_calls
            is_text = isinstance(last.content, str) and isinstance(message.content, str)
            last.content = last.content + message.content if is_text else last.content or message.content
        else:
            joined.append((number, message))
    return joined


def _check_tool_results(messages: _Numbered, place: str) -> None:
    """Reject results that have no call, so that an unsupported call format is not read as "no calls"."""
    expects_results, previous_role = True, ""  # A trimmed history may start with tool results.
    for number, message in messages:
        if message.role == "ai":
            expects_results = bool(message.tool_calls) or (expects_results and previous_role == "ai")
        elif message.role == "human" and previous_role in ("", "system"):
            expects_results = False
        elif message.role == "tool" and not expects_results and message.needs_call:
            raise GovernorError(
                f"{place}: message {number} is a tool's answer, but no readable tool call comes before it."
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


def _build_steps(messages: _Numbered, prompt: _PendingPrompt) -> list[PastStep]:
    steps: list[PastStep] = []
    counts: Counter[str] = Counter()
    pending: list[tuple[SavedToolCall, PastStep]] = []
    for number, message in messages:
        size = len(canonical_json(data := message.as_data()) or b"") + 1
        if message.role == "ai":
            # The calls of consecutive replies stay pending together.
            if prompt.new_messages and prompt.new_messages[-1]["role"] != "ai":
                pending.clear()
            reply = PastStep("", "model", message.model or "model", args=prompt.new_messages, result=data)
            reply.input_size, reply.provider, reply.usage = prompt.size, message.provider, message.usage
            calls = [_tool_call(call) for call in message.tool_calls]
            for step in (reply, *calls):
                counts[step.name] += 1
                step.id, step.place = f"{step.name}#{counts[step.name]}", f"message {number}"
                steps.append(step)
            pending += zip(message.tool_calls, calls, strict=True)
            prompt.new_messages = []
        elif message.role == "tool" and pending:
            _set_result(answered := _pop_matching_call(pending, message), message)
            data["name"] = answered.name
        prompt.size += size
        prompt.new_messages.append(data)
    return steps


def _tool_call(call: SavedToolCall) -> PastStep:
    if not isinstance(call.args, dict):  # Malformed arguments cannot reach a tool.
        return PastStep("", "tool", call.name, "refused", text=call.args)
    payload = to_payload(call.args)
    step = PastStep("", "tool", call.name, "cancelled", call.args)
    step.input_hash, step.input_size = None if payload.opaque else payload.hash, payload.size
    return step


def _pop_matching_call(pending: list[tuple[SavedToolCall, PastStep]], result: SavedMessage) -> PastStep:
    """Match by id, then by name, then by position. Ids repeat, so only pending calls are considered."""
    by_id = (at for at, (call, _) in enumerate(pending) if call.id == result.tool_call_id is not None)
    by_name = (at for at, (call, _) in enumerate(pending) if call.name == result.name)
    return pending.pop(next(chain(by_id, by_name), 0))[1]


def _set_result(step: PastStep, result: SavedMessage) -> None:
    if step.status == "refused":
        return
    content, step.unmarked = result.content, result.unmarked
    step.text = content if isinstance(content, str) else (canonical_json(content) or b"").decode()
    # Governor itself may have returned an error in place of the result.
    if (code := reported_code(step.text)) is not None:
        step.status, step.error = ("refused", None) if code in REFUSAL_CODES else ("failed", code)
    else:
        payload = to_payload(content)
        step.result, step.output_hash = content, None if payload.opaque else payload.hash
        step.status, step.error = ("failed", "EXECUTION_ERROR") if result.failed else ("ok", None)
