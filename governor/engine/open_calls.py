"""Finds which of the tool calls in a model's replies a function is being called for."""

import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from governor.adapter.calls import RequestedCall
from governor.util.serialization import to_jsonable
from governor.util.text_index import json_leaves

MAX_OPEN = 1000


class OpenCall(NamedTuple):
    step: str
    """The model step that requested it."""
    call: RequestedCall


@dataclass
class OpenCalls:
    """The tool calls that models have requested in one run, and that no function has been called for."""

    _open: deque[OpenCall] = field(default_factory=partial(deque, maxlen=MAX_OPEN))
    _added: dict[str, int] = field(default_factory=dict)
    """By model step, how many of its calls are known. A stream gives them one by one."""
    _answered: dict[str, bool] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, step: str, calls: Sequence[RequestedCall]) -> None:
        """`calls` are all of the reply's so far."""
        with self._lock:
            if new := calls[self._added.get(step, 0) :]:
                self._open.extend(OpenCall(step, each) for each in new)
                self._added[step] = len(calls)

    def close(self, steps: Collection[str | None]) -> bool:
        """These replies have been answered. Returns whether any of their calls was still open."""
        with self._lock:
            if names := [each.call.name for each in self._open if each.step in steps]:
                self._answered |= dict.fromkeys(names, False)
                self._open = deque((each for each in self._open if each.step not in steps), MAX_OPEN)
            return bool(names)

    def has_argument(self, value: Any) -> bool:
        with self._lock:
            return any(value in json_leaves(each.call.args) for each in self._open)

    def to_functions(self, names: Collection[str]) -> list[OpenCall]:
        with self._lock:
            return [each for each in self._open if each.call.name in names]

    def remove(self, call: OpenCall) -> bool:
        """Returns whether it was still open."""
        with self._lock:
            if is_open := call in self._open:
                self._open.remove(call)
            return is_open

    def pop_answered(self) -> dict[str, bool]:
        """The names in the calls that no function of that name took, each with whether another function did."""
        with self._lock:
            names, self._answered = self._answered, {}
        return names

    def take(
        self, name: str, args: Mapping[str, Any], call_id: str | None, functions: Collection[str]
    ) -> OpenCall | None:
        """The call with this id, or else the most like this one. Those to the other `functions` are left."""
        if not self._open:
            return None
        given = to_jsonable(args) or {}
        with self._lock:
            calls = [each for each in self._open if each.call.name == name or each.call.name not in functions]
            found = next((each for each in calls if call_id and each.call.id == call_id), None)
            if found is None and (named := [each for each in calls if each.call.name == name]):
                found = min(named, key=lambda each: count_differences(each.call.args, given))
            if found is None:  # The framework may offer the function under another name.
                renamed = (each for each in calls if each.call.args)
                found = next((each for each in renamed if not count_differences(each.call.args, given)), None)
            if found is not None:
                self._open.remove(found)
                self._answered |= {found.call.name: True} if found.call.name != name else {}
            return found


def count_differences(requested: Any, given: Any) -> int:
    """How many of the requested values are not among those given, which may have defaults as well."""
    if not (isinstance(requested, dict) and isinstance(given, dict)):
        return int(requested != given and str(requested) != str(given))
    if len(given) == 1 and given.keys().isdisjoint(requested):
        (only,) = given.values()  # A framework may offer the fields of a lone parameter in its place.
        given = only if isinstance(only, dict) else given
    return sum(key not in given or count_differences(value, given[key]) for key, value in requested.items())
