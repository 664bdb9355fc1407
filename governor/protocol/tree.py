"""Parses a protocol, given as YAML or as a dict, into a tree of values with line numbers.

The tree is built from the YAML parser's events. PyYAML's own loader follows YAML 1.1, where `no` is
false, `010` is 8 and `1e-3` is text; it also rounds amounts to floats and hides repeated keys.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

import yaml

from governor.protocol.base import Section
from governor.protocol.diagnostics import Diagnostics, KeyPath
from governor.util.error_text import (
    COMMA_HINT,
    QUOTES_HINT,
    TYPOGRAPHIC_QUOTES,
    has_typographic_quotes,
    quoted,
)
from governor.util.serialization import children

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64
MAX_VALUES = 100_000

TOO_LARGE = "The protocol is larger than the limit of 1 MB. Check that this is the right file."
_TOO_DEEP = f"The protocol is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_TOO_MANY = f"The protocol has more than the limit of {MAX_VALUES:,} values, aliases expanded. Use globs."
_NO_BREAK_SPACE = "This line has a no-break space, as pasted from a web page. Retype it as a plain space."

_LITERALS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?\.(inf|nan)", re.ASCII | re.IGNORECASE)
_PLAIN_TAGS = {f"tag:yaml.org,2002:{tag}" for tag in ("int", "float", "bool", "null", "map", "seq")}


class UnquotedNumber(str):
    """A number kept as text, since only its key decides whether it is an amount or a name."""


@dataclass(frozen=True, slots=True)
class ValueNode:
    value: Any
    """A scalar, a list of nodes, or a dict of nodes by name."""
    line: int = 0
    invalid: bool = False
    """An error has been reported for this value."""


class _TreeReader:
    """Enforces the limits on size and depth while a tree is read."""

    def __init__(self, problems: Diagnostics) -> None:
        self.problems = problems
        self.values = 0
        self.characters = 0

    def reject(self, message: str, line: int = 0) -> NoReturn:
        self.problems.add((), message, line)
        raise self.problems.error()

    def check_limits(self, value: object, depth: int, line: int = 0) -> None:
        self.values += 1
        self.characters += len(value) if isinstance(value, str) else 0
        if depth >= MAX_DEPTH and isinstance(value, Mapping | list | tuple):
            self.reject(_TOO_DEEP, line)
        if self.values > MAX_VALUES:
            self.reject(_TOO_MANY, line)
        if self.characters > MAX_BYTES:
            self.reject("The protocol's text, aliases expanded, is past the limit of 1 MB. Shorten it.", line)


class _DictReader(_TreeReader):
    def read_node(self, value: object, path: KeyPath) -> ValueNode:
        if isinstance(value, Section):
            value = value.model_dump(by_alias=True, exclude_unset=True)
        elif isinstance(value, set | frozenset):
            value = sorted(value, key=str)
        elif isinstance(value, int) and value.bit_length() > 64 * 64:
            value = Decimal(value)  # Python refuses to print an int of thousands of digits.
        self.check_limits(value, len(path))
        if isinstance(value, list | tuple):
            return ValueNode([self.read_node(item, (*path, index)) for index, item in enumerate(value)])
        if not isinstance(value, Mapping):
            return ValueNode(value)
        # A dict that came from a YAML 1.1 loader has True where its file had `on`.
        names = ["on" if name is True else name if isinstance(name, str) else str(name) for name in value]
        self.characters += sum(map(len, names))
        items = zip(names, value.values(), strict=True)
        return ValueNode({name: self.read_node(item, (*path, name)) for name, item in items})


class _YamlReader(_TreeReader):
    def __init__(self, text: str, problems: Diagnostics) -> None:
        super().__init__(problems)
        self.lines = re.split("\r\n|[\r\n\x85\u2028\u2029]", text)
        self.events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.anchors: dict[str, ValueNode] = {}

    def read_document(self) -> ValueNode:
        found = ValueNode(None)
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self.read_node(next(self.events), ())
                if node.value is not None and found.value is not None:
                    self.reject("A second YAML document starts here. Remove the `---`.", _line(event))
                found = found if node.value is None else node
        return found

    def read_node(self, event: Any, path: KeyPath) -> ValueNode:
        line = _line(event)
        if isinstance(event, yaml.AliasEvent):
            return self.read_alias(str(event.anchor), len(path), line)
        if event.tag not in (None, "tag:yaml.org,2002:str", *_PLAIN_TAGS):
            self.reject(f"YAML reads {quoted(event.tag)} as a tag. Quote text that starts with `!`.", line)
        self.anchors.pop(event.anchor, None)
        if isinstance(event, yaml.ScalarEvent):
            self.check_limits(event.value, len(path), line)
            node = ValueNode(_scalar(event), line, self.has_bad_characters(event, path))
        else:
            self.check_limits([], len(path), line)
            read = self.read_mapping if isinstance(event, yaml.MappingStartEvent) else self.read_sequence
            node = ValueNode(read(path), line)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def read_alias(self, anchor: str, depth: int, line: int) -> ValueNode:
        if anchor not in self.anchors:
            self.reject(
                f"The alias {quoted('*' + anchor)} is recursive, or has no anchor above it. "
                "If it is a glob, put it in quotes.",
                line,
            )
        pending = [(self.anchors[anchor], depth)]
        while pending:
            node, depth = pending.pop()
            self.check_limits(node.value, depth, line)
            pending.extend((child, depth + 1) for child in children(node.value))
        return self.anchors[anchor]

    def members(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def read_sequence(self, path: KeyPath) -> list[ValueNode]:
        return [self.read_node(event, (*path, index)) for index, event in enumerate(self.members())]

    def read_mapping(self, path: KeyPath) -> dict[str, ValueNode]:
        own: dict[str, ValueNode] = {}
        merged: dict[str, ValueNode] = {}
        for key in self.members():
            line = _line(key)
            if not isinstance(key, yaml.ScalarEvent):
                self.reject("A key must be a name. Quote text that starts with `*`, `[` or `{`.", line)
            name, bad_key = key.value, self.has_bad_characters(key, path)
            node = self.read_node(next(self.events), (*path, name))
            if node.value is None and own and self.is_decimal_comma(key):
                last = next(reversed(own))
                self.problems.add((*path, last), f"A comma splits this number. {COMMA_HINT}", line)
                own[last] = ValueNode(own[last].value, line, invalid=True)
            elif name == "<<" and not key.style:
                merged = self.merge(node, line) | merged
            elif name in own:
                self.problems.add((*path, name), duplicate_key_error(own[name].line), line)
            elif not bad_key:
                own[name] = ValueNode(node.value, line, node.invalid)
        return {name: node for name, node in merged.items() if name not in own} | own

    def merge(self, node: ValueNode, line: int) -> dict[str, ValueNode]:
        sources = node.value if isinstance(node.value, list) else [node]
        if not all(isinstance(source.value, dict) for source in sources):
            self.reject("`<<` merges mappings. Give it an alias of one, or a list of such aliases.", line)
        return {name: item for source in reversed(sources) for name, item in source.value.items()}

    def is_decimal_comma(self, key: Any) -> bool:
        """In `{total: 0,05}`, YAML sees a total of 0 and a key `05`."""
        column = key.start_mark.column
        around = self.lines[key.start_mark.line][max(column - 2, 0) : column + 1]
        return re.fullmatch(r"\d,\d", around) is not None

    def has_bad_characters(self, scalar: Any, path: KeyPath) -> bool:
        """Report pasted characters that YAML would take for a part of the value."""
        first, line = scalar.value[:1], _line(scalar)
        if scalar.style in ("'", '"'):
            multiline = scalar.end_mark.line > scalar.start_mark.line
            cause = multiline and self.lines[line - 1].rstrip().endswith(("\u2019", "\u201d")) and QUOTES_HINT
        elif scalar.style or not first:
            cause = False
        elif first == "\xa0" or ":\xa0" in scalar.value:
            cause = _NO_BREAK_SPACE
        else:
            cause = first in TYPOGRAPHIC_QUOTES and QUOTES_HINT
        if cause:
            self.problems.add(path, cause, line)
        return bool(cause)

    def reject_syntax(self, error: yaml.MarkedYAMLError) -> NoReturn:
        marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
        lines = [min(mark.line + 1, len(self.lines)) for mark in marks]
        if "nesting depth" in str(error.problem):  # The scanner reads ahead, and has a limit of its own.
            self.reject(_TOO_DEEP, lines[0])
        for line in lines:
            if cause := _likely_cause(self.lines[line - 1]):
                self.reject(f"This is not valid YAML. {cause}", line)
        # A no-break space after a colon hides the key, and the parser notices only at the next one.
        for line, text in enumerate(self.lines[: lines[0]], 1):
            if ":\xa0" in text.partition("#")[0]:
                self.reject(_NO_BREAK_SPACE, line)
        if sum(bool(text.strip()) for text in self.lines) == 1 and "mapping values" in str(error.problem):
            self.reject(
                "This is not valid YAML: several keys are on one line. Restore its line breaks.", lines[0]
            )
        context = f" {error.context} from line {lines[-1]}" if error.context else ""
        hint = "Check the indentation, close each quote and bracket, and quote text that has `: ` in it."
        self.reject(f"This is not valid YAML: {error.problem}{context}. {hint}", lines[0])


def from_yaml(text: str, problems: Diagnostics) -> ValueNode:
    reader = _YamlReader(text, problems)
    if bad := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        reader.reject(f"YAML does not allow the control character {quoted(bad[0])}. Remove it.", line)
    try:
        return reader.read_document()
    except yaml.MarkedYAMLError as error:
        reader.reject_syntax(error)


def from_dict(data: Mapping[Any, Any], problems: Diagnostics) -> ValueNode:
    return _DictReader(problems).read_node(data, ())


def duplicate_key_error(first_line: int) -> str:
    where = f", first on line {first_line}" if first_line else ""
    return f"This key is repeated{where}. Keep one, or join the two."


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _scalar(event: Any) -> object:
    text: str = event.value
    if event.tag not in _PLAIN_TAGS and (event.style or event.tag):
        return text
    if text.lower() in _LITERALS:
        return _LITERALS[text.lower()]
    return UnquotedNumber(text) if _NUMBER.fullmatch(text) else text


def _likely_cause(line: str) -> str | None:
    code = line.partition(" #")[0]
    if "\t" in code.rstrip() or code.startswith("\t"):
        return "This line has a tab. Indent with spaces."
    if code.startswith("```"):
        return "This line is a Markdown code fence. Remove it, and the one that closes it."
    if "\xa0" in code:
        return _NO_BREAK_SPACE
    if has_typographic_quotes(re.sub(r"(?<=\w)\u2019(?=\w)", "", code)):
        return QUOTES_HINT
    if re.search(r"(^|[\s\[,])\*(\W|$)", code):
        return 'YAML reads a leading `*` as an alias. Put a glob in quotes: "*".'
    return None
