"""The planner's prompts. The parts that change least come first, so that a provider can cache them.

A replay finds a recorded model call by the hash of its prompt, so rewording a prompt invalidates recordings.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from governor.contracts.schema_view import SchemaView
from governor.errors import PlanError
from governor.plan_format.binding import Signature
from governor.util.error_text import shorten
from governor.util.serialization import fields_as_dict

Message = tuple[str, str]

_MAX_LISTED = 12
"""The limit on keys, choices or problems in one list."""
_TYPES = ((bool, "boolean"), (int, "integer"), (float, "number"), (str, "string"), (type(None), "null"))
_SYSTEM_PROMPT = """You write a plan as a Graphviz DOT graph. Each node is one call of one listed operation.
Most requests need only a few of the operations. Write the arrows first, then each node once.
Name a node after its operation, with a number added if that is used again.
A label has the operation's name, then `input:`, then `output:` with one new name for the result.
An input is {name} for a listed input, the output of an earlier step, or a part of that as output.key.
Inputs go to the parameters of the same name, and a single input to a single parameter.
Anything else goes in args: JSON in which "$name" or "$name.key" stands for an input or an output.
If the operations and inputs cannot answer the request, reply [ERROR] insufficient_context and what is missing."""
_LIBRARY_OPERATIONS = """Operations:
opening_hours(branch: string) -> string: When a branch is open.
find_book(title: string) -> {isbn: string, author: string}: Finds a book.
renew(loan: integer) -> string: Renews a loan.
copies(isbn: string, branch: string) -> integer: Counts a book's copies.
notify(reader: string, text: string) -> string: Sends a message.
"""
_GARAGE_OPERATIONS = """Operations:
book_service(plate: string, day: string) -> string: Books a service.
find_car(plate: string) -> {model: string, owner: string}: Finds a car.
stock(part: string) -> integer: How many of a part there are.
recalls(model: string) -> [string]: The recalls of a model.
order_part(part: string) -> string: Orders a part.
"""
_EXAMPLES = [
    (
        _LIBRARY_OPERATIONS,
        "{title}: string, {reader}: string",
        "Tell the reader how many copies of the book are in Leeds.",
        r"""digraph G {
find_book -> copies -> notify;
find_book [label="find_book\ninput: {title}\noutput: book"];
copies [label="copies\ninput: book.isbn\noutput: count", args="{\"branch\": \"Leeds\"}"];
notify [label="notify\ninput: {reader}, count\noutput: sent", args="{\"text\": \"Copies: $count\"}"];
}""",
    ),
    (
        _LIBRARY_OPERATIONS,
        "none",
        "When is the York branch open?",
        r"""digraph G {
opening_hours;
opening_hours [label="opening_hours\noutput: hours", args="{\"branch\": \"York\"}"];
}""",
    ),
    (
        _GARAGE_OPERATIONS,
        "{plate}: string",
        "Has this car been recalled?",
        r"""digraph G {
find_car -> recalls;
find_car [label="find_car\ninput: {plate}\noutput: car"];
recalls [label="recalls\ninput: car.model\noutput: found"];
}""",
    ),
]
"""Each leaves most of its operations unused. Otherwise a small model calls every operation that it sees."""


def planning_messages(
    request: str, signatures: Mapping[str, Signature], inputs: Mapping[str, str], *, notes: Sequence[str] = ()
) -> list[Message]:
    """Build the planning prompt. `inputs` maps label names to outlines: the model sees no values."""
    operations = "\n".join(_format_operation(name, signature) for name, signature in signatures.items())
    listed = ", ".join(f"{name}: {kind}" if kind else name for name, kind in inputs.items()) or "none"
    messages = [("system", _SYSTEM_PROMPT)]
    for *example, plan in _EXAMPLES:
        messages += [_user_message(*example), ("assistant", plan)]
    return [*messages, _user_message(f"Operations:\n{operations}\n", "\n".join([listed, *notes]), request)]


def _user_message(operations: str, inputs: str, request: str) -> Message:
    return "user", f"{operations}\nInputs: {inputs}\nRequest: {request}"


def repair_messages(reply: str, error: PlanError) -> list[Message]:
    problems = "\n".join(f"- {problem}" for problem in error.problems[:_MAX_LISTED])
    request = f"That plan was rejected:\n{problems}\nWrite the whole plan again, with these mended."
    return [("assistant", reply.strip() or "(nothing)"), ("user", request)]


def missing_context(reply: str) -> str | None:
    """Return the model's reason if it declined. In a reply with a graph, the marker must start a line."""
    answer = reply.rpartition("</think>")[2]
    start = r"^[ \t/*`>#-]*+(?:\[START_GRAPH\][ \t]*+)?" if "label" in answer else ""
    found = re.search(rf"(?im){start}\[ERROR\][\s:*`]*+insufficient[_ ]context", answer)
    if found is None:
        return None
    reason = re.sub(r"\[END_GRAPH\]|```", "", answer[found.end() :])
    return shorten(" ".join(reason.split()).strip(" :-.,*`/"), 300)


def describe_value(value: Any, depth: int = 2) -> str:
    """Describe a value's type and keys, without its content."""
    value = fields_as_dict(value)
    if isinstance(value, Mapping) and depth:
        parts = (f"{shorten(str(key), 40)}: {describe_value(item, depth - 1)}" for key, item in value.items())
        return f"{{{_join_truncated(parts)}}}"
    if isinstance(value, list | tuple):
        return f"[{describe_value(value[0], depth - 1)}]" if value and depth else "array"
    named = (name for kind, name in (*_TYPES, (Mapping, "object")) if isinstance(value, kind))
    return next(named, type(value).__name__)


def _format_operation(name: str, signature: Signature) -> str:
    parameters = ", ".join(_format_fields(signature.input, 2))
    returns = _format_type(signature.output, 2)
    summary = shorten(" ".join(signature.description.strip().split("\n\n")[0].split()), 1000)
    return f"{name}({parameters}){f' -> {returns}' if returns else ''}{f': {summary}' if summary != name else ''}"


def _format_fields(schema: SchemaView, depth: int) -> Iterable[str]:
    for key in schema.keys:
        part = schema.child(key)
        kind, descriptions = _format_type(part, depth), part.get_all("description")[:1]
        note = "".join(f" ({shorten(' '.join(str(text).split()), 200)})" for text in descriptions)
        yield f"{key}{'' if key in schema.required else '?'}{f': {kind}' if kind else ''}{note}"


def _format_type(schema: SchemaView, depth: int) -> str:
    enums = schema.get_all("enum")
    if enums and isinstance(choices := enums[0], list) and choices:
        return _join_truncated((json.dumps(each, ensure_ascii=False, default=str) for each in choices), " | ")
    if schema.keys and depth:
        return f"{{{', '.join(_format_fields(schema, depth - 1))}}}"
    if "array" in schema.types and depth and (items := _format_type(schema.child("0"), depth - 1)):
        return f"[{items}]"
    return " | ".join(name for name in schema.types if name != "null")


def _join_truncated(parts: Iterable[str], separator: str = ", ") -> str:
    first = list(islice(parts, _MAX_LISTED + 1))
    return separator.join(first[:_MAX_LISTED] + ["..."] * (len(first) > _MAX_LISTED))
