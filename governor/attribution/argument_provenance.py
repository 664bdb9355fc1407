"""Traces the arguments of tool calls to their sources, and flags values that a model may have invented."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from governor.attribution.baseline import MIN_RUNS, Baseline
from governor.attribution.columns import MAX_KEYS, ColumnReader, child_path, is_id_path
from governor.attribution.long_texts import MIN_SEARCHED_LENGTH, LongText, searchable_text
from governor.attribution.sampling import LARGE_BYTES, load_json
from governor.records import Deviation
from governor.util.text_index import TextIndex

NOWHERE = "nowhere"
MAX_INDEXED_LENGTH = 16_000
"""In characters. Longer texts are not indexed: the last few are kept and scanned."""
MAX_UNINDEXED_TEXTS = 4
MAX_INDEXED_TOTAL = 1_000_000
MAX_VALUES = 32
MAX_VALUE_LENGTH = 200
_SOURCE_BY_ROLE = {"human": "user", "system": "prompt", "tool": "earlier"}
# Letters with digits, or an email address: a model cannot derive these, so it must have copied them.
_ID_PATTERN = re.compile(r"(?=.*[^\W\d_])(?=(?:.*\d){3})#?[\w-]{5,}|[^\s@]+@[^\s@]+")
_INPUT_START = b'{"messages":['

ArgumentValue = str | int | float


class ArgumentSources:
    """A run's inputs and step results, searchable by value. A model's own output is not a source."""

    def __init__(self, *, resumed: bool) -> None:
        self._index = TextIndex()
        self._unindexed: deque[tuple[str, LongText]] = deque(maxlen=MAX_UNINDEXED_TEXTS)
        self._text_hashes: set[int] = set()
        self._indexed_length = 0
        self._tools: set[str] = set()
        self._has_prompt = False
        self._input_messages = b""
        """Their JSON, until a prompt repeats them."""
        self._resumed = resumed
        self.has_gaps = False
        """Some text was dropped, so a value that is not found may still have a source."""

    def is_complete_for(self, value: ArgumentValue) -> bool:
        """Whether a value that was not found has no source."""
        is_short = len(str(value).strip().removesuffix(".0")) < MIN_SEARCHED_LENGTH
        if self.has_gaps or (is_short and any(text.is_large for _, text in self._unindexed)):
            return False
        # After a resume, the next prompt supplies the earlier messages again.
        return self._has_prompt or not self._resumed

    def add(self, source: str, data: Any) -> None:
        text = searchable_text(data)
        if not text or hash(text) in self._text_hashes:
            return
        if len(text) <= MAX_INDEXED_LENGTH and self._indexed_length < MAX_INDEXED_TOTAL:
            self._indexed_length += len(text)
            self._text_hashes.add(hash(text))
            self._index.add(source, text)
        else:
            self._add_unindexed(source, LongText(text))

    def add_output(self, step: str, value: Any, data: bytes) -> None:
        """`value` was read from the JSON `data`, and is only a sample if that is large."""
        if len(data) > LARGE_BYTES:
            self._add_unindexed(step, LongText(data))
        else:
            self.add(step, value)

    def add_result(self, step: str, name: str, value: Any, data: bytes) -> None:
        self._tools.add(name)
        self.add_output(step, value, data)

    def add_input(self, data: bytes) -> None:
        state = load_json(data)
        if isinstance(state, dict) and isinstance(state.get("messages"), list):
            self._add_messages(state.pop("messages"))
            if not state and data.startswith(_INPUT_START):
                self._input_messages = data[len(_INPUT_START) : -1]
        self.add("input", state)

    def add_prompt(self, data: bytes) -> None:
        """`data` is a JSON list of messages. Those that it repeats from the graph's input are not parsed again."""
        known, self._input_messages = self._input_messages, b""
        if known and data.endswith(known) and data[-len(known) - 1] in b"[,":
            data = data[: -len(known)].removesuffix(b",") + b"]"
        self._add_messages(orjson.loads(data))
        self._has_prompt = True

    def _add_unindexed(self, source: str, text: LongText) -> None:
        self.has_gaps = self.has_gaps or len(self._unindexed) == MAX_UNINDEXED_TEXTS
        self._unindexed.append((source, text))

    def _add_messages(self, messages: list[Any]) -> None:
        for message in messages:
            if not isinstance(message, dict) or "content" not in message:
                self.add("input", message)
            elif (role := str(message.get("role"))) not in ("ai", "assistant"):
                # The results of this run's tools were already added under their step ids.
                from_this_run = role == "tool" and str(message.get("name")) in self._tools
                if "status" in message or not (from_this_run and self._has_prompt):
                    self.add(_SOURCE_BY_ROLE.get(role, "user"), message["content"])

    def find(self, value: ArgumentValue, schema: TextIndex | None) -> str | None:
        """The first source that has the value (the start of a long one), trying the tool's `schema` last."""
        if isinstance(value, str) and len(value) > MAX_VALUE_LENGTH:
            value = value[:MAX_VALUE_LENGTH].rsplit(" ", 1)[0]
        found = self._index.find(value)
        if found is None and self._unindexed:
            wanted = value.strip() if isinstance(value, str) else str(value).removesuffix(".0")
            found = next((source for source, text in self._unindexed if text.has(wanted)), None)
        return "schema" if found is None and schema is not None and schema.find(value) else found


def sample_values(arguments: Any, reader: ColumnReader) -> Iterator[tuple[str, str, ArgumentValue]]:
    """A sample of the strings and numbers in a call's arguments, as (argument, path, value)."""

    def fields(data: dict[str, Any]) -> list[tuple[str, str]]:
        layout = reader.key_layout(frozenset(data)) if len(data) <= MAX_KEYS else None
        return layout[1] if layout else []

    named = dict(islice(arguments.items(), MAX_KEYS)) if isinstance(arguments, dict) else {}
    queue = [(key, name, named[key]) for key, name in fields(named)]
    for argument, path, value in islice(queue, MAX_VALUES):  # The loop appends to the queue.
        if isinstance(value, dict):
            queue += [(argument, child_path(path, name), value[key]) for key, name in fields(value)]
        elif isinstance(value, list):
            queue += [(argument, f"{path}[]", item) for item in value[: MAX_VALUES // 2]]
        elif isinstance(value, str):
            if any(map(str.isalnum, value[:MAX_VALUE_LENGTH])):
                yield argument, path, value
        elif value is not None and not isinstance(value, bool):
            yield argument, path, value


def check_unsourced(
    path: str, value: ArgumentValue, baseline: Baseline, *, by_model: bool
) -> Deviation | None:
    """A deviation if it is suspicious that `value` has no source. For prose and computed numbers it is not."""
    is_id = is_id_path(path) or (isinstance(value, str) and _ID_PATTERN.fullmatch(value[:MAX_VALUE_LENGTH]))
    sourced = baseline.zero_support(f"origin {path}")
    runs, unsourced = sourced.runs, sourced.exceptions
    message = "the value is in no message and no earlier result"
    if runs >= MIN_RUNS:
        if not sourced.nearly_always:
            return None
        copied = is_id or (isinstance(value, str) and len(value.split(maxsplit=4)) <= 4)
        strength = 0.8 if copied else 0.3
        message += f"; it had a source in {sourced}"
    elif is_id and by_model and not (unsourced >= 3 and 2 * unsourced > runs):
        strength = 0.6
    else:
        return None
    return Deviation(kind="origin", strength=strength, message=message, field=path)
