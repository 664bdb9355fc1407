"""From the tree to the model.

pydantic reads the single values. The sections are put together here, so that a protocol with a bad value
still gives a model, on which the other checks can run in the same pass.
"""

import math
import re
from decimal import Decimal
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from governor.protocol.base import Section
from governor.protocol.diagnostics import KeyPath, Problems
from governor.protocol.model import Protocol
from governor.protocol.scalars import Verbatim
from governor.protocol.tree import Node, Numeral, repeated
from governor.util.messages import did_you_mean, nearest, quoted

_ABSENT: Any = object()


def build(root: Node, problems: Problems) -> Protocol:
    protocol: Protocol = _Builder(problems).section(Protocol, root, ())
    return protocol


class _Builder:
    def __init__(self, problems: Problems) -> None:
        self.problems = problems

    def read(self, kind: Any, node: Node, path: KeyPath) -> Any:
        if self.problems.full:
            raise self.problems.error()
        self.problems.lines[path] = node.line
        if node.faulty:
            self.problems.skip(path)
            return _ABSENT
        if Verbatim in getattr(kind, "__metadata__", ()):
            return self.data(node, path)
        if _is_empty(node):
            return _ABSENT
        if _is_section(kind):
            return self.section(kind, node, path)
        if get_origin(kind) is dict:
            return self.table(*get_args(kind), node=node, path=path)
        if get_origin(kind) is tuple:
            return self.items(get_args(kind)[0], node, path)
        return self.single(kind, _bare(node), path)

    def single(self, kind: Any, value: object, path: KeyPath, line: int = 0) -> Any:
        try:
            return _adapter(kind).validate_python(value)
        except ValidationError as error:
            for fault in error.errors():
                cause = fault.get("ctx", {}).get("error")
                message = str(cause) if cause else ": ".join(map(str, (*fault["loc"], f"{fault['msg']}.")))
                self.problems.unreadable(path, message, line)
            return _ABSENT

    def members(self, node: Node, path: KeyPath, example: str) -> dict[str, Node]:
        if isinstance(node.value, dict):
            return node.value
        if not _is_empty(node):
            found = "a list" if isinstance(node.value, list) else quoted(node.value)
            mend = f"Write lines like `{example}: ...`, with a space after the colon and no dash."
            self.problems.unreadable(path, f"Expected a mapping of keys, not {found}. {mend}", node.line)
        return {}

    def section(self, model: type[Section], node: Node, path: KeyPath) -> Any:
        keys = _keys(model)
        seen: dict[str, Node] = {}
        values: dict[str, Any] = {}
        for written, child in self.members(node, path, next(iter(keys))).items():
            name = written.lower()
            if name not in keys:
                self.unknown(written, child, model, path)
                continue
            attribute, kind = keys[name]
            if attribute in seen and not _is_empty(child):
                spelling = f" It is another spelling of `{attribute}`." if name in model.spellings else ""
                self.problems.add((*path, written), repeated(seen[attribute].line) + spelling, child.line)
            elif (value := self.read(kind, child, (*path, name))) is not _ABSENT:
                seen[attribute], values[attribute] = child, value
        for attribute, field in model.model_fields.items():
            if field.is_required() and attribute not in values:
                values[attribute], place = None, (*path, field.alias or attribute)
                if self.problems.was_read(place):
                    self.problems.unreadable(place, f"This key is needed. Add it: {field.description}")
        return model.model_construct(**values)

    def unknown(self, name: str, node: Node, model: type[Section], path: KeyPath) -> None:
        if self.problems.full:
            raise self.problems.error()
        keys = _keys(model)
        homes = [key for key, (_, kind) in keys.items() if _is_section(kind) and name in _keys(kind)]
        if homes:
            mend = f"It belongs under {' or '.join(map(quoted, homes))}."
        elif re.search(r":\S", name):
            mend = "Put a space after the colon."
        else:
            mend = did_you_mean(name, keys)
            if meant := nearest(name, keys):
                self.problems.skip((*path, meant))
        self.problems.add((*path, name), f"Unknown key. {mend}", node.line)

    def table(self, name_kind: Any, kind: Any, *, node: Node, path: KeyPath) -> dict[str, Any]:
        lines: dict[str, int] = {}
        table: dict[str, Any] = {}
        for written, child in self.members(node, path, "name").items():
            name = self.single(name_kind, written, (*path, written), child.line)
            if name is _ABSENT:
                continue
            if name in lines:
                self.problems.add((*path, written), repeated(lines[name]), child.line)
            lines[name] = child.line
            # A name alone lists a tool or a state.
            if _is_empty(child) and _is_section(kind) and not _has_required(kind):
                child = Node({}, child.line)
            if (value := self.read(kind, child, (*path, name))) is not _ABSENT:
                table[name] = value
        return table

    def items(self, kind: Any, node: Node, path: KeyPath) -> Any:
        if _is_section(kind) and not isinstance(node.value, list):
            self.problems.unreadable(path, "Expected a list. Start each item with `- `.")
            return _ABSENT
        children = node.value if isinstance(node.value, list) else [node]
        children = [child for child in children if not _is_empty(child)]
        if node.value and not children:
            return _ABSENT
        items = [self.read(kind, child, (*path, index)) for index, child in enumerate(children)]
        return tuple(item for item in items if item is not _ABSENT)

    def data(self, node: Node, path: KeyPath) -> Any:
        """JSON data, as it was written."""
        self.problems.lines[path] = node.line
        value = node.value
        if isinstance(value, dict):
            return {name: self.data(child, (*path, name)) for name, child in value.items()}
        if isinstance(value, list):
            return [self.data(child, (*path, index)) for index, child in enumerate(value)]
        try:
            return _json_scalar(value)
        except ValueError as error:
            self.problems.unreadable(path, str(error))
            return None


def _json_scalar(value: object) -> object:
    if isinstance(value, Numeral | Decimal | float):
        digits = str(value).lower()
        if re.match(r"[-+]?0\d", digits):
            raise ValueError(f"{quoted(value)} has a leading zero. Quote it if it is text, or drop the zero.")
        if "n" in digits or not math.isfinite(float(digits)):
            raise ValueError(f"{quoted(value)} is not a finite number, as JSON needs. Write a finite one.")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    if value is None or isinstance(value, str | int):
        return value
    raise ValueError(f"{quoted(value)} is not JSON data. Write it with dicts, lists, text and numbers.")


def _bare(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {name: _bare(child) for name, child in node.value.items()}
    return [_bare(child) for child in node.value] if isinstance(node.value, list) else node.value


def _is_empty(node: Node) -> bool:
    return node.value is None or (isinstance(node.value, str) and not node.value.strip())


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def _has_required(model: type[Section]) -> bool:
    return any(field.is_required() for field in model.model_fields.values())


@cache
def _keys(model: type[Section]) -> dict[str, tuple[str, Any]]:
    """For each key that can be written in a section, its attribute and its type."""
    keys = {}
    for attribute, field in model.model_fields.items():
        kind: Any = field.annotation
        if field.metadata:
            kind = Annotated[kind, *field.metadata]
        elif get_origin(kind) in (Union, UnionType):
            (kind,) = (option for option in get_args(kind) if option is not NoneType)
        keys[field.alias or attribute] = (attribute, kind)
    return keys | dict(model.spellings)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
