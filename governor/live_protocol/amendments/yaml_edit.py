"""Changes one value in a protocol's YAML text, preserving its comments and layout."""

import contextlib
import re
import sys
from typing import Any

import yaml

from governor.errors import ProtocolError
from governor.live_protocol.amendments.keys import Key, LimitValue, protocol_path, with_value
from governor.live_protocol.document import ProtocolDocument
from governor.protocol import tree
from governor.protocol.diagnostics import KeyPath

_KEY_ALIASES = {"max_calls": "max_calls_per_task", "rate_limit_seconds": "rate_limit"}
_CASE_SENSITIVE_SECTIONS = (("tools",), ("nodes",), ("budget", "allocations", "tool"))


def apply_change(document: ProtocolDocument, key: Key, value: LimitValue) -> ProtocolDocument:
    """The document with one value changed. The new text is loaded to verify that nothing else changed.

    If an anchor would spread the change to other keys, the aliases are expanded first and comments are lost.
    """
    expected, path = with_value(document.protocol, key, value), protocol_path(document.protocol, key)
    for text in (document.text, _expand_aliases(document.tree)):
        with contextlib.suppress(ProtocolError, yaml.YAMLError, IndexError):
            edited = _set_value(text, path, as_yaml(value))
            result = ProtocolDocument.of(document.name, edited, document.files)
            if result.protocol.hash == expected.hash:
                return result
    raise ProtocolError(f"This change cannot be written into {document.name}. Make it in the file yourself.")


def as_yaml(value: LimitValue) -> str:
    """The value as one line of ASCII YAML. Text is quoted, so it cannot inject structure."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    if not isinstance(value, str) or re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+)?", value):
        return str(value).lower()
    return yaml.safe_dump(value, default_style='"', width=sys.maxsize).strip()


class _AliasPreservingLoader(yaml.BaseLoader):
    """Composes an alias as a scalar at its own position, not as the node that it refers to."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        alias = self.get_event()  # type: ignore[no-untyped-call]
        return yaml.ScalarNode("", "*", alias.start_mark, alias.end_mark)


def _set_value(text: str, path: KeyPath, value: str) -> str:
    node = yaml.compose(text, _AliasPreservingLoader)
    in_json = text.lstrip().startswith("{")
    names = [name if name.isidentifier() and not in_json else as_yaml(name) for name in map(str, path)]
    for depth, part in enumerate(path):
        if isinstance(part, int) and isinstance(node, yaml.SequenceNode):
            node = node.value[part]
            continue
        if not isinstance(node, yaml.MappingNode):
            break
        normalize = str if path[:depth] in _CASE_SENSITIVE_SECTIONS else _canonical_key
        if not (found := [pair for pair in node.value if normalize(pair[0].value) == part]):
            return _append_key(text, node, names[depth:], value)
        key, child = found[0]
        if depth == len(path) - 1 or isinstance(child, yaml.ScalarNode):
            start = key.start_mark
            if key.value.lower() != "rate_limit_seconds":  # That alias has another value type.
                names[depth] = text[start.index : key.end_mark.index]
            lines = _render_keys(names[depth:], value, None if node.flow_style else start.column)
            return text[: start.index] + lines + text[_end_index(child) :]
        node = child
    raise ProtocolError("The key is behind an alias.")


def _canonical_key(key: str) -> str:
    return _KEY_ALIASES.get(key.lower(), key.lower())


def _append_key(text: str, mapping: yaml.MappingNode, names: list[str], value: str) -> str:
    """Add after the mapping's last key, so that no comment is separated from its key."""
    if mapping.flow_style:
        at = _end_index(mapping.value[-1][1]) if mapping.value else mapping.end_mark.index - 1
        return f"{text[:at]}{', ' if mapping.value else ''}{_render_keys(names, value, None)}{text[at:]}"
    column = mapping.value[0][0].start_mark.column
    at = (text + "\n").index("\n", _end_index(mapping))
    return f"{text[:at]}\n{' ' * column}{_render_keys(names, value, column)}{text[at:]}"


def _render_keys(names: list[str], value: str, column: int | None) -> str:
    """Nested keys, in block style from `column`, or in flow style if that is `None`."""
    name, *inner = names
    if not inner:
        return f"{name}: {value}"
    if column is None:
        return f"{name}: {{{_render_keys(inner, value, None)}}}"
    return f"{name}:\n{' ' * (column + 2)}{_render_keys(inner, value, column + 2)}"


def _end_index(node: yaml.Node) -> int:
    """Where the node's last value ends. A block's end mark is past any comments and blank lines after it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index) - (node.end_mark.column == 0)


def _expand_aliases(root: tree.ValueNode) -> str:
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
