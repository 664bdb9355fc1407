"""Reads a reply such as `car = find_car(plate=plate)` as one call a line. It is parsed, and never evaluated."""

import ast
import builtins
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self, cast

from governor.errors import PlanError
from governor.plan_format.model import MAX_STEPS, TOO_LARGE, TOO_MANY_STEPS
from governor.planning.names import python_name, unused_name
from governor.planning.reply_code import NO_CONTROL_FLOW, Unparsed, statements_in
from governor.util.error_text import quoted

_MAX_NODES = 20_000
"""In one line, once its variables are filled in."""
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True, slots=True)
class CallLine:
    name: str
    text: str
    call: ast.Call | None = None
    """`None` if the line is not a call."""

    @classmethod
    def of(cls, name: str, call: ast.Call) -> Self:
        return cls(name, f"{name} = {ast.unparse(call)}", call)

    @property
    def operation(self) -> str:
        return ast.unparse(self.call.func) if self.call else ""

    def arguments(self, parameters: Collection[str]) -> dict[str, ast.expr]:
        """By name, also those that were given by position."""
        assert self.call is not None
        names = [*parameters, *(f"argument_{n + 1}" for n in range(len(parameters), len(self.call.args)))]
        found = dict(zip(names, self.call.args, strict=False))
        for each in self.call.keywords:
            if each.arg is None:
                raise PlanError("A plan cannot unpack arguments. Name each one.")
            if each.arg in found:
                raise PlanError(f"The argument {quoted(each.arg)} is given twice.")
            found[each.arg] = each.value
        return found

    def with_arguments(self, arguments: Mapping[str, ast.expr]) -> Self:
        assert self.call is not None
        keywords = [ast.keyword(name, value) for name, value in arguments.items()]
        return self.of(self.name, ast.Call(self.call.func, [], keywords))


class CallReader(ast.NodeTransformer):
    """Gives each call a line and a name of its own, and replaces every other variable by its value."""

    def __init__(
        self, operations: Collection[str], inputs: Collection[str], kept: Sequence[CallLine]
    ) -> None:
        """`kept` are the lines of an earlier reply that passed. A line that repeats one of them is left out."""
        self.lines: list[CallLine] = []
        self.deleted: set[str] = set()
        """The names in `del` statements."""
        self._operations, self._inputs, self._kept = operations, inputs, kept
        self._taken = {"memory", *inputs, *(line.name for line in kept)}
        self._values: dict[str, ast.expr] = {}

    def read(self, reply: str) -> None:
        try:
            for statement in statements_in(reply):
                self._add(statement)
        except RecursionError:
            raise PlanError("A line is nested too deeply. Write one call a line.") from None

    def _add(self, statement: ast.stmt | Unparsed) -> None:
        match statement:
            case Unparsed(name, text):
                if not text.startswith("print(") or any(f"{each}(" in text for each in self._operations):
                    self._add_line(name, text)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self._assign(name, value)
            case ast.Expr(ast.Call(ast.Attribute()) as call):  # A method might change a value.
                self._add_line(None, self._with_values(call))
            case ast.Expr(value) | ast.Return(ast.expr() as value):
                self.visit(value)
            case ast.Delete(targets):
                self.deleted.update(map(ast.unparse, targets))
            case ast.Assign() | ast.AugAssign():
                self._add_line(None, ast.unparse(statement))
            case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Return() | ast.AnnAssign():
                pass
            case _:
                raise PlanError(NO_CONTROL_FLOW)

    def _assign(self, name: str, value: ast.expr) -> None:
        value = value.value if isinstance(value, ast.Await) else value
        if isinstance(value, ast.Call) and self._is_step(value):
            self._add_line(name, self._with_values(value))
        elif name in self._inputs and ast.unparse(value) != name:
            raise PlanError(f"{quoted(name)} is an input, and has its value already. Do not assign to it.")
        else:  # What a plan cannot compute is rejected in the call that reads it.
            self._values[name] = self._bounded(self.visit(value))

    def _is_step(self, node: ast.AST) -> bool:
        """Whether it is meant as the call of an operation, and not of a built-in function or a value's method."""
        if not isinstance(node, ast.Call):
            return False
        name = ast.unparse(node.func)
        root, is_method, _ = name.replace("[", ".").partition(".")
        is_value = is_method and (root in self._values or root in self._taken or not root.isidentifier())
        return name in self._operations or not (is_value or hasattr(builtins, name))

    def _with_values(self, call: ast.Call) -> ast.Call:
        args = list(map(self.visit, call.args))
        filled = ast.Call(call.func, args, [ast.keyword(e.arg, self.visit(e.value)) for e in call.keywords])
        self._bounded(filled)
        return filled

    def _bounded(self, value: ast.expr) -> ast.expr:
        if next(islice(ast.walk(value), _MAX_NODES, None), None):
            raise PlanError(TOO_LARGE)
        return value

    def _add_line(self, written: str | None, value: ast.Call | str) -> ast.Name:
        if len(self.lines) == MAX_STEPS:
            raise PlanError(TOO_MANY_STEPS)
        if isinstance(value, str):
            name = unused_name(written or "line", self._taken)
            self.lines.append(CallLine(name, f"{name} = {value}"))
        elif repeated := next((line for line in self._kept if _repeats(line, written, value)), None):
            name = repeated.name
        else:
            name = unused_name(written or f"{python_name(ast.unparse(value.func))[:60]}_result", self._taken)
            self.lines.append(CallLine.of(name, value))
        self._taken.add(name)
        if written:
            self._values[written] = ast.Name(name)
        return ast.Name(name)

    def visit(self, node: ast.AST) -> ast.expr:
        is_conditional = isinstance(node, _CONDITIONAL)
        if isinstance(
            node, ast.ListComp
        ):  # Only its rows are computed once, and outside its variable's scope.
            node.generators[0].iter = self.visit(node.generators[0].iter)
        if is_conditional and any(map(self._is_step, ast.walk(node))):
            raise PlanError(NO_CONTROL_FLOW)
        return cast(ast.expr, node if is_conditional else super().visit(node))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._values.get(node.id, node)

    def visit_Await(self, node: ast.Await) -> ast.expr:
        return self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if self._is_step(node):
            return self._add_line(None, self._with_values(node))
        return cast(ast.expr, self.generic_visit(node))


def _repeats(line: CallLine, written: str | None, call: ast.Call) -> bool:
    is_same_step = line.name == written and line.operation == ast.unparse(call.func)
    return is_same_step or line.text == CallLine.of(line.name, call).text
