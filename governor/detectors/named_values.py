"""Finds the value that belongs to a name, in each of the ways that the two are written together."""

import re
from collections.abc import Callable

from governor.detectors import values
from governor.detectors.regions import Region
from governor.detectors.secret_names import SecretName
from governor.detectors.values import ATOM, LINE, PHRASE, QUOTE, WORD, end_of_value

_NEAR = 80
"""How far back from a name its context is read."""
_MAX_GAP = 400
"""The most text between the name and the value of one object."""

_Q = r"""\\{0,64}+["']"""
_ASSIGNS = re.compile(
    rf"""(?:(?P<quote>{_Q})\]?|[*`]{{1,3}}|</\w{{1,8}}>)?[ \t]*+(?P<sign>:=|=>|==|[:=\uff1a])
         (?:(?:\*{{1,3}}|__|</\w{{1,8}}>)(?=\s))?(?P<gap>[ \t]*+)""",
    re.X,
)
_STARTS_LINE = re.compile(r"(?:\A|\n)(?P<indent>[ \t]*+)(?:[-*+><#]{1,6} +|\d+\. )?[*`]*+\Z")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token) +")
_BLOCK_START = re.compile(r"(?:[|>][-+]?[ \t]*+)?(?=\r?\n)")
_NEXT_LINE = re.compile(r"\s*+(?:```\w*+\s*+)?(?![\w .-]{1,64}:(?:\s|$))")
_NEXT_ITEM = re.compile(rf"(?P<quote>{_Q})\s*+,\s*+")
_NESTED_ITEM = re.compile(r"[{(]|\[\s*+[\[{(]")
_OPENS_PAIR = re.compile(rf"(?P<nested>[\[(]\s*|[\])]\s*,\s*|\w)?[\[(]\s*b?{_Q}\Z")
_CLOSES_PAIR = re.compile(r"\s*+(?:[\])]|\Z)")
_PLAIN_NAME = re.compile(rf"{_Q}[A-Za-z][a-z_ ]*{_Q}")
_NAME_KEY = rf"(?i:name|key|header|field|label|variable|type|id)(?P<quote>{_Q})?(?:\s*[:=]\s*|>\s*)"
_IS_NAME = re.compile(rf"{_NAME_KEY}(?:{_Q})?(?:[\w/:.-]+[ /:])?\Z")
_VALUE_KEY = re.compile(rf"(?:[vV]alue|\bval)(?P<quote>{_Q})?(?:\s*+[:=][ \t]*+|>)")
_NEXT_OBJECT = re.compile(r"[{}]|\)\s*+,|\n\s*+-\s|/>|\n\n")
_OPENS_TAG = re.compile(r"<(?:[\w.-]+:)?\Z")
_VALUE_ATTRIBUTE = re.compile(r"\s(?:[^<>]{0,200}?\s)?value=")
_TAG_BODY = re.compile(r"(?:\s[^<>]{0,200}+)?(?<!/)>\s*+")
_ELEMENT_TEXT = re.compile(rf"{_Q}[^<>]{{0,200}}+(?<!/)>([^<\s][^<]*+)")
_SPACE = re.compile(r"[ \t]++(?!-)")
_COMMAND = re.compile(r"(?:\b(?:ENV|ARG|setenv|SetEnv|setx|set(?: -\w+)?)|\blogin\s+\S+)\s+\Z")
_NO_WORD = r"(?=[^\s=|]{0,64}\d)(?=[^\s=|]{0,64}[A-Za-z])[^\s=|]{6}"
_STATED = re.compile(
    rf"""(?:(?P<verb> (?:is now|is|was|-):? |\t|\r?\n\s*+)| to | )(?={_Q}\S|`\S|{_NO_WORD})"""
)
_COMMON_NOUNS = ("secret", "token", "authorization", "cookie", "credential", "auth")
_CELL = re.compile(
    rf"""[*`]{{0,3}}+[ \t]*+\|[ \t]*+(?=[^|\n]*+\|[ \t]*+(?:\r?\n|\Z)|{_NO_WORD})
         ([^|\n]*[^|\s])[ \t]*+\|[^\n]*+(?!\n[ |:]*+---)""",
    re.X,
)
_OPENS_ROW = re.compile(r"""(?:\A|[\n"'=])[ \t]*\|[\w *`]*\Z""")


class NamedValues:
    """Reads one text. It must be given the names in order, since it never reads back past an earlier one."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._read_from = 0

    def in_text(self, name: SecretName) -> Region | None:
        forms: tuple[Callable[[SecretName, str], Region | None], ...]
        forms = (self._assigned, self._next_item, self._sibling, self._element, self._argument, self._cell)
        before = self._before(name)
        return next(filter(None, (form(name, before) for form in forms)), None)

    def in_json(self, name: SecretName) -> Region | None:
        """For a name that is a whole string of JSON text. The region is a whole JSON value."""
        before = self._before(name)
        return self._assigned(name, before) or self._next_item(name, before) or self._sibling(name, before)

    def _before(self, name: SecretName) -> str:
        # The marker keeps the start of this part from passing for the start of a line.
        return "\0" * (name.start > _NEAR) + self.text[max(0, name.start - _NEAR) : name.start]

    def _value_at(self, start: int, unquoted: re.Pattern[str], quote: str = "") -> Region | None:
        own = QUOTE.match(self.text, start)
        end = end_of_value(self.text, start, unquoted)
        return Region(start, end, own[0] if own else quote) if end > start else None

    def _assigned(self, name: SecretName, before: str) -> Region | None:
        """`name=value`, `"name": value`, `Name: several words` and `**Name:** value`."""
        text = self.text
        if (found := _ASSIGNS.match(text, name.end)) is None:
            return None
        start, line = found.end(), _STARTS_LINE.search(before)
        if block := _BLOCK_START.match(text, start):
            end = values.end_of_block(text, block.end(), len(line["indent"]) if line else 0)
            if end > block.end() and not found["quote"]:
                return Region(start, end)
            if found["sign"] == "=" or (following := _NEXT_LINE.match(text, block.end())) is None:
                return None
            start = following.end()
        if found["quote"]:
            return self._value_at(start, ATOM, found["quote"])
        if found["sign"] in ("=", "==") and not (line and found["gap"]):
            scheme = _SCHEME.match(text, start)
            region = self._value_at(scheme.end() if scheme else start, WORD)
            return Region(start, region.end) if scheme and region else region
        # A header in quotes, as on a command line, ends with them.
        if before.endswith(("'", '"')) and not QUOTE.match(text, start):
            return self._value_at(start, values.QUOTED_LINE[before[-1]])
        return self._value_at(start, LINE if line or name.word in ("authorization", "cookie") else PHRASE)

    def _next_item(self, name: SecretName, before: str) -> Region | None:
        """`("name", value)`, and `["--name", value]` in a command's arguments."""
        if (found := _NEXT_ITEM.match(self.text, name.end)) is None:
            return None
        is_option, pair = self.text.startswith("-", name.start), _OPENS_PAIR.search(before)
        if not (is_option or pair) or _NESTED_ITEM.match(self.text, found.end()):
            return None
        region = self._value_at(found.end(), ATOM, found["quote"])
        if region is None or self.text.startswith(":", region.end):
            return None
        if is_option or not pair:
            return region
        # Two field names, such as a schema's `required`, are no pair.
        are_names = not pair["nested"] and _PLAIN_NAME.fullmatch(self.text, region.start, region.end)
        return region if _CLOSES_PAIR.match(self.text, region.end) and not are_names else None

    def _sibling(self, name: SecretName, before: str) -> Region | None:
        """`{"name": "API_KEY", "value": ...}` in either order, and the same in YAML and XML."""
        if (key := _IS_NAME.search(before)) is None:
            return None
        text, quote, read_from = self.text, key["quote"] or "", self._read_from
        self._read_from = name.end
        if element := None if quote else _ELEMENT_TEXT.match(text, name.end):
            return Region(*element.span(1))
        for found in _VALUE_KEY.finditer(text, name.end, name.end + _MAX_GAP):
            if _NEXT_OBJECT.search(text, name.end, found.start()):
                break
            if (found["quote"] or "") == quote:
                return self._sibling_value(found)
        earlier = [
            each
            for each in _VALUE_KEY.finditer(text, read_from, name.start)
            if (each["quote"] or "") == quote
        ]
        if earlier and (region := self._sibling_value(earlier[-1])) and region.end <= name.start:
            return None if _NEXT_OBJECT.search(text, region.end, name.start) else region
        self._read_from = max(name.end, region.end if earlier and region else 0)
        return None

    def _sibling_value(self, key: re.Match[str]) -> Region | None:
        if key[0].endswith(">"):
            return self._until("<", key.end())
        return self._value_at(key.end(), ATOM if key["quote"] else LINE, key["quote"] or "")

    def _element(self, name: SecretName, before: str) -> Region | None:
        """`<name>value</name>`"""
        text = self.text
        if not _OPENS_TAG.search(before):
            return None
        if attribute := _VALUE_ATTRIBUTE.match(text, name.end):
            return self._value_at(attribute.end(), WORD)
        if (found := _TAG_BODY.match(text, name.end)) is None:
            return None
        tag = before.rpartition("<")[2] + text[name.start : name.end]
        # Without its closing tag, as in `login <password>`, it is a placeholder, unless the text was cut.
        starts_line = _STARTS_LINE.search(before.rpartition("<")[0]) or before.rpartition("<")[0].endswith(
            ">"
        )
        is_placeholder = not (
            starts_line or (found[0] == ">" and text[found.end() : found.end() + 1].isalnum())
        )
        if is_placeholder and text.find(f"</{tag}", found.end(), found.end() + 10 * _MAX_GAP) < 0:
            return None
        return self._until(f"</{tag}", found.end())

    def _until(self, closing: str, start: int) -> Region | None:
        end = self.text.find(closing, start)
        end = len(self.text) if end < 0 else end
        return Region(start, end) if end > start else None

    def _argument(self, name: SecretName, before: str) -> Region | None:
        """`--name value`, `ENV NAME value`, and `the name is value` if that is quoted or is no plain word."""
        text = self.text
        is_option = text.startswith("-", name.start) and not text.startswith("--no-", name.start)
        is_setting = _COMMAND.search(before) and (
            not text[name.start : name.end].isalpha() or "login" in before
        )
        if (found := (_SPACE if is_option or is_setting else _STATED).match(text, name.end)) is None:
            return None
        if found.re is _STATED:
            is_noun = text[name.start : name.end].lower() in _COMMON_NOUNS  # as in "a secret 3rd floor"
            if name.plural or text.endswith(".", 0, name.end) or (is_noun and not found["verb"]):
                return None
        return self._value_at(found.end(), WORD)

    def _cell(self, name: SecretName, before: str) -> Region | None:
        """`| name | value |` in a Markdown table."""
        found = _CELL.match(self.text, name.end) if _OPENS_ROW.search(before) else None
        return Region(*found.span(1)) if found else None
