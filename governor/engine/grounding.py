"""Keeps the texts that arguments can be grounded in, and finds where a value came from."""

from collections.abc import Collection, Sequence
from typing import Any

from governor.adapter.calls import Passage
from governor.engine.attempt import Attempt
from governor.engine.state import TextOrigin
from governor.protocol.scalars import BUILT_IN_SOURCES
from governor.util.serialization import maybe_parse_json, to_jsonable
from governor.util.text_index import TextIndex, flatten_text, json_leaves, may_repeat

Scalar = str | int | float


def add_result(attempt: Attempt, data: Any) -> None:
    """The step's own good result."""
    text, call = flatten_text(data), attempt.call
    origin = TextOrigin(role="result", tool=call.name, run=attempt.run.id, step=attempt.id)
    if attempt.run.protocol.grounding_sources:
        origin["args"] = _repeated_in(text, call.args)
    attempt.invocation.add_grounding_text(text, origin)


def add_passage(attempt: Attempt, passage: Passage) -> None:
    """A message that the step was given."""
    invocation, role = attempt.invocation, passage.role
    callers = [each.call for each in attempt.ancestors if each.call.kind != "node"]
    # Inside a tool, the "user" is the model that called it.
    is_wanted = "prompt" in attempt.run.protocol.grounding_sources if role == "prompt" else not callers
    if passage.failed or not is_wanted:
        return
    match data := maybe_parse_json(passage.content):
        case {"status": "error", "code": str(), "error_message": str()} if role == "result":
            return  # Governor's own report. In OpenAI's format, a message has no status to say so.
    text = flatten_text(data)
    origins = invocation.thread.origins_of(text)
    if role == "result" and any("step" in each and each["tool"] == passage.tool for each in origins):
        return  # The step that returned it knew its arguments for certain.
    if role in ("inherited", "message"):
        known = {each["role"] for each in origins}
        role = "user" if "user" in known or (role == "inherited" and "message" not in known) else "message"
    origin = TextOrigin(role=role, tool=passage.tool)
    if attempt.run.protocol.grounding_sources and role in ("prompt", "result"):
        origin["args"] = _repeated_in(text, [passage.args, *(each.args for each in callers)])
    invocation.add_grounding_text(text, origin)


def is_grounded(attempt: Attempt, value: Scalar, sources: Collection[str] | None) -> bool:
    """Whether one of `sources` has the value. With `None`, any but the prompt will do."""

    def accept(origins: Sequence[TextOrigin]) -> bool:
        if sources is None:
            return not origins or any(each["role"] != "prompt" for each in origins)
        return any(_source_of(each) in sources and not _is_echo(each, value) for each in origins)

    # A user id is often given only as the first part of an address.
    return attempt.invocation.thread.find_origins(value, accept, as_mailbox=sources is None) is not None


def find_result(attempt: Attempt, value: Scalar) -> TextOrigin | None:
    """The first result that brought the value in."""

    def results(origins: Sequence[TextOrigin]) -> list[TextOrigin]:
        return [each for each in origins if each["role"] == "result" and not _is_echo(each, value)]

    origins = attempt.invocation.thread.find_origins(value, lambda each: bool(results(each)))
    return results(origins)[0] if origins else None


def _source_of(origin: TextOrigin) -> str | None:
    """Its name in a protocol. A tool that is named like a built-in source has none."""
    role, tool = origin["role"], origin.get("tool")
    if role in BUILT_IN_SOURCES:
        return role
    return None if tool in BUILT_IN_SOURCES else tool


def _is_echo(origin: TextOrigin, value: Scalar) -> bool:
    return TextIndex([origin.get("args", "")]).find(value) is not None


def _repeated_in(text: str, args: Any) -> str:
    """The arguments that `text` may repeat a part of. The others need not be stored."""
    leaves = map(str, json_leaves(to_jsonable(args), keys=True))
    return "\n".join(may_repeat(text, leaves))
