"""A suggested protocol: its values, each with its evidence, and how they are written as YAML."""

import glob
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import yaml

from governor.util.messages import TYPOGRAPHIC_QUOTES, shorten

WIDTH = 110
_PLAIN = re.compile(r"(?!(?i:true|false|null|yes|no|on|off|y|n)\Z)[A-Za-z_][\w-]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Value:
    path: tuple[str, ...]
    value: Any
    evidence: str = ""
    live: bool = True
    """Otherwise it is commented out, for a person to turn on."""


@dataclass(slots=True)
class Draft:
    heading: list[str] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def text(self) -> str:
        lines = [line for words in self.heading for line in _comment(words)]
        lines += _section(self.values, 0)
        if self.left_out:
            lines += ["", "# Left out:"]
            lines += [line for words in self.left_out for line in _comment(f"- {words}", hanging="  ")]
        return "\n".join(lines) + "\n"


def pattern_for(name: str) -> str:
    """The key that matches this tool. What a protocol's names cannot hold is matched by `?`."""
    odd = f",{TYPOGRAPHIC_QUOTES}"
    written = "".join(glob.escape(char) if char.isprintable() and char not in odd else "?" for char in name)
    return re.sub(r"^ | \Z", "?", written)


def _section(values: list[Value], depth: int) -> Iterator[str]:
    indent, groups = "  " * depth, dict[str, list[Value]]()
    for each in values:
        groups.setdefault(each.path[depth], []).append(each)
    for number, (key, group) in enumerate(groups.items()):
        inner = [each for each in group if len(each.path) > depth + 1]
        if (depth == 0 and (inner or not number)) or (number and group[0].path[:depth] == ("tools",)):
            yield ""
        if inner:
            yield f"{indent}{_scalar(key)}:"
            yield from _section(inner, depth + 1)
        for each in () if inner else group:
            yield from _comment(each.evidence, indent)
            yield from (
                indent + ("" if each.live else "# ") + line for line in _lines(key, each.value, indent)
            )


def _lines(key: str, value: Any, indent: str) -> Iterator[str]:
    line = f"{_scalar(key)}: {_inline(value)}"
    if len(indent + line) <= WIDTH or not isinstance(value, dict | list):
        yield line
        return
    if isinstance(value, list):
        items = ", ".join(map(_inline, value))
        plain = all(
            map(_PLAIN.fullmatch, value)
        )  # A quoted one may hold a space, and must not be parted there.
        rows = textwrap.wrap(items, WIDTH - len(indent) - 6, break_long_words=False, break_on_hyphens=False)
        yield f"{_scalar(key)}:"
        yield from (f"  {row}" for row in ("[" + "\n ".join(rows if plain else [items]) + "]").split("\n"))
        return
    yield f"{_scalar(key)}:"
    for name, item in value.items():
        yield from (f"  {line}" for line in _lines(name, item, indent + "  "))


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_scalar(key)}: {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, str):
        return _scalar(value)
    return f"{value:f}" if isinstance(value, Decimal) else str(value).lower()


def _scalar(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    style = "'" if '"' in text and text.isprintable() else '"'
    return yaml.safe_dump(text, default_style=style, width=math.inf, allow_unicode=text.isprintable()).strip()


def _comment(words: str, indent: str = "", *, hanging: str = "") -> list[str]:
    return textwrap.wrap(
        shorten(words, 2000),
        WIDTH,
        initial_indent=f"{indent}# ",
        subsequent_indent=f"{indent}# {hanging}",
        break_on_hyphens=False,
    )
