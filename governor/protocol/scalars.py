"""The types of a protocol's single values. Each reads the usual spellings, or says how to write the value."""

import re
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, WithJsonSchema

from governor.contracts import conditions, domains
from governor.errors import ProtocolError
from governor.failures import codes
from governor.protocol import actions
from governor.protocol.base import is_glob
from governor.util.messages import DECIMAL_COMMA, STRAIGHTEN, did_you_mean, has_typographic_quotes, quoted

MAX_AMOUNT = 1_000_000
"""The ledger counts billionths, which stay exact up to here in every store."""
MAX_NUMBER = 10**15
PLACEHOLDERS = ("resource", "step", "code", "message")

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?", re.ASCII | re.IGNORECASE)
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


def text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float | Decimal):
        return str(value).strip()
    if isinstance(value, dict):
        raise ValueError("Expected a single value, not a mapping. Quote text that has `: ` or `{` in it.")
    raise ValueError(f"Expected a single value, not a {type(value).__name__}.")


def name(value: object) -> str:
    written = text(value)
    if has_typographic_quotes(written):
        raise ValueError(STRAIGHTEN)
    if not written or not written.isprintable():
        raise ValueError(
            f"{quoted(written)} is empty or has a tab or another invisible character. Retype it."
        )
    return written


def listed_name(value: object) -> str:
    written = name(value)
    if "," in written:
        raise ValueError(f"{quoted(written)} is several names. Write a list as [first, second].")
    return written


def _step(value: object) -> str:
    written = listed_name(value)
    if is_glob(written):
        raise ValueError(f"{quoted(written)} is a glob, which does not work here. Name the tool or node.")
    return written


def _word(value: object) -> str:
    written = name(value).upper()
    if not re.fullmatch(r"\w[\w.-]*", written):
        raise ValueError(f"{quoted(value)} is not one word. Use letters, digits and underscores.")
    return written


def _code(value: object) -> str:
    written = _word(value)
    return codes.SPELLINGS.get(written, written)


def _scope(value: object) -> str:
    written = listed_name(value)
    return written.lower() if written.lower() in ("thread", "task") else written


def _flag(value: object) -> bool:
    if (flag := _FLAGS.get(name(value).lower())) is None:
        raise ValueError(f"{quoted(value)} is neither true nor false. Write one of those.")
    return flag


def _number(value: object, most: int = MAX_NUMBER) -> Decimal:
    written = name(value)
    if re.search(r"\d,\d", written):
        raise ValueError(f"{quoted(written)} has a comma. {DECIMAL_COMMA}")
    if re.fullmatch(r"[-+]?\.?(nan|inf|infinity)", written, re.IGNORECASE):
        raise ValueError(f"{quoted(written)} is not a finite number. For no limit, leave the key out.")
    if not _NUMBER.fullmatch(written):
        raise ValueError(f"{quoted(written)} is not a number. Write digits, such as 10 or 0.5.")
    number = Decimal(written)
    if number < 0:
        raise ValueError(f"{quoted(written)} is negative. Write 0 or more; for no limit, leave the key out.")
    if number > most:
        raise ValueError(f"{quoted(written)} is above the limit of {most:,}. Write a smaller number.")
    return number.copy_abs()


def _count(value: object) -> int:
    number = _number(value)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text(value)):
        raise ValueError(f"{quoted(value)} seems to have a thousands separator. Write digits only.")
    if number != int(number):
        raise ValueError(f"{quoted(value)} is not a whole number. Round it.")
    return int(number)


def _above_zero(read: Callable[[object], float]) -> Callable[[object], float]:
    def read_above_zero(value: object) -> float:
        if number := read(value):
            return number
        raise ValueError("Zero cannot work here. Write more than 0, or leave the key out.")

    return read_above_zero


def _usd(value: object) -> Decimal:
    digits = re.sub(r"^(\$|usd) ?| ?(\$|usd)$", "", text(value), flags=re.IGNORECASE)
    return _number(digits or value, MAX_AMOUNT)


def _fraction(value: object) -> float:
    written = text(value)
    number = _number(written[:-1]) / 100 if written.endswith("%") else _number(written)
    if number > 1:
        raise ValueError(f"{quoted(written)} is more than the whole. Write a share such as 0.8 or 80%.")
    return float(number)


def _seconds(value: object) -> float:
    written = name(value).lower()
    digits = written.rstrip("abcdefghijklmnopqrstuvwxyz")
    unit = written[len(digits) :]
    if not digits.strip("+-.") or not unit:
        return float(_number(written))
    if unit not in _UNITS:
        raise ValueError(f"{quoted(unit)} is not a unit of time. Use seconds, minutes, hours, days or weeks.")
    return float(_number(digits) * _UNITS[unit])


def _period(value: object) -> float:
    seconds = _seconds(value)
    if not text(value)[-1].isalpha():
        raise ValueError(f"{quoted(value)} has no unit. Write it like `7 days` or `90 seconds`.")
    return seconds


def rate(value: object) -> object:
    """Read `1 call per 2 seconds` or `30/minute` as the fields of a RateLimit."""
    if not isinstance(value, str | int | float | Decimal):
        return value
    written = " ".join(name(value).lower().split())
    match = re.fullmatch(r"([^\sa-z/]+) ?(?:calls?|requests?)? ?(?:/|per |every ) ?(.*[a-z])", written)
    if not match:
        raise ValueError(
            f"{quoted(value)} is not a rate. Write it like `1 call per 2 seconds` or `30/minute`."
        )
    calls, period = match.groups()
    return {"calls": calls, "period": f"1 {period}" if period.isalpha() else period}


def _version(value: object) -> str:
    if not re.fullmatch(r"1(\.0){0,2}", name(value)):
        comma = f" {DECIMAL_COMMA}" if "," in text(value) else ""
        raise ValueError(
            f'Version {quoted(value)} is not supported. Write "1.0", or upgrade Governor.{comma}'
        )
    return "1.0"


def _message(value: object) -> str:
    written = text(value)
    rest = re.sub(rf"\{{({'|'.join(PLACEHOLDERS)})\}}", "", written)
    if stray := re.search(r"\{[^{}]*\}|[{}]", rest):
        mend = did_you_mean(stray[0], (f"{{{placeholder}}}" for placeholder in PLACEHOLDERS))
        raise ValueError(f"{quoted(stray[0])} is not a placeholder. {mend}")
    return written


def _regex(value: object) -> str:
    try:
        return re.compile(text(value)).pattern
    except re.error as error:
        raise ValueError(f"{quoted(value)} is not a regular expression: {error}.") from None


def _condition(variables: Collection[str]) -> Callable[[object], str]:
    def read(value: object) -> str:
        source = text(value)
        if source.lower() in ("true", "false", "yes", "no"):
            return text(_FLAGS[source.lower()])
        try:
            return conditions.Condition(source, variables).source
        except ProtocolError as error:
            raise ValueError(str(error)) from None

    return read


def one_of(*choices: str, none: str | None = None) -> BeforeValidator:
    """A word from `choices` in any letter case. The word `none` stands for no value."""
    spelled: dict[str, str | None] = {choice.lower(): choice for choice in choices}
    if none:
        spelled[none] = None

    def read(value: object) -> str | None:
        if value is None:
            return None
        if (word := name(value).lower()) not in spelled:
            raise ValueError(f"{quoted(value)} is not a choice here. {did_you_mean(word, choices)}")
        return spelled[word]

    any_case = "|".join(re.sub("[a-z]", lambda m: f"[{m[0]}{m[0].upper()}]", word) for word in spelled)
    schema = {"anyOf": [{"enum": list(choices)}, {"type": "string", "pattern": f"^({any_case})$"}]}
    return BeforeValidator(read, json_schema_input_type=Annotated[str, WithJsonSchema(schema)])


def written_as(read: Callable[[Any], object], *types: str, **keywords: Any) -> BeforeValidator:
    """A value that `read` reads, and that the JSON schema allows in any of `types`."""
    schema = {"type": list(types), **keywords}
    return BeforeValidator(read, json_schema_input_type=Annotated[str, WithJsonSchema(schema)])


def _numeric(read: Callable[[object], object], **bounds: float) -> BeforeValidator:
    return written_as(read, "number", "string", minimum=0, pattern=r"^[^,]*\d[^,]*$|^$", **bounds)


_SCALARS = ("string", "number", "boolean")

Text = Annotated[str, written_as(text, *_SCALARS)]
Title = Annotated[str, written_as(name, *_SCALARS)]
Name = Annotated[str, written_as(listed_name, *_SCALARS)]
Names = tuple[Name, ...]
StepName = Annotated[str, written_as(_step, *_SCALARS)]
Scope = Annotated[str, written_as(_scope, "string")]
Version = Annotated[str, written_as(_version, "string", "number", examples=["1.0"])]
Message = Annotated[str, written_as(_message, "string")]
Regex = Annotated[str, written_as(_regex, "string")]
Flag = Annotated[bool, written_as(_flag, "boolean", "string")]
Domain = Annotated[str, written_as(lambda value: domains.pattern(listed_name(value)), "string")]

Code = Annotated[str, written_as(_code, "string", examples=[*codes.GROUPS, *codes.LEVELS])]
StateName = Annotated[str, written_as(_word, "string")]
AnyState = Annotated[str, written_as(lambda value: "*" if value == "*" else _word(value), "string")]
Action = Annotated[str, one_of(*actions.ACTION_KINDS)]
Policy = Annotated[str, one_of(*actions.POLICIES)]

Count = Annotated[int, _numeric(_count, multipleOf=1)]
PositiveCount = Annotated[int, _numeric(_above_zero(_count), multipleOf=1, exclusiveMinimum=0)]
Number = Annotated[float, _numeric(lambda value: float(_number(value)))]
Fraction = Annotated[float, _numeric(_fraction, maximum=1)]
Usd = Annotated[Decimal, _numeric(_usd, maximum=MAX_AMOUNT)]
CreditAmount = Annotated[Decimal, _numeric(lambda value: _number(value, MAX_AMOUNT), maximum=MAX_AMOUNT)]
Seconds = Annotated[float, _numeric(_seconds)]
PositiveSeconds = Annotated[float, _numeric(_above_zero(_seconds), exclusiveMinimum=0)]
Period = Annotated[
    float, written_as(_above_zero(_period), "string"), PlainSerializer(lambda seconds: f"{seconds} seconds")
]

Before = Annotated[str, written_as(_condition(conditions.BEFORE), *_SCALARS)]
After = Annotated[str, written_as(_condition(conditions.AFTER), *_SCALARS)]
InAction = Annotated[str, written_as(_condition(conditions.IN_ACTION), *_SCALARS)]


class Verbatim:
    """Marks JSON data that is kept as written: its nulls, empty values and letter case mean something."""


Json = Annotated[Any, Verbatim]
Schema = Annotated[dict[str, Any] | bool | None, Verbatim]
