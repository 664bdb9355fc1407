"""Asks a model for rejected arguments alone, with a JSON Schema that admits only values of the right type."""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from governor.contracts.schema_view import SchemaView
from governor.errors import PlanError
from governor.planning.call_scope import CallLine, CallScope, names_in
from governor.planning.names import WAIT_FOR, by_python_name

MAX_QUESTIONS = 16
"""Each answer is a union, and Anthropic takes at most this many in a request."""
_MAX_CHOICES = 30
"""With a parameter's own `enum`, twice this for each question stays within OpenAI's 1,000 values."""
_MAX_CHOICE_LENGTH = 100
"""OpenAI takes 120,000 characters of names and values."""
_PATH = re.compile(r"""(\w++)(?:\.\w++|\[(?:-?\d++|'[^']*+'|"[^"]*+")\])*+""")
_DECLINED = re.compile(r"(?i)insufficient[_ ]?context")
_SCALARS = ("string", "integer", "number", "boolean")


@dataclass(frozen=True, slots=True)
class ArgumentQuestion:
    line: CallLine
    """Without the arguments that are in question."""
    parameter: str
    wanted: SchemaView
    choices: list[str]
    """The expressions that have the right type."""
    fixed: list[dict[str, Any]]
    """The schemas of the fixed values that it may have."""

    def schema(self) -> dict[str, Any]:
        choices = [{"type": "string", "enum": self.choices}] if self.choices else []
        return {"anyOf": [*choices, *self.fixed, {"type": "null"}]}

    def expression(self, answer: Any, names: Collection[str]) -> ast.expr | None:
        """`None` for no answer. Not every model is held to the schema, so it may name any part of `names`."""

        def source(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(source, value))}]"
            is_path = (
                isinstance(value, str)
                and (path := _PATH.fullmatch(value))
                and path[1] in names
                and value != path[1]
            )
            return str(value) if value in self.choices or is_path else repr(value)

        if isinstance(answer, str) and _DECLINED.search(answer):
            return None  # The schema leaves a model no other place to say so.
        try:
            node = ast.parse(source(answer), mode="eval").body
        except (SyntaxError, RecursionError):
            return None
        return None if answer is None or (isinstance(node, ast.Constant) and not self.fixed) else node


def answer_schema(questions: Mapping[str, ArgumentQuestion]) -> dict[str, Any]:
    """It keeps to what OpenAI's strict mode, Anthropic, Gemini and llama.cpp all support."""
    return {
        "title": "arguments",
        "description": "The value of each argument.",
        "type": "object",
        "properties": {key: each.schema() for key, each in questions.items()},
        "required": list(questions),
        "additionalProperties": False,
    }


def read_answers(reply: str, keys: Collection[str]) -> dict[str, Any] | None:
    """The JSON object that starts the reply or its code block, if it answers any of `keys`."""
    start = reply.find("{")
    try:
        answers = json.JSONDecoder().raw_decode(reply, start)[0] if start >= 0 else {}
    except (ValueError, RecursionError):
        return None
    return None if "(" in reply[:start] or answers.keys().isdisjoint(keys) else dict(answers)


def questions_about(
    line: CallLine, others: Sequence[CallLine], scope: CallScope, problems_of: Callable[[CallLine], set[str]]
) -> list[ArgumentQuestion] | None:
    """Empty if the whole line has to be written again, and `None` if no argument is at fault."""
    schema = scope.signatures[line.operation].input
    parameters = by_python_name(schema.keys)
    try:
        given, problems = line.arguments(parameters), problems_of(line)
    except PlanError:
        return []

    if len(given) > 2 * MAX_QUESTIONS:
        return []

    def without(names: Collection[str]) -> CallLine:
        return line.with_arguments({name: value for name, value in given.items() if name not in names})

    # An argument is at fault if a problem goes away with it.
    rejected = [name for name in given if problems - problems_of(without([name]))]
    absent = [name for name in parameters if name not in given]
    asked = [
        name
        for name in parameters
        if name in rejected or (name in absent and parameters[name] in schema.required)
    ]
    if any(name not in parameters for name in rejected):  # It may have been meant for another parameter.
        asked = [name for name in parameters if name in asked or name in absent] or list(parameters)
    if not (asked or rejected):
        return None
    values = [(text, kind) for text, kind in scope.values(others) if len(text) <= _MAX_CHOICE_LENGTH]
    kept = without([*rejected, *asked])
    questions = [
        _question(kept, name, schema.child(parameters[name]), given.get(name), values) for name in asked
    ]
    return [each for each in questions if each] if all(questions) and WAIT_FOR not in rejected else []


def _question(
    line: CallLine,
    name: str,
    wanted: SchemaView,
    written: ast.expr | None,
    values: list[tuple[str, SchemaView]],
) -> ArgumentQuestion | None:
    read = names_in(written) if written else set()
    linked = [(text, kind) for text, kind in values if text.replace("[", ".").partition(".")[0] in read]
    if line.name in read:  # It was meant for the result of another line.
        linked = values
    if linked and not isinstance(written, ast.Name | ast.Attribute | ast.Subscript):
        return None  # Such as `order.total * 0.1`, for which no choice means the same.
    fitting = [text for text, kind in linked if wanted.accepts_any(kind.types)]
    if "string" in wanted.types:
        fitting = fitting or [f"str({text})" for text, kind in linked if not kind.keys]
    if fitting:  # With a fixed value allowed too, a small model makes one up in place of the link.
        return ArgumentQuestion(line, name, wanted, fitting[:_MAX_CHOICES], [])
    fitting = [text for text, kind in values if wanted.accepts_any(kind.types)]
    fixed = _fixed_schemas(wanted)
    return ArgumentQuestion(line, name, wanted, fitting[:_MAX_CHOICES], fixed) if fixed else None


def _fixed_schemas(wanted: SchemaView) -> list[dict[str, Any]]:
    """Empty for a type that needs more than scalars and lists of them."""
    enum = next(iter(wanted.get_all("enum")), ())
    if 0 < len(enum) <= _MAX_CHOICES and all(
        isinstance(e, str) and len(e) <= _MAX_CHOICE_LENGTH for e in enum
    ):
        return [{"type": "string", "enum": list(enum)}]
    schemas: list[dict[str, Any]] = []
    for kind in wanted.types or _SCALARS:
        if kind in _SCALARS:
            schemas.append({"type": kind})
        elif kind == "array" and (items := wanted.child("0").types or ("string",))[0] in _SCALARS:
            schemas.append({"type": "array", "items": {"type": items[0]}})
        elif kind != "null":
            return []
    return schemas
