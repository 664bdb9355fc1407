"""A model's plan as one named call a line, and the names that such lines can use."""

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from governor.contracts.schema_view import ANY_VALUE, SchemaView
from governor.errors import PlanError
from governor.plan_format.binding import Signature
from governor.planning.names import by_python_name, python_name
from governor.planning.signatures import MAX_LISTED
from governor.util.error_text import quoted


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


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

    @property
    def names_read(self) -> set[str]:
        parts = (*self.call.args, *self.call.keywords) if self.call else ()
        return {name for part in parts for name in names_in(part)}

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


class CallScope:
    """The operations and values that the lines of one request can name."""

    def __init__(
        self, signatures: Mapping[str, Signature], inputs: Collection[str], produced: Collection[str]
    ) -> None:
        """`produced` are the outputs of an earlier plan."""
        self.operations = by_python_name(signatures)
        self.inputs = by_python_name(filter(str.isidentifier, inputs))
        self.signatures = {alias: signatures[name] for alias, name in self.operations.items()}
        self.produced = produced

    def output_of(self, line: CallLine) -> SchemaView:
        return signature.output if (signature := self.signatures.get(line.operation)) else ANY_VALUE

    def values(self, lines: Sequence[CallLine]) -> Iterator[tuple[str, SchemaView]]:
        """The expressions for the results of these lines, and for the inputs."""
        for line in lines:
            output = self.output_of(line)
            for key in output.keys[:MAX_LISTED]:
                yield line.name + (f".{key}" if python_name(key) == key else f"[{key!r}]"), output.child(key)
            yield line.name, output
        yield from ((name, ANY_VALUE) for name in (*self.inputs, *self.produced))
