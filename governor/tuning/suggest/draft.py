"""A suggested protocol, rendered as YAML with the evidence for each value in a comment."""

import glob
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import yaml

from governor.util.error_text import TYPOGRAPHIC_QUOTES, shorten

WIDTH = 110
_PLAIN_SCALAR = re.compile(r"(?!(?i:true|false|null|yes|no|on|off|y|n)\Z)[A-Za-z_][\w-]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class SuggestedValue:
    """One protocol key and its value. The field names are keys of `suggest --json`."""

    path: tuple[str, ...]
    value: Any
    evidence: str = ""
    live: bool = True
    """If false, the line is commented out for a person to enable."""


@dataclass(slots=True)
class Draft:
    heading: list[str]
    values: list[SuggestedValue]
    left_out: list[str]

    def text(self) -> str:
        lines = [line for text in self.heading for line in _comment(text)]
        lines += _render_section(self.values, 0)
        if self.left_out:
            lines += ["", "# Left out:"]
            lines += [line for text in self.left_out for line in _comment(f"- {text}", hanging="  ")]
        return "\n".join(lines) + "\n"


def tool_pattern(name: str) -> str:
    """The protocol key that matches this tool. `?` replaces characters that a key cannot contain."""
    unsupported = f",{TYPOGRAPHIC_QUOTES}"
    written = "".join(glob.escape(c) if c.isprintable() and c not in unsupported else "?" for c in name)
    return re.sub(r"^ | \Z", "?", written)


def _render_section(values: list[SuggestedValue], depth: int) -> Iterator[str]:
    indent, groups = "  " * depth, dict[str, list[SuggestedValue]]()
    for each in values:
        groups.setdefault(each.path[depth], []).append(each)
    for number, (key, group) in enumerate(groups.items()):
        inner = [each for each in group if len(each.path) > depth + 1]
        if (depth == 0 and (inner or not number)) or (number and group[0].path[:depth] == ("tools",)):
            yield ""
        if inner:
            yield f"{indent}{_scalar(key)}:"
            yield from _render_section(inner, depth + 1)
        for each in () if inner else group:
            yield from _comment(each.evidence, indent)
            prefix = indent if each.live else f"{indent}# "
            yield from (prefix + line for line in _render_pair(key, each.value, indent))


def _render_pair(key: str, value: Any, indent: str) -> Iterator[str]:
    line = f"{_scalar(key)}: {_flow_style(value)}"
    if len(indent + line) <= WIDTH or not isinstance(value, dict | list):
        yield line
        return
    yield f"{_scalar(key)}:"
    if isinstance(value, dict):
        lines = [line for name, item in value.items() for line in _render_pair(name, item, indent + "  ")]
    else:
        items = ", ".join(map(_flow_style, value))
        plain = all(map(_PLAIN_SCALAR.fullmatch, value))  # Quoted items may have spaces: do not wrap them.
        rows = textwrap.wrap(items, WIDTH - len(indent) - 6, break_long_words=False, break_on_hyphens=False)
        lines = ("[" + "\n ".join(rows if plain else [items]) + "]").split("\n")
    yield from (f"  {line}" for line in lines)


def _flow_style(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_scalar(key)}: {_flow_style(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow_style, value)) + "]"
    if isinstance(value, str):
        return _scalar(value)
    return f"{value:f}" if isinstance(value, Decimal) else str(value).lower()


def _scalar(text: str) -> str:
    if _PLAIN_SCALAR.fullmatch(text):
        return text
    style = "'" if '"' in text and text.isprintable() else '"'
    return yaml.safe_dump(text, default_style=style, width=math.inf, allow_unicode=text.isprintable()).strip()


def _comment(text: str, indent: str = "", *, hanging: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, f"{indent}# ", f"{indent}# {hanging}", break_on_hyphens=False)
    return wrapper.wrap(shorten(text, 2000))
