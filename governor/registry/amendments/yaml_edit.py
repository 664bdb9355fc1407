"""Changing one value in a protocol's text, and leaving the rest as its author wrote it."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

import yaml

from governor.errors import ProtocolError
from governor.protocol import tree
from governor.protocol.diagnostics import KeyPath
from governor.registry.amendments.keys import Key, Value, changed, path_of
from governor.registry.document import ProtocolDocument

_SPELLINGS = {"max_calls": "max_calls_per_task", "rate_limit_seconds": "rate_limit"}
_NAMED = (("tools",), ("nodes",), ("budget", "allocations", "tool"))
"""The keys under these are names, which keep their case."""


def amended(edition: ProtocolDocument, key: Key, value: Value) -> ProtocolDocument:
    """The text is loaded again, and must say what the old one did but for this value.

    Where an anchor would carry the change to other keys, the file is first written out in full, without comments.
    """
    wanted, path = changed(edition.protocol, key, value), path_of(edition.protocol, key)
    for text in (edition.text, _written_out(edition.tree)):
        with contextlib.suppress(ProtocolError, yaml.YAMLError, IndexError):
            result = ProtocolDocument.of(edition.name, _with_value(text, path, as_yaml(value)), edition.files)
            if result.protocol.hash == wanted.hash:
                return result
    raise ProtocolError(f"This change cannot be written into {edition.name}. Make it in the file yourself.")


def as_yaml(value: Value) -> str:
    """One line of ASCII, in which text can be nothing but text."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    if not isinstance(value, str) or re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+)?", value):
        return str(value).lower()
    return yaml.safe_dump(value, default_style='"', width=sys.maxsize).strip()


class _Places(yaml.BaseLoader):
    """An alias is a value in its own place, and not the node that it stands for."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        alias = self.get_event()  # type: ignore[no-untyped-call]
        return yaml.ScalarNode("", "*", alias.start_mark, alias.end_mark)


def _with_value(text: str, path: KeyPath, value: str) -> str:
    node = yaml.compose(text, _Places)
    in_json = text.lstrip().startswith("{")
    names = [name if name.isidentifier() and not in_json else as_yaml(name) for name in map(str, path)]
    for depth, part in enumerate(path):
        if isinstance(part, int) and isinstance(node, yaml.SequenceNode):
            node = node.value[part]
            continue
        if not isinstance(node, yaml.MappingNode):
            break
        spelled = str if path[:depth] in _NAMED else _usual_spelling
        if not (found := [pair for pair in node.value if spelled(pair[0].value) == part]):
            return _added(text, node, names[depth:], value)
        key, child = found[0]
        if depth == len(path) - 1 or isinstance(child, yaml.ScalarNode):
            start = key.start_mark
            if key.value.lower() != "rate_limit_seconds":  # That one takes another kind of value.
                names[depth] = text[start.index : key.end_mark.index]
            lines = _lines(names[depth:], value, None if node.flow_style else start.column)
            return text[: start.index] + lines + text[_end(child) :]
        node = child
    raise ProtocolError("The key lies behind an alias.")


def _usual_spelling(key: str) -> str:
    return _SPELLINGS.get(key.lower(), key.lower())


def _added(text: str, mapping: yaml.MappingNode, names: list[str], value: str) -> str:
    """After the last key, so that no comment is parted from its own."""
    if mapping.flow_style:
        at = _end(mapping.value[-1][1]) if mapping.value else mapping.end_mark.index - 1
        return f"{text[:at]}{', ' if mapping.value else ''}{_lines(names, value, None)}{text[at:]}"
    column = mapping.value[0][0].start_mark.column
    at = (text + "\n").index("\n", _end(mapping))
    return f"{text[:at]}\n{' ' * column}{_lines(names, value, column)}{text[at:]}"


def _lines(names: list[str], value: str, column: int | None) -> str:
    """Nested keys, in block style from this column, or else in flow style."""
    name, *inner = names
    if not inner:
        return f"{name}: {value}"
    if column is None:
        return f"{name}: {{{_lines(inner, value, None)}}}"
    return f"{name}:\n{' ' * (column + 2)}{_lines(inner, value, column + 2)}"


def _end(node: yaml.Node) -> int:
    """Where its last value ends. A block's own mark lies past the comments and blank lines that follow."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index) - (node.end_mark.column == 0)


def _written_out(root: tree.Node) -> str:
    def node_of(value: object) -> yaml.Node:
        if isinstance(value, dict):
            pairs = [(scalar(key), node_of(child.value)) for key, child in value.items()]
            return yaml.MappingNode("tag:yaml.org,2002:map", pairs)
        if isinstance(value, list):
            return yaml.SequenceNode("tag:yaml.org,2002:seq", [node_of(child.value) for child in value])
        if type(value) is str:
            return scalar(value, '"')
        return scalar("null" if value is None else str(value).lower())

    def scalar(text: str, style: str | None = None) -> yaml.Node:
        return yaml.ScalarNode("tag:yaml.org,2002:str", text, style=style)

    return str(yaml.serialize(node_of(root.value), Dumper=yaml.BaseDumper, allow_unicode=True))
