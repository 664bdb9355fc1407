"""Finds the conversations in a JSON or JSON Lines file. JSON Lines are streamed."""

import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

from governor.errors import GovernorError
from governor.tuning.history.formats import FORMAT_NAMES, is_message
from governor.tuning.history.records import Transcript, find_transcript
from governor.util.serialization import fix_surrogates, maybe_parse_json

MAX_BYTES = 1 << 30
MAX_LABEL_LENGTH = 200
MAX_RECENT_THREADS = 200
_THREAD_FIELDS = ("conversation_id", "thread_id", "session_id")
_NON_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()
_FORMAT_HINT = f"Give JSON or JSON Lines of {FORMAT_NAMES} messages."


class Conversation(NamedTuple):
    place: str
    transcript: Transcript
    labels: dict[str, str]


def read_error(path: Path, error: OSError) -> GovernorError:
    return GovernorError(f"{path} cannot be read: {error.strerror}. Check the path.")


def file_size(path: Path) -> int:
    if path.is_dir():
        raise GovernorError(f"{path} is a folder. Name the files in it, as in {path / '*.jsonl'}")
    try:
        return _check_size(path, path.stat().st_size)
    except OSError as error:
        raise read_error(path, error) from None


def _check_size(path: Path, size: int) -> int:
    if size > MAX_BYTES:
        raise GovernorError(f"{path} is past the limit of 1 GB. Split it between lines, and give the parts.")
    return size


def _read_lines(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    read = number = 0
    try:
        while line := file.readline(MAX_BYTES + 1):
            read, number = _check_size(path, read + len(line)), number + 1  # A pipe has no size.
            yield number, line
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)
        raise GovernorError(
            f"{path}, line {number}: not UTF-8 text. It may be compressed, or in another encoding. Save it as UTF-8."
        ) from None


def _decode(path: Path, text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    line, counted, end = first_line, 0, 0
    while match := _NON_SPACE.search(text, end):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        try:
            document, end = _DECODER.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            at = first_line + min(error.lineno - 1, text.rstrip().count("\n"))
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            raise GovernorError(
                f"{path}, line {at}, column {error.colno}: not JSON ({problem}). {_syntax_hint(error)}"
            ) from None
        except (RecursionError, ValueError):
            raise GovernorError(
                f"{path}, line {line}: its JSON is nested too deeply, or has too long a number. {_FORMAT_HINT}"
            ) from None
        yield line, document


def _syntax_hint(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not rest or error.msg.startswith("Unterminated"):
        return "It ends too soon: fix or remove that record."
    if "trailing comma" in error.msg or (before.endswith(",") and rest[0] in "]}"):
        return "Remove the comma before the closing bracket."
    if rest.startswith(("```", "//", "#")):
        return "Remove the comment or the code fence."
    return "It looks like Python's repr: write it with json.dumps." if rest[0] == "'" else _FORMAT_HINT


@dataclass(slots=True)
class ConversationFile:
    path: Path
    key: str
    """The field of a record that holds its messages."""
    on_progress: Callable[[float], None]
    """Called with the bytes processed, also within one JSON value, which may be the whole file."""
    _value_start: float = 0
    _value_end: float = 0

    def __iter__(self) -> Iterator[Conversation]:
        return self._find_in_sequence(self._read_values(), str(self.path))

    def _read_values(self) -> Iterator[tuple[str, Any]]:
        """Each JSON value in the file, with its location."""
        path = self.path
        try:
            with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as file:
                lines, is_json_lines = _read_lines(path, file), False
                for number, text in lines:
                    try:
                        values = list(_decode(path, text, number))
                    except GovernorError:
                        if is_json_lines:
                            raise
                        rest = (line for _, line in lines)  # The value spans several lines.
                        values = list(_decode(path, "".join((text, *rest)), number))
                    size = raw.tell() - self._value_end if raw.seekable() else 0
                    for at, value in values:
                        is_json_lines, self._value_start = True, self._value_end
                        self._value_end += size / len(values)
                        yield f"{path}, line {at}", value
                        self.on_progress(self._value_end)
        except OSError as error:
            raise read_error(path, error) from None

    def _find_in_sequence(self, items: Iterator[tuple[str, Any]], outer_place: str) -> Iterator[Conversation]:
        """Consecutive messages are one conversation, until a thread field changes."""
        recent: deque[list[Any]] = deque(maxlen=MAX_RECENT_THREADS)
        for thread, group in groupby(items, lambda item: self._thread_of(item[1])):
            if thread is None:
                for place, item in group:
                    yield from self._find_in_value(item, place)
            else:
                place, first = next(group)
                labels = {name: _label(first[name]) for name in _THREAD_FIELDS if name in first}
                if labels and thread in recent:
                    raise GovernorError(
                        f"{place}: an earlier conversation continues here. Sort the messages by {next(iter(labels))}."
                    )
                recent.append(thread)
                messages = [first, *(item for _, item in group)]
                yield Conversation(place if labels else outer_place, Transcript(messages), labels)

    def _thread_of(self, item: Any) -> list[Any] | None:
        """The values of a message's thread fields, or `None` if the item is not a message."""
        if not is_message(item) or find_transcript(item, self.key) is not None:
            return None
        return [item.get(name) if isinstance(item, dict) else None for name in _THREAD_FIELDS]

    def _find_in_value(self, item: Any, place: str) -> Iterator[Conversation]:
        if isinstance(item, list):
            has_messages = any(self._thread_of(each) is not None for each in item[:2])
            if has_messages and not (isinstance(item[0], dict) and item[0].keys() & _THREAD_FIELDS):
                yield Conversation(place, Transcript(item), {})
            elif place.count(", item ") > 3:
                raise GovernorError(f"{place}: there is no conversation here. {_FORMAT_HINT}")
            else:
                place = place.removesuffix(", line 1")  # Most often it is the whole file.
                yield from self._find_in_sequence(self._locate_items(item, place), place)
        elif not isinstance(item, dict):
            raise GovernorError(f"{place}: {json.dumps(item):.40} is not a conversation. {_FORMAT_HINT}")
        elif (found := find_transcript(item, self.key)) is not None:
            if not isinstance(found.messages, list):
                raise self._key_error(f"{place}: `{self.key}` is not a list of messages.", item)
            yield Conversation(place, found, _labels(item))
        elif len(lists := [each for each in item.values() if self._is_record_list(each)]) == 1:
            yield from self._find_in_value(lists[0], place)
        else:
            raise self._key_error(f"{place}: the record has no `{self.key}`.", item)

    def _locate_items(self, items: list[Any], place: str) -> Iterator[tuple[str, Any]]:
        for number, item in enumerate(items, 1):
            yield f"{place}, item {number}", item
            self.on_progress(self._value_start + (self._value_end - self._value_start) * number / len(items))

    def _is_record_list(self, value: Any) -> bool:
        return isinstance(value, list) and bool(value) and find_transcript(value[0], self.key) is not None

    def _key_error(self, problem: str, record: dict[str, Any]) -> GovernorError:
        hint = f"Name the field that holds them with --messages-key. It has: {', '.join(record):.200}"
        if (key := next(_find_message_keys(record, 3), None)) is not None:
            hint = f"Its messages seem to be in `{key}`: give --messages-key {key}"
        return GovernorError(f"{problem} {hint}")


def _find_message_keys(record: dict[str, Any], depth: int) -> Iterator[str]:
    for key, value in record.items() if depth else ():
        first = value[0] if isinstance(value := maybe_parse_json(value), list) and value else None
        if is_message(first):
            yield key
        elif isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _find_message_keys(value, depth - 1))
        elif isinstance(first, dict) and depth == 3:
            yield from _find_message_keys(first, depth - 1)


def _labels(record: dict[str, Any]) -> dict[str, str]:
    inner = [each for name in ("metadata", "labels") if isinstance(each := record.get(name), dict)]
    return {
        fix_surrogates(key): label
        for fields in (*inner, record)
        for key, value in fields.items()
        if isinstance(value, str | int | float) and len(label := _label(value)) <= MAX_LABEL_LENGTH
    }


def _label(value: Any) -> str:
    return fix_surrogates(value) if isinstance(value, str) else json.dumps(value)
