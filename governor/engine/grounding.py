"""Keeps the texts that arguments can be grounded in, and finds where a value came from."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from governor.adapter.calls import Passage
from governor.engine.attempt import Attempt
from governor.engine.echoes import is_echo, may_be_echoed
from governor.engine.invocation import Invocation
from governor.engine.state import TextOrigin
from governor.protocol.scalars import BUILT_IN_SOURCES
from governor.util.serialization import maybe_parse_json, to_jsonable
from governor.util.text_index import flatten_text, json_leaves
from governor.util.whole_values import is_only_fragment, occurs_whole

Scalar = str | int | float


def add_result(attempt: Attempt, data: Any) -> None:
    """The step's own good result."""
    text, call = flatten_text(data), attempt.call
    origin = TextOrigin(role="result", tool=call.name, run=attempt.run.id, step=attempt.id)
    if attempt.run.protocol.grounding_sources:
        origin["args"] = _repeated_in(text, [call.args, call.sent_args])
    attempt.invocation.add_grounding_text(text, origin)


def add_passage(attempt: Attempt, passage: Passage) -> None:
    """A message that the step was given."""
    invocation, role = attempt.invocation, passage.role
    if role == "edit":
        # The answer to a question of Governor's own is compared with what that showed, which may be parsed.
        if all(passage.content != each["args"] for each in list(attempt.run.stored.questions.values())):
            add_edit(invocation, passage.args, passage.content)
        return
    callers = [each.call for each in attempt.ancestors if each.call.kind != "node"]
    # Inside a tool, the "user" is the model that called it.
    is_wanted = "prompt" in attempt.run.protocol.grounding_sources if role == "prompt" else not callers
    if passage.failed or not is_wanted:
        return
    if passage.tool in invocation.runtime.functions and attempt.run.lineage.gave_no_result(passage.call_id):
        return  # It is the framework's report of an error, which may quote the arguments.
    data = maybe_parse_json(passage.content)
    match maybe_parse_json(data):  # A loop may have encoded a report that was JSON text already.
        case {"status": "error", "code": str(), "error_message": str()} if role == "result":
            return  # Governor's own report. In OpenAI's format, a message has no status to say so.
    text = flatten_text(data)
    if role == "inherited" and attempt.run.lineage.open_calls.has_argument(passage.content):
        role = "message"  # A model wrote it, for a subagent whose tool has no step.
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


def add_edit(invocation: Invocation, before: Sequence[Any], edited: Any) -> None:
    """A person's edit of one of the argument sets in `before`. Only what they changed is the user's."""
    invocation.add_grounding_text(flatten_text(edited), TextOrigin(role="message", tool=None))
    for value, replaced in _changes(to_jsonable(before), to_jsonable(edited)):
        origin = TextOrigin(role="user", tool=None, args=flatten_text(replaced))
        invocation.add_grounding_text(str(value), origin)


def _changes(before: list[Any], new: Any) -> Iterator[tuple[Scalar, list[Any]]]:
    """Each string, number or key that is new in its place, with the values that were there."""
    if isinstance(new, dict):
        objects = [each for each in before if isinstance(each, dict)]
        for key, item in new.items():
            if not (was := [each[key] for each in objects if key in each]):
                yield key, []
                # It may only have been renamed.
                was = [value for each in objects for name, value in each.items() if name not in new]
            yield from _changes(was + [each for each in before if not isinstance(each, dict)], item)
    elif isinstance(new, list):
        items = [item for each in before for item in (each if isinstance(each, list) else [each])]
        for item in new:  # It may have moved.
            yield from _changes(items, item)
    else:
        known = set(map(str, json_leaves(before)))
        yield from (
            (value, before) for value in json_leaves(new) if value not in before and str(value) not in known
        )


def is_grounded(attempt: Attempt, value: Scalar, sources: Collection[str] | None) -> bool:
    """Whether one of `sources` has the whole value. With `None`, any but the prompt will do, and it may be a part."""
    thread = attempt.invocation.thread
    if sources is None:

        def accept(text: str, origins: Sequence[TextOrigin]) -> bool:
            is_prompt = origins and all(each["role"] == "prompt" for each in origins)
            return not (is_prompt or is_only_fragment(value, text))

        return thread.find_origins(value, accept) is not None
    echoed: list[str] = []

    def has(wanted: Scalar) -> bool:
        def accept(text: str, origins: Sequence[TextOrigin]) -> bool:
            allowed = [each for each in origins if _source_of(each) in sources]
            if not (allowed and occurs_whole(wanted, text)):
                return False
            echoed.extend(each.get("args", "") for each in allowed if each["role"] == "result")
            return not all(_is_echo(each, wanted, text) for each in allowed)

        return thread.find_origins(wanted, accept) is not None

    # A source may normalise an argument that is itself grounded.
    return has(value) or any(has(arg) for arg in set("\n".join(echoed).splitlines()) if is_echo(value, arg))


def find_result(attempt: Attempt, value: Scalar) -> TextOrigin | None:
    """The first result that brought the value in."""
    found: list[TextOrigin] = []

    def accept(text: str, origins: Sequence[TextOrigin]) -> bool:
        results = [each for each in origins if each["role"] == "result"]
        if results and occurs_whole(value, text):
            found.extend(each for each in results if not _is_echo(each, value, text))
        return bool(found)

    attempt.invocation.thread.find_origins(value, accept)
    return found[0] if found else None


def _source_of(origin: TextOrigin) -> str | None:
    """Its name in a protocol. A tool that is named like a built-in source has none."""
    role, tool = origin["role"], origin.get("tool")
    if role in BUILT_IN_SOURCES:
        return role
    return None if tool in BUILT_IN_SOURCES else tool


def _is_echo(origin: TextOrigin, value: Scalar, text: str) -> bool:
    args = origin.get("args", "")
    if origin["role"] == "user":  # All of a value that a person changed is theirs, but not each part of it.
        return str(value) != text and occurs_whole(value, args)
    return is_echo(value, args)


def _repeated_in(text: str, args: Any) -> str:
    """The arguments that `text` may repeat a part of. The others need not be stored."""
    data = to_jsonable(args)
    # The values come first and together, since a tool may join them.
    leaves = dict.fromkeys(map(str, (*json_leaves(data), *json_leaves(data, keys=True))))
    return "\n".join(may_be_echoed(text, leaves))
