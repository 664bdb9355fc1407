"""Where the arguments of a run's tool calls came from, and whether one was made up."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from governor.attribution.baselines import FEWEST, Baseline, flukes
from governor.attribution.profiles import MOST_KEYS, SAMPLE, Profiler, child, names_an_id
from governor.records import Deviation
from governor.util.text_index import TextIndex, occurs

NOWHERE = "nowhere"
LONG = 16_000
"""Characters. A longer text is not worth indexing: the last few are kept, and searched."""
LONG_TEXTS = 4
MOST_INDEXED = 1_000_000
MOST_VALUES = 32
LONGEST_VALUE = 200
_SOURCES = {"human": "user", "system": "prompt", "tool": "earlier"}
# Letters with digits, or an address: what nobody can work out, and so must have been told.
_CODE = re.compile(r"(?=.*[^\W\d_])(?=(?:.*\d){3})#?[\w-]{5,}|[^\s@]+@[^\s@]+")

Value = str | int | float


class Heard:
    """What a run has been told, and what its steps have given. A model's own words are no source."""

    def __init__(self, *, resumed: bool) -> None:
        self._origins = TextIndex()
        self._long: deque[tuple[str, str]] = deque(maxlen=LONG_TEXTS)
        self._known: set[int] = set()
        self._indexed = 0
        self._tools: set[str] = set()
        self._prompted = False
        self._resumed = resumed
        self.missed = False
        """Something was not kept, so a value that is not found may still have a source."""

    @property
    def complete(self) -> bool:
        # What came before a resume is heard again in the next prompt.
        return not self.missed and (self._prompted or not self._resumed)

    def add(self, source: str, data: Any) -> None:
        text = data if isinstance(data, str) else _as_text(data)
        if not text or hash(text) in self._known:
            return
        if len(text) <= LONG and self._indexed < MOST_INDEXED:
            self._indexed += len(text)
            self._known.add(hash(text))
            self._origins.add(source, text)
        else:
            self.missed = self.missed or len(self._long) == LONG_TEXTS
            self._long.append((source, text.casefold()))

    def add_result(self, step: str, name: str, data: Any) -> None:
        self._tools.add(name)
        self.add(step, data)

    def add_input(self, state: Any) -> None:
        if isinstance(state, dict) and isinstance(state.get("messages"), list):
            self._add_messages(state.pop("messages"))
        self.add("input", state)

    def add_prompt(self, messages: Any) -> None:
        self._add_messages(messages)
        self._prompted = True

    def _add_messages(self, messages: list[Any]) -> None:
        for message in messages:
            if not isinstance(message, dict) or "content" not in message:
                self.add("input", message)
            elif (role := str(message.get("role"))) not in ("ai", "assistant"):
                # A result that a step of this run gave has been heard from that step.
                ours = role == "tool" and str(message.get("name")) in self._tools and "status" not in message
                if not (ours and self._prompted):
                    self.add(_SOURCES.get(role, "user"), message["content"])

    def find(self, value: Value) -> str | None:
        found = self._origins.find(value)
        if found is None and self._long:
            wanted = value.strip().casefold() if isinstance(value, str) else str(value).removesuffix(".0")
            found = next((source for source, text in self._long if occurs(wanted, text)), None)
        return found


def values_of(arguments: Any, profiler: Profiler) -> Iterator[tuple[str, str, Value]]:
    """A sample of the strings and numbers in a call's arguments, each with its argument and its path."""
    named = islice(arguments.items(), MOST_KEYS) if isinstance(arguments, dict) else ()
    layout = profiler.layout(frozenset(dict(named)))
    queue = [(key, name, arguments[key]) for key, name in (layout[1] if layout else ())]
    for argument, path, value in islice(queue, MOST_VALUES):  # which grows
        if isinstance(value, dict):
            layout = profiler.layout(frozenset(value)) if len(value) <= MOST_KEYS else None
            queue += [
                (argument, child(path, name), value[key]) for key, name in (layout[1] if layout else ())
            ]
        elif isinstance(value, list):
            queue += [(argument, f"{path}[]", item) for item in value[:SAMPLE]]
        elif isinstance(value, str):
            if any(map(str.isalnum, value[:LONGEST_VALUE])):
                yield argument, path, value
        elif value is not None and not isinstance(value, bool):
            yield argument, path, value


def made_up(path: str, value: Value, baseline: Baseline, *, by_model: bool) -> Deviation | None:
    """What it means that a value came from nowhere. Prose and sums do so all the time."""
    is_code = names_an_id(path) or (isinstance(value, str) and _CODE.fullmatch(value[:LONGEST_VALUE]))
    runs, unfounded = baseline.tally(f"origin {path}")
    message = "the value is in no message and no earlier result"
    if runs >= FEWEST:
        if unfounded > flukes(runs):
            return None
        copied = is_code or (isinstance(value, str) and len(value.split(maxsplit=4)) <= 4)
        strength = 0.8 if copied else 0.3
        message += f"; it had a source in {runs - unfounded} of {runs} earlier runs"
    elif is_code and by_model and not (unfounded >= 3 and 2 * unfounded > runs):
        strength = 0.6
    else:
        return None
    return Deviation(kind="origin", strength=strength, message=message, field=path)


def _as_text(data: Any) -> str:
    """JSON with each value on a line of its own, so that `[1,234]` is two numbers, and with no escapes."""
    text = orjson.dumps(data, option=orjson.OPT_INDENT_2).decode()
    if "\\" not in text:
        return text
    parts = (
        part.replace("\\n", "\n").replace("\\t", "\t").replace('\\"', '"') for part in text.split("\\\\")
    )
    return "\\".join(parts)
