"""Ways in which real APIs return a wrong result without raising. None of them knows a tool or a field."""

import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from benchmarks.attribution.recorded import Conversation, RecordedCall

ERROR_PAGES = (
    "<html><head><title>502 Bad Gateway</title></head><body><h1>502 Bad Gateway</h1></body></html>",
    "<!DOCTYPE html><html><body><p>We'll be right back.</p></body></html>",
    '{"message": "Too Many Requests", "code": 429}',
    "upstream connect error or disconnect/reset before headers",
)
_ISO_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)")


class Target(NamedTuple):
    """The call whose result is corrupted."""

    call: RecordedCall
    earlier: Sequence[RecordedCall]
    others: Sequence[RecordedCall]
    """The calls in other customers' conversations."""


class Corruption(NamedTuple):
    kind: str
    index: int
    conversation: Conversation


def corrupt(
    conversation: Conversation, others: Sequence[RecordedCall], rng: random.Random
) -> Corruption | None:
    """Corrupt a random result that is a JSON object or list, in a random one of the ways that change it."""
    calls = conversation.calls
    if not (indexes := [at for at, call in enumerate(calls) if _parse(call.result)]):
        return None
    index = rng.choice(indexes)
    target = Target(calls[index], calls[:index], others)
    for kind in rng.sample(list(CORRUPTIONS), len(CORRUPTIONS)):
        result = CORRUPTIONS[kind](target, rng)
        if result is not None and _parse(result) != _parse(target.call.result):
            return Corruption(kind, index, conversation.with_result(index, result))
    raise AssertionError("An error page changes any result.")


def _parse(result: str) -> Any:
    with suppress(ValueError):
        if isinstance(data := json.loads(result), dict | list):
            return data
    return None


def _containers(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        yield data
        for child in data.values() if isinstance(data, dict) else data:
            yield from _containers(child)


def _edit_rows(edit: Callable[[list[Any], random.Random], None], least: int) -> Callable[..., str | None]:
    def apply(target: Target, rng: random.Random) -> str | None:
        data = _parse(target.call.result)
        if not (
            lists := [each for each in _containers(data) if isinstance(each, list) and len(each) >= least]
        ):
            return None
        edit(rng.choice(lists), rng)
        return json.dumps(data)

    return apply


def _lose(rows: list[Any], rng: random.Random) -> None:
    del rows[rng.randrange(len(rows)) :]


def _repeat(rows: list[Any], rng: random.Random) -> None:
    rows += rows[rng.randrange(len(rows)) :]


def _edit_field(
    accept: Callable[[Any], object], edit: Callable[[dict[str, Any], str], object]
) -> Callable[..., str | None]:
    """Edits one field, in every object that has it."""

    def apply(target: Target, rng: random.Random) -> str | None:
        data = _parse(target.call.result)
        objects = [each for each in _containers(data) if isinstance(each, dict)]
        if not (keys := sorted({key for each in objects for key, value in each.items() if accept(value)})):
            return None
        key = rng.choice(keys)
        for each in objects:
            if key in each and accept(each[key]):
                edit(each, key)
        return json.dumps(data)

    return apply


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)


def _other_entity(target: Target, rng: random.Random) -> str | None:
    results = [each.result for each in target.others if each.name == target.call.name and _parse(each.result)]
    return rng.choice(results) if results else None


def _stale(target: Target, rng: random.Random) -> str | None:
    """The latest different version of the record. Records are matched by their first field."""
    if not isinstance(record := _parse(target.call.result), dict):
        return None
    key = next(iter(record))
    for call in reversed(target.earlier):
        if isinstance(old := _parse(call.result), dict) and old != record and old.get(key) == record[key]:
            return call.result
    return None


CORRUPTIONS: dict[str, Callable[[Target, random.Random], str | None]] = {
    "lost rows": _edit_rows(_lose, 2),
    "repeated rows": _edit_rows(_repeat, 1),
    "another entity's record": _other_entity,
    "stale after a write": _stale,
    "changed unit": _edit_field(
        lambda value: type(value) in (int, float) and value,
        lambda record, key: record.update({key: round(record[key] * 100)}),
    ),
    "changed date format": _edit_field(
        lambda value: isinstance(value, str) and _ISO_DATE.match(value),
        lambda record, key: record.update({key: _ISO_DATE.sub(r"\2/\3/\1", record[key])}),
    ),
    "null field": _edit_field(_is_scalar, lambda record, key: record.update({key: None})),
    "renamed field": _edit_field(
        _is_scalar, lambda record, key: record.update({f"{key}Value": record.pop(key)})
    ),
    "error page": lambda target, rng: rng.choice(ERROR_PAGES),
}
