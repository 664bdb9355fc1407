"""Turns call lines into a plan, with arrows that follow the data."""

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from governor.contracts.schema_view import SchemaView
from governor.errors import PlanError, PlanProblem
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.paths import EVERY, KeyPath
from governor.plan_format.references import InterpolatedString, Reference, format_template, references_in
from governor.planning.call_scope import CallLine, CallScope
from governor.planning.names import WAIT_FOR, by_python_name
from governor.util.error_text import quoted

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_NOT_A_CALL = "This is not a call. Write it as name = operation(parameter=value)."


def plan_of(lines: Sequence[CallLine], scope: CallScope) -> Plan:
    """A line that can be read only in part is a step with problems."""
    builder = _StepBuilder(scope, {line.name: line for line in lines})
    return Plan(tuple(map(builder.step, lines)), tuple(builder.problems))


class _StepBuilder:
    def __init__(self, scope: CallScope, lines: Mapping[str, CallLine]) -> None:
        self.scope, self.lines = scope, lines
        self.problems: list[PlanProblem] = []

    def step(self, line: CallLine) -> PlanStep:
        try:
            if (signature := self.scope.signatures.get(line.operation)) is None:
                raise PlanError(
                    f"There is no operation {quoted(line.operation)}." if line.call else _NOT_A_CALL
                )
            parameters = by_python_name(signature.input.keys)
            written = line.arguments(parameters)
        except PlanError as error:
            self.problems.append(PlanProblem(str(error), line.name))
            return PlanStep(line.name, "", output=line.name)
        args, waits = {}, list[Reference]()
        for alias, node in written.items():
            wanted = signature.input.child(name := parameters.get(alias, alias))
            try:
                value = self.results(node) if alias == WAIT_FOR else self.value(node)
            except PlanError as error:
                self.problems.append(PlanProblem(f"In the argument {quoted(alias)}: {error}", line.name))
                continue
            if alias == WAIT_FOR:
                waits += value
            elif value is not None or wanted.accepts_any(["null"]):  # Else `None` omits it.
                args[name] = self.converted(value, wanted)
        reads = tuple(dict.fromkeys(replace(each, path=()) for each in references_in(args)))
        after = sorted(
            {each.name for each in (*reads, *waits) if each.source == "output"} & self.lines.keys()
        )
        operation = self.scope.operations[line.operation]
        return PlanStep(line.name, operation, reads, line.name, format_template(args) or None, tuple(after))

    def results(self, node: ast.expr) -> list[Reference]:
        values = value if isinstance(value := self.value(node), list) else [value]
        if not all(isinstance(each, Reference) and each.source == "output" for each in values):
            raise PlanError("It takes the name of an earlier result.")
        return values

    def converted(self, value: Any, wanted: SchemaView) -> Any:
        """Where its type is wrong, a result with one field stands for that field, and a number for its text."""
        is_result = isinstance(value, Reference) and value.source == "output" and value.name in self.lines
        if not is_result or EVERY in value.path:
            return value
        given = self.scope.output_of(self.lines[value.name])
        for key in value.path:
            given = given.child(key)
        if not wanted.accepts_any(given.types) and len(given.keys) == 1:
            value, given = replace(value, path=(*value.path, *given.keys)), given.child(given.keys[0])
        is_number = {"integer", "number"}.issuperset(given.types)
        as_text = not wanted.accepts_any(given.types) and is_number and "string" in wanted.types
        return InterpolatedString((value,)) if as_text else value

    def value(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(str() | int() | None as value):
                return value
            case ast.Constant(float() as value) if math.isfinite(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float()) as number):
                return -self.value(number)
            case ast.List(items) | ast.Tuple(items):
                return list(map(self.value, items))
            case ast.Dict(keys, values):
                return {self.key(key): self.value(item) for key, item in zip(keys, values, strict=True)}
            case ast.JoinedStr(parts) | ast.Call(ast.Name("str"), [_] as parts, []):
                return InterpolatedString(tuple(piece for part in parts for piece in self.text_parts(part)))
            case ast.BinOp(left, ast.Add(), right):
                sides = self.value(left), self.value(right)
                if any(isinstance(side, str | InterpolatedString) for side in sides):
                    return InterpolatedString(tuple(part for side in sides for part in _as_parts(side, node)))
            case ast.Name(name) if name in _JSON_CONSTANTS and name not in {*self.scope.inputs, *self.lines}:
                return _JSON_CONSTANTS[name]
            case ast.ListComp(item, [ast.comprehension(ast.Name(row), rows, [])]):
                whole, (name, path) = self.reference(rows), _split_path(item)
                if name == row:
                    return replace(whole, path=(*whole.path, EVERY, *path))
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self.reference(node)
        raise _not_a_value(node)

    def key(self, node: ast.expr | None) -> str:
        match node:
            case ast.Constant(str() | int() as key):
                return str(key)
            case ast.Name(key) if key not in {*self.scope.inputs, *self.scope.produced, *self.lines}:
                return key  # as JavaScript writes it
        raise PlanError("The keys of an object are fixed text.")

    def text_parts(self, node: ast.expr) -> Sequence[str | Reference]:
        if isinstance(node, ast.FormattedValue):
            if node.format_spec or node.conversion not in (-1, ord("s")):
                raise PlanError("A plan cannot format a value. Write only its name in the braces.")
            node = node.value
        return _as_parts(self.value(node), node)

    def reference(self, node: ast.expr) -> Reference:
        name, path = _split_path(node)
        if name in self.lines or name in self.scope.produced:
            return Reference(name, path, "output")
        if name == "memory" and path and isinstance(path[0], str):
            return Reference(path[0], path[1:], "memory")
        if name in self.scope.inputs:
            return Reference(self.scope.inputs[name], path, "input")
        raise PlanError(f"Nothing gives {quoted(name)}.")


def _as_parts(value: Any, node: ast.expr) -> Sequence[str | Reference]:
    if isinstance(value, InterpolatedString):
        return value.parts
    if isinstance(value, Reference | str | int | float):
        return [value if isinstance(value, Reference) else str(value)]
    raise _not_a_value(node)


def _split_path(node: ast.expr) -> tuple[str, KeyPath]:
    match node:
        case ast.Name(name):
            return name, ()
        case ast.Attribute(parent, key) | ast.Subscript(parent, ast.Constant(str() | int() as key)):
            name, path = _split_path(parent)
            return name, (*path, str(key))
        case ast.Subscript(parent, ast.UnaryOp(ast.USub(), ast.Constant(int() as index))):
            name, path = _split_path(parent)
            return name, (*path, str(-index))
    raise _not_a_value(node)


def _not_a_value(node: ast.expr | None) -> PlanError:
    text = ast.unparse(node) if node else ""
    return PlanError(f"A plan cannot compute {quoted(text)}. Pass a fixed value, a name or a part of one.")
