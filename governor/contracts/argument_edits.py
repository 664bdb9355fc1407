"""Turns a person's edit of the parsed arguments back into input for the tool.

The values that they left alone have been through the validators already. For those, the first input is sent again.
"""

from collections.abc import Mapping
from typing import Any

from governor.contracts.argument_view import ABSENT, ArgumentPath, ArgumentView, reads_same


class ArgumentEdit:
    def __init__(self, view: ArgumentView, sent: Any, shown: Any, edited: Mapping[str, Any]) -> None:
        """`shown` is what `sent` was parsed to, and `view` knows its defaults and aliases."""
        self._view = view
        self.unchanged: dict[ArgumentPath, Any] = {}
        """The values that must read as they were shown."""
        self.input = self._fields(edited, shown, sent, ())

    def _value(self, new: Any, old: Any, sent: Any, path: ArgumentPath) -> Any:
        """`ABSENT` for a default that stays one."""
        if reads_same(new, old):
            self.unchanged[path] = old
            if path in self._view.defaulted:
                return ABSENT
            return new if sent is ABSENT else sent
        if isinstance(new, list) and isinstance(old, list):
            return self._items(new, old, sent, path)
        return self._fields(new, old, sent, path) if isinstance(new, Mapping) else new

    def _fields(self, new: Mapping[str, Any], old: Any, sent: Any, path: ArgumentPath) -> dict[str, Any]:
        old, sent = (each if isinstance(each, Mapping) else {} for each in (old, sent))
        defaults = {key: item for key, item in old.items() if (*path, key) in self._view.defaulted}
        result = {}
        for key, item in {**defaults, **new}.items():
            names = (*self._view.aliases_of((*path, key)), key)
            if key not in new and not new.keys().isdisjoint(names):
                continue  # The edit has it under an alias.
            name = next(filter(sent.__contains__, names), names[0])
            result[name] = self._value(item, old.get(key, ABSENT), sent.get(name, ABSENT), (*path, key))
        return {name: value for name, value in result.items() if value is not ABSENT}

    def _items(self, new: list[Any], old: list[Any], sent: Any, path: ArgumentPath) -> list[Any]:
        sent = sent if isinstance(sent, list) and len(sent) == len(old) else [ABSENT] * len(old)
        result = []
        for at, item in enumerate(new):
            # An item is found by its value, since others may have been added or removed before it.
            if item in old and old[at : at + 1] != [item]:
                before = item, sent[old.index(item)]
            else:
                before = (old[at], sent[at]) if item in old or len(new) == len(old) else (ABSENT, ABSENT)
            result.append(self._value(item, *before, (*path, at)))
        return result
