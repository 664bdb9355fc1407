"""Builds the Protocol model from the parsed tree.

pydantic validates the scalars. Sections are assembled here, so that a protocol with a bad value still
produces a model on which the cross-field checks can run in the same pass.
"""

import math
import operator
import re
from decimal import Decimal
from functools import cache, reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from governor.protocol.base import Section
from governor.protocol.diagnostics import Diagnostics, KeyPath
from governor.protocol.scalars import Verbatim
from governor.protocol.tree import UnquotedNumber, ValueNode, duplicate_key_error
from governor.util.error_text import did_you_mean, nearest, quoted
from governor.util.serialization import map_children

_ABSENT: Any = object()
_adapter = cache(TypeAdapter[Any])


class ProtocolBuilder:
    def __init__(self, problems: Diagnostics) -> None:
        self.problems = problems

    def read(self, kind: Any, node: ValueNode, path: KeyPath) -> Any:
        if self.problems.full:
            raise self.problems.error()
        self.problems.lines[path] = node.line
        if node.invalid:
            self.problems.invalid_paths.add(path)
            return _ABSENT
        if Verbatim in getattr(kind, "__metadata__", ()):
            return self.read_json(node, path)
        if _is_empty(node):
            return _ABSENT
        if _is_section(kind):
            return self.read_section(kind, node, path)
        if get_origin(kind) in (Union, UnionType):
            plain, nested = get_args(kind)
            if _is_section(nested):
                return self.read(nested if isinstance(node.value, dict) else plain, node, path)
            return self.read_list_or_mapping(plain, nested, node=node, path=path)
        if get_origin(kind) is dict:
            return self.read_mapping(*get_args(kind), node=node, path=path)
        if get_origin(kind) is tuple:
            return self.read_list(get_args(kind)[0], node, path)
        return self.read_scalar(kind, _plain_value(node), path)

    def read_scalar(self, kind: Any, value: object, path: KeyPath, line: int = 0) -> Any:
        try:
            return _adapter(kind).validate_python(value)
        except ValidationError as error:
            for detail in error.errors():
                cause = detail.get("ctx", {}).get("error")
                message = str(cause) if cause else ": ".join(map(str, (*detail["loc"], f"{detail['msg']}.")))
                self.problems.add_invalid(path, message, line)
            return _ABSENT

    def members(self, node: ValueNode, path: KeyPath, example: str) -> dict[str, ValueNode]:
        if isinstance(node.value, dict):
            return node.value
        if not _is_empty(node):
            found = "a list" if isinstance(node.value, list) else quoted(node.value)
            hint = f"Write lines like `{example}: ...`, with a space after the colon and no dash."
            self.problems.add_invalid(path, f"Expected a mapping of keys, not {found}. {hint}", node.line)
        return {}

    def read_section(self, model: type[Section], node: ValueNode, path: KeyPath) -> Any:
        keys = _keys_of(model)
        seen: dict[str, ValueNode] = {}
        values: dict[str, Any] = {}
        for raw_name, child in self.members(node, path, next(iter(keys))).items():
            name = raw_name.lower()
            if name not in keys:
                self.report_unknown_key(raw_name, child, model, path)
                continue
            attribute, kind = keys[name]
            if attribute in seen and not _is_empty(child):
                spelling = f" It is another spelling of `{attribute}`." if name in model.spellings else ""
                message = duplicate_key_error(seen[attribute].line) + spelling
                self.problems.add((*path, raw_name), message, child.line)
            elif (value := self.read(kind, child, (*path, name))) is not _ABSENT:
                seen[attribute], values[attribute] = child, value
        for attribute, field in model.model_fields.items():
            if field.is_required() and attribute not in values:
                values[attribute], key_path = None, (*path, field.alias or attribute)
                if self.problems.is_valid(key_path):
                    self.problems.add_invalid(key_path, f"This key is required. Add it: {field.description}")
        return model.model_construct(**values)

    def report_unknown_key(self, name: str, node: ValueNode, model: type[Section], path: KeyPath) -> None:
        if self.problems.full:
            raise self.problems.error()
        keys = _keys_of(model)
        parents = [key for key, (_, kind) in keys.items() if _is_section(kind) and name in _keys_of(kind)]
        if parents:
            hint = f"It belongs under {' or '.join(map(quoted, parents))}."
        elif re.search(r":\S", name):
            hint = "Put a space after the colon."
        else:
            hint = did_you_mean(name, keys)
            if suggestion := nearest(name, keys):
                self.problems.invalid_paths.add((*path, suggestion))
        self.problems.add((*path, name), f"Unknown key. {hint}", node.line)

    def read_mapping(self, name_kind: Any, kind: Any, *, node: ValueNode, path: KeyPath) -> dict[str, Any]:
        lines: dict[str, int] = {}
        table: dict[str, Any] = {}
        can_be_empty = _is_section(kind) and not any(
            each.is_required() for each in kind.model_fields.values()
        )
        for raw_name, child in self.members(node, path, "name").items():
            name = self.read_scalar(name_kind, raw_name, (*path, raw_name), child.line)
            if name is _ABSENT:
                continue
            if name in lines:
                self.problems.add((*path, raw_name), duplicate_key_error(lines[name]), child.line)
            lines[name] = child.line
            # A name with no value still declares a tool or a state.
            if _is_empty(child) and can_be_empty:
                child = ValueNode({}, child.line)
            if (value := self.read(kind, child, (*path, name))) is not _ABSENT:
                table[name] = value
        return table

    def read_list_or_mapping(self, as_list: Any, as_mapping: Any, *, node: ValueNode, path: KeyPath) -> Any:
        """A list of names, or a mapping from each name to a list that must not be empty."""
        if not isinstance(node.value, dict):
            return self.read(as_list, node, path)
        table = self.read_mapping(*get_args(as_mapping), node=node, path=path)
        for name, child in node.value.items():
            if not table.get(name.strip()) and self.problems.is_valid((*path, name, 0)):
                message = "This needs at least one value. Write a list as [first, second]."
                self.problems.add_invalid((*path, name), message, child.line)
        return table or ()

    def read_list(self, kind: Any, node: ValueNode, path: KeyPath) -> Any:
        if _is_section(kind) and not isinstance(node.value, list):
            self.problems.add_invalid(path, "Expected a list. Start each item with `- `.")
            return _ABSENT
        children = node.value if isinstance(node.value, list) else [node]
        children = [child for child in children if not _is_empty(child)]
        if node.value and not children:
            return _ABSENT
        items = [self.read(kind, child, (*path, index)) for index, child in enumerate(children)]
        return tuple(item for item in items if item is not _ABSENT)

    def read_json(self, node: ValueNode, path: KeyPath) -> Any:
        self.problems.lines[path] = node.line
        value = node.value
        if isinstance(value, dict):
            return {name: self.read_json(child, (*path, name)) for name, child in value.items()}
        if isinstance(value, list):
            return [self.read_json(child, (*path, index)) for index, child in enumerate(value)]
        try:
            return _json_scalar(value)
        except ValueError as error:
            self.problems.add_invalid(path, str(error))
            return None


def _json_scalar(value: object) -> object:
    if isinstance(value, UnquotedNumber | Decimal | float):
        digits = str(value).lower()
        if re.match(r"[-+]?0\d", digits):
            raise ValueError(f"{quoted(value)} has a leading zero. Quote it if it is text, or drop the zero.")
        if "n" in digits or not math.isfinite(float(digits)):
            raise ValueError(f"{quoted(value)} is not a finite number, as JSON needs. Write a finite one.")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    if value is None or isinstance(value, str | int):
        return value
    raise ValueError(f"{quoted(value)} is not JSON data. Write it with dicts, lists, text and numbers.")


def _plain_value(node: ValueNode) -> Any:
    return map_children(node.value, _plain_value)


def _is_empty(node: ValueNode) -> bool:
    return node.value is None or (isinstance(node.value, str) and not node.value.strip())


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


@cache
def _keys_of(model: type[Section]) -> dict[str, tuple[str, Any]]:
    """Map each key that a section accepts to its attribute name and type."""
    keys = {}
    for attribute, field in model.model_fields.items():
        kind: Any = field.annotation
        if field.metadata:
            kind = Annotated[kind, *field.metadata]
        elif get_origin(kind) in (Union, UnionType) and NoneType in get_args(kind):
            kind = reduce(operator.or_, (option for option in get_args(kind) if option is not NoneType))
        keys[field.alias or attribute] = (attribute, kind)
    return keys | dict(model.spellings)
