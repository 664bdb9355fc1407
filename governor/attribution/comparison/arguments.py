"""Hashes the arguments of writes, so that two calls can be compared although only previews of them are stored."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from governor.attribution.comparison.run_values import mask_run_values
from governor.detectors.regions import REDACTED
from governor.records import ALL_ARGUMENTS, Step
from governor.telemetry.recorder import StepListener
from governor.telemetry.step_record import PREVIEW_CHARACTERS, StepRecord
from governor.util.serialization import canonical_json, children, maybe_parse_json

WORDING = "wording"
"""Stands for free text, and for its hash."""
MAX_HASHED_BYTES = 2**18
MAX_NAMED_ARGUMENTS = 32
MAX_TEXT_READ = 2_000
MIN_PROSE_WORDS = 8

_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PROSE_NAME = re.compile(
    "comment|description|explanation|feedback|justification|memo|notes?|rationale|reason|reasoning|summary|thought"
)
_TEXT_NAME = re.compile(
    "answer|body|content|instructions|message|msg|question|reply|response|subject|text|title"
)
"""Unlike prose, these may hold code or data."""
_EXACT_NAME = re.compile("address|cmd|code|command|expression|name|path|query|script|sql|statement")
_PER_CALL_NAME = re.compile(
    r"idempotency.?(key|token)|(request|correlation|trace).?id|client.?token|nonce", re.IGNORECASE
)
_CODE = re.compile(r"[={}]|\w\((?!e?s\))")
_WORD = re.compile(r"\W*[^\W\d_]+(?:\W[^\W\d_]+)*\W*")
_NUMBERS = (int, float)
_SHORT_DIGITS, _LONG_DIGITS = 4, 16


class ArgumentHashListener(StepListener):
    """Adds `argument_hashes` to each call of a tool that may write."""

    def annotate(self, record: StepRecord, step: Step) -> dict[str, Any]:
        data = record.input.data
        if step.kind != "tool" or step.read_only or data is None or len(data) > MAX_HASHED_BYTES:
            return {}
        try:
            arguments = from_json(data)
            hashes = hash_arguments(
                mask_run_values(arguments, step), record.definition() if record.definition else {}
            )
        except Exception:  # Such as a schema that cannot be built. The call is then compared by `input_hash`.
            return {}
        kept = {
            name: each
            for name, each in hashes.items()
            if name == ALL_ARGUMENTS or _may_keep(name, arguments, record, step)
        }
        return {"argument_hashes": kept}


def _may_keep(name: str, arguments: dict[str, Any], record: StepRecord, step: Step) -> bool:
    """A short value can be guessed from its own hash, so what the privacy settings hide gets none."""
    if step.input is None:
        return False
    if is_whole(step.input):
        return True
    value = canonical_json({name: arguments[name]}) or b""
    return REDACTED not in record.run.redactor.redact_json(value, 8 * PREVIEW_CHARACTERS)


def is_whole(preview: str) -> bool:
    """Whether a preview is neither cut short nor redacted."""
    return not preview.endswith("…") and REDACTED not in preview


def hash_arguments(arguments: Any, definition: Mapping[str, Any]) -> dict[str, str]:
    """Hashes that are equal for calls that ask for the same thing. `definition` is the tool's, if it is known."""
    schema = definition.get("parameters") or {}
    if not isinstance(arguments, dict):
        return {ALL_ARGUMENTS: _hash(arguments, _LONG_DIGITS)}
    has_text = not all(type(value) in _NUMBERS for value in arguments.values())
    properties, choices = schema.get("properties", {}), _choices(schema) if has_text else frozenset()
    values = {
        name: normalize(_as_declared(value, properties.get(name), schema), name, choices)
        for name, value in arguments.items()
        if value != _default(properties.get(name))
    }
    named = list(values.items())[:MAX_NAMED_ARGUMENTS]
    hashes = {name: WORDING if value == WORDING else _hash(value, _SHORT_DIGITS) for name, value in named}
    return hashes | {
        ALL_ARGUMENTS: _hash({name: each for name, each in values.items() if each != WORDING}, _LONG_DIGITS)
    }


def has_only_wording(call: Step) -> bool:
    """Whether a call has no argument that is compared."""
    return call.argument_hashes.get(ALL_ARGUMENTS) == _hash({}, _LONG_DIGITS)


def normalize(value: Any, name: str, choices: frozenset[str] = frozenset()) -> Any:
    """The value without what does not matter: wording, nulls, a trailing `.0`, and the order of a list."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        value = maybe_parse_json(value)
    if isinstance(value, dict):
        return {key: normalize(item, key, choices) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        items = [normalize(item, name, choices) for item in value]
        # A list of numbers is more likely a point or a range than a set.
        return items if all(type(item) in _NUMBERS for item in items) else sorted(items, key=_encode)
    if isinstance(value, str):
        return WORDING if value not in choices and _is_wording(value, name) else value.strip()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def name_words(name: str) -> list[str]:
    """The words of a name in snake case, camel case or with any separator."""
    return [word.lower() for word in _NAME_WORD.findall(name)]


def _is_wording(text: str, name: str) -> bool:
    """Whether two right calls may well differ in it: free text, or a value that is new for each call."""
    if _PER_CALL_NAME.fullmatch(name):
        return True
    last_word = "".join(name_words(name)[-1:])
    tokens = [each for each in text[:MAX_TEXT_READ].split() if "://" not in each]
    words = [each for each in tokens if _WORD.fullmatch(each)]
    is_prose = _PROSE_NAME.fullmatch(last_word)
    if is_prose and len(words) > 1:
        return True
    if _EXACT_NAME.fullmatch(last_word) or 2 * len(words) <= len(tokens) or any(map(_CODE.search, tokens)):
        return False
    if is_prose or _TEXT_NAME.fullmatch(last_word):
        return len(words) > 1 or not text.isascii()  # Some scripts have no spaces.
    return len(words) >= MIN_PROSE_WORDS and 2 * sum(map(str.islower, words)) > len(words)


def _as_declared(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """The value without the fields that have their default, or that a model added to those in the schema."""
    if isinstance(schema, dict) and "$ref" in schema:
        schema = root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"))
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_as_declared(item, schema.get("items"), root) for item in value]
    if not (isinstance(value, dict) and (fields := schema.get("properties"))):
        return value
    return {
        key: _as_declared(item, fields.get(key), root)
        for key, item in value.items()
        if (key in fields or schema.get("additionalProperties")) and item != _default(fields.get(key))
    }


def _default(schema: Any) -> Any:
    return schema.get("default") if isinstance(schema, dict) else None


def _choices(schema: Any) -> frozenset[str]:
    """The strings in all of a schema's enums. They are exact values, however much they read like prose."""
    found, queue = set[str](), [schema]
    for each in queue:  # The loop appends to the queue.
        if isinstance(each, dict) and isinstance(each.get("enum"), list):
            found.update(choice for choice in each["enum"] if isinstance(choice, str))
        queue += children(each)
    return frozenset(found)


def _encode(value: Any) -> bytes:
    return canonical_json(value) or b""


def _hash(value: Any, digits: int) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()[:digits]
