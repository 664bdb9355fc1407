"""Reads the calls in a reply, whether listed, nested or assigned to names. It is parsed, and never evaluated."""

import ast
import builtins
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import cast

from governor.errors import PlanError
from governor.plan_format.model import MAX_STEPS, TOO_LARGE, TOO_MANY_STEPS
from governor.planning.call_scope import CallLine, CallScope
from governor.planning.names import WAIT_FOR, by_python_name, python_name, unused_name
from governor.planning.reply_code import NO_CONTROL_FLOW, Unparsed, calls_any, statements_in
from governor.util.error_text import quoted

_MAX_NODES = 20_000
"""In one line, once its variables are filled in."""
_RESERVED = ("memory", "none", "null")
"""DOT reads an output with one of the last two names as no output."""
_MUTATING = {*dir(list), *dir(dict)} - {*dir(tuple), "copy", "get", "items", "keys", "values"}
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class CallReader(ast.NodeTransformer):
    """Gives each call a line and a name of its own, and replaces every other variable by its value."""

    def __init__(
        self, scope: CallScope, kept: Sequence[CallLine], has_run: Callable[[CallLine], bool]
    ) -> None:
        """A call that repeats one of the `kept` lines, or a step of an earlier plan that `has_run`, is that step."""
        self.lines: list[CallLine] = []
        self.deleted: set[str] = set()
        """The names in `del` statements."""
        self._scope, self._unrepeated, self._has_run = scope, list(kept), has_run
        self._taken = {*_RESERVED, *scope.inputs, *scope.produced, *(line.name for line in kept)}
        self._values: dict[str, ast.expr] = {}
        self._unnamed: dict[str, list[ast.expr]] = {}
        """By operation, the results of its calls that the reply gave no name."""
        self._listed: dict[str, ast.expr | None] = {}
        """By its text, each call that the list being read has once, and its result. Inside another, it is that one."""

    def read(self, reply: str) -> None:
        try:
            for statement in statements_in(reply, self._scope.operations):
                self._add(statement)
        except (RecursionError, ValueError):  # The second is for an integer with thousands of digits.
            raise PlanError("A line is too large, or nested too deeply. Write only plain calls.") from None

    def _add(self, statement: ast.stmt | Unparsed) -> None:
        match statement:
            case Unparsed(name, text):
                if not text.startswith("print(") or calls_any(text, self._scope.operations):
                    self._add_line(name, text)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self._assign(name, value)
            case ast.Expr(value) | ast.Return(ast.expr() as value):
                self._visit_whole(value)
            case ast.Delete(targets) if all(isinstance(each, ast.Name) for each in targets):
                self.deleted.update(map(ast.unparse, targets))
            case ast.AnnAssign(_, label, None) if any(map(self._is_step, ast.walk(label))):
                self._add_line(None, ast.unparse(statement))  # Such as `Otherwise: refund(3)`.
            case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Return() | ast.AnnAssign():
                pass
            case ast.Assign() | ast.AugAssign() | ast.Delete():
                raise _not_a_call(statement)
            case _:
                raise PlanError(NO_CONTROL_FLOW)

    def _assign(self, name: str, value: ast.expr) -> None:
        value = value.value if isinstance(value, ast.Await) else value
        if isinstance(value, ast.Call) and self._is_step(value):
            self._add_line(name, self._with_values(value))
        elif name in self._scope.inputs and ast.unparse(value) != name:
            raise PlanError(f"{quoted(name)} is an input, and has its value already. Do not assign to it.")
        else:  # What a plan cannot compute is rejected in the call that reads it.
            self._values[name] = self._bounded(self._visit_whole(value))

    def _visit_whole(self, value: ast.expr) -> ast.expr:
        counts = Counter(map(ast.unparse, value.elts if isinstance(value, ast.List) else ()))
        self._listed = {text: None for text, count in counts.items() if count == 1}
        value, self._listed = self.visit(value), {}
        return value

    def _is_step(self, node: ast.AST) -> bool:
        """Whether it is meant as the call of an operation, and not of a built-in function or a method."""
        match node:
            case ast.Call(ast.Name(name)):
                return name in self._scope.operations or not hasattr(builtins, name)
            case ast.Call(ast.Attribute(owner, method)):
                is_value = not isinstance(owner, ast.Name) or owner.id in {*self._values, *self._taken}
                return method in self._scope.operations or not is_value
        return False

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
        elif repeated := self._take_repeated(written, value):
            name = repeated.name
        else:
            finished = (each for each in self._scope.produced if self._has_run(CallLine.of(each, value)))
            name = next((each for each in finished if all(line.name != each for line in self.lines)), "")
            name = name or unused_name(written or python_name(ast.unparse(value.func))[:100], self._taken)
            self.lines.append(CallLine.of(name, value))
        self._taken.add(name)
        if written:
            self._values[written] = ast.Name(name)
        return ast.Name(name)

    def _needs_arguments(self, operation: str) -> bool:
        return operation in self._scope.signatures and bool(self._scope.signatures[operation].input.required)

    def _add_unnamed(self, call: ast.Call) -> ast.expr:
        results = self._unnamed.setdefault(operation := ast.unparse(call.func), [])
        results.append(result := self._add_line(None, call))
        if (numbered := f"{operation}_{len(results)}") not in {*self._scope.inputs, *self._scope.operations}:
            self._values.setdefault(numbered, result)
        return result

    def _take_repeated(self, written: str | None, call: ast.Call) -> CallLine | None:
        """The kept line that has the same arguments, or else the same name. Each is found only once."""
        new = CallLine.of("", call)
        same = [line for line in self._unrepeated if line.operation == new.operation]
        equal = (line for line in same if self._bound(line) == self._bound(new))
        named = (line for line in same if line.name == (written or new.operation))
        if found := next(equal, None) or next(named, None):
            self._unrepeated.remove(found)
        return found

    def _bound(self, line: CallLine) -> dict[str, str]:
        arguments = line.arguments(by_python_name(self._scope.signatures[line.operation].input.keys))
        return {name: ast.unparse(value) for name, value in arguments.items() if name != WAIT_FOR}

    def visit(self, node: ast.AST) -> ast.expr:
        if isinstance(node, ast.ListComp):
            # Only its rows are computed once, and outside its variable's scope.
            node.generators[0].iter = self.visit(node.generators[0].iter)
        if not isinstance(node, _CONDITIONAL):
            return cast(ast.expr, super().visit(node))
        if any(map(self._is_step, ast.walk(node))):
            raise PlanError(NO_CONTROL_FLOW)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._values or node.id in self._scope.inputs:
            return self._values.get(node.id, node)
        # After two calls, the operation's name could mean either. That is rejected, and the repair offers both.
        results = self._unnamed.get(node.id, [node])
        return results[0] if len(results) == 1 else ast.BoolOp(ast.Or(), list(results))

    def visit_Await(self, node: ast.Await) -> ast.expr:
        return self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node:
            case ast.Call(ast.Name(name), [], []) if name in self._unnamed and self._needs_arguments(name):
                return self.visit(node.func)  # It is no call that could be made, so it names the earlier one.
        if self._is_step(node):
            result = self._listed.get(text := ast.unparse(node)) or self._add_unnamed(self._with_values(node))
            if text in self._listed:
                self._listed[text] = result
            return result
        if isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATING:
            raise _not_a_call(node)
        return cast(ast.expr, self.generic_visit(node))


def _not_a_call(node: ast.AST) -> PlanError:
    return PlanError(
        f"{quoted(ast.unparse(node))} is not a call. Write only calls, as [function(parameter=value), ...]."
    )
