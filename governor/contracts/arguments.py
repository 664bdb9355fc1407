"""The arguments that a tool will really get, after defaults, coercion and validators.

A validator or a default factory may give another value each time. So a call is parsed once, and the tool is given the
result. Where it has to be parsed again, the values that were judged before are put back.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from governor.contracts.argument_view import (
    ABSENT,
    ArgumentPath,
    ArgumentView,
    convert_like,
    field_values,
    key_text,
    reads_same,
)
from governor.util import typed_json
from governor.util.serialization import is_json, to_jsonable

PinnedValues = Mapping[ArgumentPath, Any]
"""How the arguments at some paths must read."""
_SCALARS = (type(None), str, bytes, int, float, bool, Decimal, UUID, date, datetime, time, timedelta)


@dataclass(frozen=True, slots=True)
class ArgumentParser:
    """How one tool turns what it is sent into what its function is called with."""

    parse: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    """Returns the values by name, without the injected ones. Raises whatever the tool would."""
    schema: Any = None
    """A class with fields, or a JSON Schema."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Those of the function itself."""
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    version: Callable[[], str | None] | None = None
    """Identifies the tool's definition. Without it, stored values cannot take the place of parsing."""


class Arguments:
    """One call's arguments: as they were sent, as the tool gets them, and as rules read them."""

    error: Exception | None = None
    """Why they cannot be parsed. Rules then read what was sent, and the tool must not run."""

    def __init__(
        self,
        parser: ArgumentParser,
        sent: Mapping[str, Any],
        pinned: PinnedValues | None = None,
        values: Mapping[str, Any] | None = None,
    ) -> None:
        self.parser, self.sent = parser, sent
        try:
            self._values = dict(parser.parse(sent) if values is None else values)
        except Exception as error:  # A validator can raise anything.
            self._values, self.error = dict(sent), error
        self.view = self._read()
        changed = {path: data for path, data in (pinned or {}).items() if not self._reads_as(path, data)}
        if changed and self.error is None:
            for path, data in changed.items():
                self._values = _put(self._values, self.view.data, path, data)
            defaulted, self.view = self.view.defaulted, self._read()
            self.view.defaulted = defaulted

    @property
    def values(self) -> dict[str, Any]:
        """What to call the tool's function with. Raises `error`."""
        if self.error is not None:
            raise self.error
        return dict(self._values)

    def matches(self, pinned: PinnedValues) -> bool:
        return all(self._reads_as(path, data) for path, data in pinned.items())

    def for_retry(self) -> "Arguments":
        """The same arguments, even if the tool has changed them in place."""
        return self if self._is_intact() else Arguments(self.parser, self.sent, _pin_all(self.view.data))

    def dump(self) -> dict[str, Any]:
        """JSON data for `load`."""
        saved = {"args": to_jsonable(self.view.data) or {}}
        with suppress(RecursionError):
            if (
                self.parser.version
                and self.error is None
                and _is_storable(self._values)
                and self._is_intact()
            ):
                return {**saved, "values": typed_json.dump(self._values), "version": self.parser.version()}
        return saved

    @classmethod
    def load(cls, parser: ArgumentParser, sent: Mapping[str, Any], saved: Mapping[str, Any]) -> "Arguments":
        """The arguments that were dumped, as far as the tool can still take them."""
        is_current = parser.version and saved.get("version") and saved["version"] == parser.version()
        values = typed_json.load(saved["values"]) if is_current else None
        return cls(parser, sent, _pin_all(saved["args"]), values)

    def _read(self) -> ArgumentView:
        parser = self.parser
        if self.error is not None:
            return ArgumentView(self._values, self.sent, None, {})
        return ArgumentView({**parser.defaults, **self._values}, self.sent, parser.schema, parser.aliases)

    def _is_intact(self) -> bool:
        return reads_same(self._read().data, self.view.data)

    def _reads_as(self, path: ArgumentPath, wanted: Any) -> bool:
        return reads_same(value_at(self.view.data, path), wanted)


def value_at(data: Any, path: ArgumentPath) -> Any:
    for part in path:
        if isinstance(data, list) and isinstance(part, int) and part < len(data):
            data = data[part]
        else:
            data = data.get(part, ABSENT) if isinstance(data, dict) else ABSENT
    return data


def _pin_all(data: Mapping[str, Any]) -> PinnedValues:
    return {(name,): value for name, value in data.items()}


def _is_storable(value: Any) -> bool:
    """Whether it loads as it was. A model would lose which of its fields were set, and a time its zone's name."""
    if type(value) in (dict, list, tuple, set, frozenset):
        return all(map(_is_storable, value.items() if isinstance(value, dict) else value))
    return type(value) in _SCALARS and getattr(value, "tzinfo", None) in (None, UTC)


def _put(value: Any, seen: Any, path: ArgumentPath, wanted: Any) -> Any:
    """A copy of `value`, which reads as `seen`, that reads as `wanted` at `path`. Unchanged if there is none."""
    if not path:
        return _replace(value, seen, wanted)
    key, inner = path[0], value_at(seen, path[:1])
    if inner is ABSENT:
        return value
    if isinstance(key, int):
        if type(value) not in (list, tuple):
            return value
        return type(value)(
            _put(item, inner, path[1:], wanted) if at == key else item for at, item in enumerate(value)
        )
    if isinstance(value, dict):
        own = next((each for each in value if key_text(each) == key), key)
        copied = copy.copy(value)
        copied[own] = _put(value.get(own, inner), inner, path[1:], wanted)
        return copied
    if key not in (fields := field_values(value) or {}):
        return value
    copied = copy.copy(value)
    if hasattr(copied, "__dict__"):  # pydantic 1 shares it with the copy.
        object.__setattr__(copied, "__dict__", dict(vars(copied)))
    object.__setattr__(copied, key, _put(fields[key], inner, path[1:], wanted))
    return copied


def _replace(value: Any, seen: Any, wanted: Any) -> Any:
    if reads_same(seen, wanted):
        return value
    if isinstance(value, dict | list) and value and is_json(value):
        return copy.deepcopy(wanted)
    if isinstance(wanted, dict | list) and not isinstance(value, set | frozenset):
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            value = _put(value, seen, (key,), wanted[key])
        return value
    return value if (converted := convert_like(value, wanted)) is ABSENT else converted
