"""The protocol's scalar types. Each parses the usual spellings, and its errors say how to write the value."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, WithJsonSchema

from governor.contracts import conditions, domains
from governor.errors import ProtocolError
from governor.failures import codes
from governor.protocol import actions
from governor.protocol.base import is_glob
from governor.util.error_text import COMMA_HINT, QUOTES_HINT, did_you_mean, has_typographic_quotes, quoted

MAX_AMOUNT = 1_000_000
"""The ledger counts billionths, which stay exact up to here in every store."""
MAX_NUMBER = 10**15
CONTENT_KINDS = ("secrets", "payment_cards", "emails", "ibans", "us_ssns")
PLACEHOLDERS = ("resource", "step", "code", "message")
BUILT_IN_SOURCES = ("user", "prompt")
"""The sources in `grounded` that are not tools."""

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_PLAIN_WORDS = re.compile(r"[A-Za-z][A-Za-z ,_-]*")
_KIND_BY_WORD = {kind.rpartition("_")[2].removesuffix("s"): kind for kind in CONTENT_KINDS}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNITS = {
    unit: Decimal(seconds)
    for units, seconds in {
        "ms millisecond milliseconds": "0.001",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
        "w week weeks": "604800",
    }.items()
    for unit in units.split()
}


def parse_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float | Decimal):
        return str(value).strip()
    if isinstance(value, dict):
        raise ValueError("Expected a single value, not a mapping. Quote text that has `: ` or `{` in it.")
    raise ValueError(f"Expected a single value, not a {type(value).__name__}.")


def parse_name(value: object) -> str:
    text = parse_text(value)
    if has_typographic_quotes(text):
        raise ValueError(QUOTES_HINT)
    if not text or not text.isprintable():
        raise ValueError(f"{quoted(text)} is empty or has a tab or another invisible character. Retype it.")
    return text


def parse_list_name(value: object) -> str:
    text = parse_name(value)
    if "," in text:
        raise ValueError(f"{quoted(text)} is several names. Write a list as [first, second].")
    return text


def _parse_step_name(value: object) -> str:
    text = parse_list_name(value)
    if is_glob(text):
        raise ValueError(f"{quoted(text)} is a glob, which does not work here. Name the tool or node.")
    return text


def _parse_source(value: object) -> str:
    text = _parse_step_name(value)
    return text.lower() if text.lower() in BUILT_IN_SOURCES else text


def _parse_word(value: object) -> str:
    text = parse_name(value).upper()
    if not re.fullmatch(r"\w[\w.-]*", text):
        raise ValueError(f"{quoted(value)} is not one word. Use letters, digits and underscores.")
    return text


def _parse_code(value: object) -> str:
    text = _parse_word(value)
    return codes.ALIASES.get(text, text)


def _parse_scope(value: object) -> str:
    text = parse_list_name(value)
    return text.lower() if text.lower() in ("thread", "task") else text


def _parse_flag(value: object) -> bool:
    if (flag := _FLAGS.get(parse_name(value).lower())) is None:
        raise ValueError(f"{quoted(value)} is neither true nor false. Write one of those.")
    return flag


def _parse_number(value: object, maximum: int = MAX_NUMBER) -> Decimal:
    text = parse_name(value)
    if re.search(r"\d,\d", text):
        raise ValueError(f"{quoted(text)} has a comma. {COMMA_HINT}")
    if re.fullmatch(r"[-+]?\.?(nan|inf|infinity)", text, re.IGNORECASE):
        raise ValueError(f"{quoted(text)} is not a finite number. For no limit, leave the key out.")
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not a number. Write digits, such as 10 or 0.5.")
    number = Decimal(text)
    if number < 0:
        raise ValueError(f"{quoted(text)} is negative. Write 0 or more; for no limit, leave the key out.")
    if number > maximum:
        raise ValueError(f"{quoted(text)} is above the limit of {maximum:,}. Write a smaller number.")
    return number.copy_abs()


def _parse_count(value: object) -> int:
    number = _parse_number(value)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", parse_text(value)):
        raise ValueError(f"{quoted(value)} seems to have a thousands separator. Write digits only.")
    if number != int(number):
        raise ValueError(f"{quoted(value)} is not a whole number. Round it.")
    return int(number)


def _positive(parse: Callable[[object], float]) -> Callable[[object], float]:
    def parse_positive(value: object) -> float:
        if number := parse(value):
            return number
        raise ValueError("Zero is not allowed here. Write more than 0, or leave the key out.")

    return parse_positive


def _parse_usd(value: object) -> Decimal:
    digits = re.sub(r"^(\$|usd) ?| ?(\$|usd)$", "", parse_text(value), flags=re.IGNORECASE)
    return _parse_number(digits or value, MAX_AMOUNT)


def _parse_fraction(value: object) -> float:
    text = parse_text(value)
    number = _parse_number(text[:-1]) / 100 if text.endswith("%") else _parse_number(text)
    if number > 1:
        raise ValueError(f"{quoted(text)} is above 100%. Write a fraction such as 0.8 or 80%.")
    return float(number)


def _parse_seconds(value: object) -> float:
    text = parse_name(value).lower()
    digits = text.rstrip("abcdefghijklmnopqrstuvwxyz")
    unit = text[len(digits) :]
    if not digits.strip("+-.") or not unit:
        return float(_parse_number(text))
    if unit not in _UNITS:
        raise ValueError(f"{quoted(unit)} is not a unit of time. Use seconds, minutes, hours, days or weeks.")
    return float(_parse_number(digits) * _UNITS[unit])


def _parse_period(value: object) -> float:
    seconds = _parse_seconds(value)
    if not parse_text(value)[-1].isalpha():
        raise ValueError(f"{quoted(value)} has no unit. Write it like `7 days` or `90 seconds`.")
    return seconds


def parse_rate(value: object) -> object:
    """Parse `1 call per 2 seconds` or `30/minute` as the fields of a RateLimit."""
    if not isinstance(value, str | int | float | Decimal):
        return value
    text = " ".join(parse_name(value).lower().split())
    match = re.fullmatch(r"([^\sa-z/]+) ?(?:calls?|requests?)? ?(?:/|per |every ) ?(.*[a-z])", text)
    if not match:
        raise ValueError(
            f"{quoted(value)} is not a rate. Write it like `1 call per 2 seconds` or `30/minute`."
        )
    calls, period = match.groups()
    return {"calls": calls, "period": f"1 {period}" if period.isalpha() else period}


def _parse_version(value: object) -> str:
    if not re.fullmatch(r"1(\.0){0,2}", parse_name(value)):
        comma = f" {COMMA_HINT}" if "," in parse_text(value) else ""
        raise ValueError(
            f'Version {quoted(value)} is not supported. Write "1.0", or upgrade Governor.{comma}'
        )
    return "1.0"


def _parse_message(value: object) -> str:
    text = parse_text(value)
    rest = re.sub(rf"\{{({'|'.join(PLACEHOLDERS)})\}}", "", text)
    if unknown := re.search(r"\{[^{}]*\}|[{}]", rest):
        hint = did_you_mean(unknown[0], (f"{{{placeholder}}}" for placeholder in PLACEHOLDERS))
        raise ValueError(f"{quoted(unknown[0])} is not a placeholder. {hint}")
    return text


def _parse_regex(value: object) -> str:
    try:
        return re.compile(parse_text(value)).pattern
    except re.error as error:
        raise ValueError(f"{quoted(value)} is not a regular expression: {error}.") from None


def _parse_denied_content(value: object) -> str:
    """One of `CONTENT_KINDS`, or else a regular expression."""
    if isinstance(value, dict):
        if [str(name).lower() for name in value] != ["pattern"] or None in value.values():
            raise ValueError("A mapping here has one key. Write `{pattern: ...}` with a regular expression.")
        pattern = _parse_regex(*value.values())
        pattern = f"(?:{pattern})" if _PLAIN_WORDS.fullmatch(pattern) else pattern  # so that it is no name
    elif (pattern := parse_text(value)).lower() in CONTENT_KINDS:
        return pattern.lower()
    elif _PLAIN_WORDS.fullmatch(pattern):
        _reject_misspelt_kind(pattern)
    if "\xa0" in pattern:
        raise ValueError(
            "This pattern has a no-break space, as pasted from a web page. Retype it as a plain space."
        )
    if re.fullmatch(_parse_regex(pattern), ""):
        raise ValueError(f"{quoted(pattern)} matches empty text, and so every call. Write `+` for `*`.")
    return unicodedata.normalize("NFC", pattern)


def _reject_misspelt_kind(text: str) -> None:
    words = re.split(r"[\s,_-]+", text.lower())
    if "," in text:
        raise ValueError(f"{quoted(text)} is several names. Write a list as [first, second].")
    close = difflib.get_close_matches("_".join(words)[:100], CONTENT_KINDS, n=1, cutoff=0.75)
    if not close and (len(words) == 1 or (text.islower() and " " not in text)):
        close = [_KIND_BY_WORD[stem] for word in words if (stem := word.removesuffix("s")) in _KIND_BY_WORD]
    if close:
        hint = f"Did you mean `{close[0]}`? To deny this very text, write `{{pattern: ...}}`."
        raise ValueError(f"{quoted(text)} is not a kind of content. {hint}")


def _condition_parser(variables: Collection[str]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        source = parse_text(value)
        if source.lower() in ("true", "false", "yes", "no"):
            return parse_text(_FLAGS[source.lower()])
        try:
            return conditions.Condition(source, variables).source
        except ProtocolError as error:
            raise ValueError(str(error)) from None

    return parse


def one_of(*choices: str, none: str | None = None) -> BeforeValidator:
    """A word from `choices` in any letter case. The word given as `none` means no value."""
    by_lowercase: dict[str, str | None] = {choice.lower(): choice for choice in choices}
    if none:
        by_lowercase[none] = None

    def parse(value: object) -> str | None:
        if value is None:
            return None
        if (word := parse_name(value).lower()) not in by_lowercase:
            raise ValueError(f"{quoted(value)} is not a choice here. {did_you_mean(word, choices)}")
        return by_lowercase[word]

    any_case = "|".join(re.sub("[a-z]", lambda m: f"[{m[0]}{m[0].upper()}]", word) for word in by_lowercase)
    schema = {"anyOf": [{"enum": list(choices)}, {"type": "string", "pattern": f"^({any_case})$"}]}
    return BeforeValidator(parse, json_schema_input_type=Annotated[str, WithJsonSchema(schema)])


def parsed_by(parse: Callable[[Any], object], *types: str, **keywords: Any) -> BeforeValidator:
    """A validator that calls `parse`. The JSON Schema allows the value in any of `types`."""
    schema = {"type": list(types), **keywords}
    return BeforeValidator(parse, json_schema_input_type=Annotated[str, WithJsonSchema(schema)])


def _numeric(parse: Callable[[object], object], **bounds: float) -> BeforeValidator:
    return parsed_by(parse, "number", "string", minimum=0, pattern=r"^[^,]*\d[^,]*$|^$", **bounds)


_SCALARS = ("string", "number", "boolean")

Text = Annotated[str, parsed_by(parse_text, *_SCALARS)]
Title = Annotated[str, parsed_by(parse_name, *_SCALARS)]
Name = Annotated[str, parsed_by(parse_list_name, *_SCALARS)]
Names = tuple[Name, ...]
StepName = Annotated[str, parsed_by(_parse_step_name, *_SCALARS)]
Sources = tuple[Annotated[str, parsed_by(_parse_source, *_SCALARS, examples=[*BUILT_IN_SOURCES])], ...]
Scope = Annotated[str, parsed_by(_parse_scope, "string")]
Version = Annotated[str, parsed_by(_parse_version, "string", "number", examples=["1.0"])]
Message = Annotated[str, parsed_by(_parse_message, "string")]
Regex = Annotated[str, parsed_by(_parse_regex, "string")]
DeniedContent = Annotated[
    str, parsed_by(_parse_denied_content, "string", "object", examples=[*CONTENT_KINDS])
]
Flag = Annotated[bool, parsed_by(_parse_flag, "boolean", "string")]
Domain = Annotated[str, parsed_by(lambda value: domains.pattern(parse_list_name(value)), "string")]

Code = Annotated[str, parsed_by(_parse_code, "string", examples=[*codes.GROUPS, *codes.LEVELS])]
StateName = Annotated[str, parsed_by(_parse_word, "string")]
AnyState = Annotated[str, parsed_by(lambda value: "*" if value == "*" else _parse_word(value), "string")]
Action = Annotated[str, one_of(*actions.ACTION_KINDS)]
Policy = Annotated[str, one_of(*actions.POLICY_ACTIONS)]

Count = Annotated[int, _numeric(_parse_count, multipleOf=1)]
PositiveCount = Annotated[int, _numeric(_positive(_parse_count), multipleOf=1, exclusiveMinimum=0)]
Number = Annotated[float, _numeric(lambda value: float(_parse_number(value)))]
Fraction = Annotated[float, _numeric(_parse_fraction, maximum=1)]
Usd = Annotated[Decimal, _numeric(_parse_usd, maximum=MAX_AMOUNT)]
CreditAmount = Annotated[Decimal, _numeric(lambda raw: _parse_number(raw, MAX_AMOUNT), maximum=MAX_AMOUNT)]
Seconds = Annotated[float, _numeric(_parse_seconds)]
PositiveSeconds = Annotated[float, _numeric(_positive(_parse_seconds), exclusiveMinimum=0)]
Period = Annotated[
    float,
    parsed_by(_positive(_parse_period), "string"),
    PlainSerializer(lambda seconds: f"{seconds} seconds"),
]

CelBefore = Annotated[str, parsed_by(_condition_parser(conditions.BEFORE_CALL), *_SCALARS)]
CelAfter = Annotated[str, parsed_by(_condition_parser(conditions.AFTER_CALL), *_SCALARS)]
CelInAction = Annotated[str, parsed_by(_condition_parser(conditions.ACTION_VARIABLES), *_SCALARS)]


class Verbatim:
    """Marks JSON data that is kept as written: its nulls, empty values and letter case are significant."""


Json = Annotated[Any, Verbatim]
Schema = Annotated[dict[str, Any] | bool | None, Verbatim]
