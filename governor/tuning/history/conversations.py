"""A conversation as the steps that an agent took: a model call for each reply, a tool call for each request."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from governor.tuning.history.messages import BadMessage, Message, Request, message_of
from governor.tuning.history.model import PastRun, PastStep
from governor.util.serialization import canonical_json, maybe_parse_json, to_payload

_REFUSALS = ("TOOL_CALL_INVALID", "LOOP_DETECTED", "APPROVAL_DENIED", "TOOL_UNAVAILABLE", "TOOL_DRIFTED")


def recordings_of(
    items: Sequence[Any], name: str, origin: str, labels: Mapping[str, str], *, per_turn: bool
) -> Iterator[PastRun]:
    """One run, or with `per_turn` one for each turn of the user's, all on one thread."""
    turns = _turns(_messages(items)) if per_turn else [_messages(items)]
    prompt = _Prompt()
    for number, turn in enumerate(turns, 1):
        if steps := _steps(turn, prompt):
            run = f"{name}, turn {number}" if per_turn else name
            yield PastRun(run, origin, steps, name if per_turn else None, labels)


def _messages(items: Sequence[Any]) -> list[tuple[int, Message]]:
    """Each with its position."""
    found: list[tuple[int, Message]] = []
    for number, item in enumerate(items, 1):
        try:
            message = message_of(item)
        except BadMessage as error:
            raise BadMessage(f"message {number} {error}") from None
        if message is not None and message.continues and found and (last := found[-1][1]).role == "ai":
            last.requests += message.requests
            last.content = last.content or message.content
        elif message is not None:
            found.append((number, message))
    _check_answers(found)
    return found


def _check_answers(messages: list[tuple[int, Message]]) -> None:
    """Calls that are saved in a form that is not read must not pass for a conversation without calls."""
    asked, before = True, ""  # A trimmed history may begin with the answers to calls that it has lost.
    for number, message in messages:
        if message.role == "ai":
            asked = bool(message.requests) or (asked and before == "ai")
        elif message.role == "human" and before in ("", "system"):
            asked = False
        # OpenAI's older `function` message, which has a name and no id, needs no call.
        elif message.role == "tool" and not asked and (message.answers or not message.name):
            raise BadMessage(f"message {number} is a tool's answer, but no reply before it has `tool_calls`")
        before = message.role


def _turns(messages: list[tuple[int, Message]]) -> list[list[tuple[int, Message]]]:
    turns: list[list[tuple[int, Message]]] = [[]]
    replied = False
    for number, message in messages:
        if message.role == "human" and replied:
            turns.append([])
        replied = message.role == "ai" or (replied and message.role != "human")
        turns[-1].append((number, message))
    return turns


class _Prompt:
    """The conversation so far, as the next model call will be given it."""

    def __init__(self) -> None:
        self.size = 1
        self.fresh: list[dict[str, Any]] = []

    def add(self, data: dict[str, Any]) -> None:
        self.size += len(canonical_json(data) or b"") + 1
        self.fresh.append(data)


def _steps(messages: list[tuple[int, Message]], prompt: _Prompt) -> list[PastStep]:
    steps: list[PastStep] = []
    made: Counter[str] = Counter()
    waiting: list[tuple[Request, PastStep]] = []

    def add(step: PastStep, number: int) -> PastStep:
        made[step.name] += 1
        step.id, step.place = f"{step.name}#{made[step.name]}", f"message {number}"
        steps.append(step)
        return step

    for number, message in messages:
        data = message.as_data()
        if message.role == "ai":
            if prompt.fresh and prompt.fresh[-1]["role"] != "ai":  # Replies in a row are answered together.
                waiting.clear()
            add(_model_call(message, data, prompt), number)
            waiting += [(request, add(_tool_call(request), number)) for request in message.requests]
        elif message.role == "tool" and (step := _answered(waiting, message)) is not None:
            _conclude(step, message)
        prompt.add(data)
    return steps


def _model_call(message: Message, data: dict[str, Any], prompt: _Prompt) -> PastStep:
    step = PastStep("", "model", message.model or "model", args=prompt.fresh, result=data)
    step.input_size, step.provider, step.usage = prompt.size, message.provider, message.usage
    prompt.fresh = []
    return step


def _tool_call(request: Request) -> PastStep:
    if not isinstance(request.args, dict):  # No tool can be called with them.
        return PastStep("", "tool", request.name, "refused", text=request.args)
    given = to_payload(request.args)
    step = PastStep("", "tool", request.name, "cancelled", request.args)
    step.input_hash, step.input_size = None if given.opaque else given.hash, given.size
    return step


def _answered(waiting: list[tuple[Request, PastStep]], answer: Message) -> PastStep | None:
    """Ids repeat, so only the latest open calls are looked at, and the first that fits is taken."""
    fitting = next(
        (at for at, (each, _) in enumerate(waiting) if each.id == answer.answers is not None), None
    )
    if fitting is None:
        fitting = next((at for at, (each, _) in enumerate(waiting) if each.name == answer.name), 0)
    return waiting.pop(fitting)[1] if waiting else None


def _conclude(step: PastStep, answer: Message) -> None:
    if step.status == "refused":
        return
    content, step.unmarked = answer.content, answer.unmarked
    step.text = content if isinstance(content, str) else (canonical_json(content) or b"").decode()
    code = _governors_code(step.text)
    if code in _REFUSALS:
        step.status = "refused"
    elif code is not None:
        step.status, step.error = "failed", code
    else:
        given = to_payload(content)
        step.result, step.output_hash = content, None if given.opaque else given.hash
        step.status, step.error = ("failed", "EXECUTION_ERROR") if answer.failed else ("ok", None)


def _governors_code(text: str) -> str | None:
    """A governed agent's conversation holds Governor's answers in the place of results."""
    match maybe_parse_json(text) if text.startswith('{"status": "error", "code": ') else None:
        case {"code": str(code), "error_message": str()}:
            return code
    return None
