"""Finds the conversations in a file of JSON or JSON Lines. JSON Lines are read a line at a time."""

import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from governor.errors import GovernorError
from governor.tuning.history.messages import is_message
from governor.util.serialization import fix_surrogates, maybe_parse_json

MAX_BYTES = 1 << 30
LONGEST_LABEL = 200
THREADS_WATCHED = 200
_THREADS = ("conversation_id", "thread_id", "session_id")
_TEXT = re.compile(r"\S")
_DECODER = json.JSONDecoder()
_MEND = "Give JSON or JSON Lines of OpenAI or LangChain messages."


@dataclass(slots=True)
class Conversation:
    place: str
    messages: list[Any]
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class _Reach:
    """Tells how many bytes have been dealt with, also within one JSON value, which may be the whole file."""

    tell: Callable[[float], None]
    begins: float = 0
    ends: float = 0

    def part(self, share: float) -> None:
        self.tell(self.begins + share * (self.ends - self.begins))


def size_of(path: Path) -> int:
    if path.is_dir():
        raise GovernorError(f"{path} is a folder. Name the files in it, as in {path / '*.jsonl'}")
    try:
        size = path.stat().st_size
    except OSError as error:
        raise GovernorError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    return _within_limit(path, size)


def conversations_in(path: Path, key: str, reached: Callable[[float], None]) -> Iterator[Conversation]:
    """`reached` is told how many bytes have been dealt with."""
    reach = _Reach(reached)
    yield from _Finder(key, reach).among(_documents(path, reach), str(path))


def _within_limit(path: Path, size: int) -> int:
    if size > MAX_BYTES:
        raise GovernorError(f"{path} is past the limit of 1 GB. Split it between lines, and give the parts.")
    return size


def _documents(path: Path, reach: _Reach) -> Iterator[tuple[str, Any]]:
    """Each JSON value in the file, with its place."""
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as file:
            lines, by_line = _lines(path, file), False
            for number, text in lines:
                try:
                    documents = list(_decoded(path, text, number))
                except GovernorError:
                    if by_line:
                        raise
                    rest = (line for _, line in lines)  # It is laid out over many lines.
                    documents = list(_decoded(path, "".join((text, *rest)), number))
                size = raw.tell() - reach.ends if raw.seekable() else 0
                for at, document in documents:
                    by_line, reach.begins, reach.ends = True, reach.ends, reach.ends + size / len(documents)
                    yield f"{path}, line {at}", document
                    reach.part(1)
    except OSError as error:
        raise GovernorError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _lines(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    read = number = 0
    try:
        while line := file.readline(MAX_BYTES + 1):
            read, number = _within_limit(path, read + len(line)), number + 1  # A pipe has no size.
            yield number, line
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)
        raise GovernorError(
            f"{path}, line {number}: not UTF-8 text. It may be compressed, or in another encoding. Save it as UTF-8."
        ) from None


def _decoded(path: Path, text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    line, counted, end = first_line, 0, 0
    while begun := _TEXT.search(text, end):
        line, counted = line + text.count("\n", counted, begun.start()), begun.start()
        try:
            document, end = _DECODER.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            at = first_line + min(error.lineno - 1, text.rstrip().count("\n"))
            words = error.msg.removesuffix(" at").removesuffix(" starting")
            raise GovernorError(
                f"{path}, line {at}, column {error.colno}: not JSON ({words}). {_mend_for(error)}"
            ) from None
        except (RecursionError, ValueError):
            raise GovernorError(
                f"{path}, line {line}: its JSON is nested too deeply, or has too long a number. {_MEND}"
            ) from None
        yield line, document


def _mend_for(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not rest or error.msg.startswith("Unterminated"):
        return "It ends too soon: mend or remove that record."
    if "trailing comma" in error.msg or (before.endswith(",") and rest[0] in "]}"):
        return "Remove the comma before the closing bracket."
    if rest.startswith(("```", "//", "#")):
        return "Remove the comment or the code fence."
    return "It looks like Python's repr: write it with json.dumps." if rest[0] == "'" else _MEND


class _Finder:
    def __init__(self, key: str, reach: _Reach) -> None:
        self.key, self.reach = key, reach

    def among(self, items: Iterator[tuple[str, Any]], whole: str) -> Iterator[Conversation]:
        """Messages that follow each other are one conversation, until a field says that another begins."""
        lately: deque[list[Any]] = deque(maxlen=THREADS_WATCHED)
        for thread, group in groupby(items, lambda item: self._thread_of(item[1])):
            if thread is None:
                for place, item in group:
                    yield from self._within(item, place)
            else:
                place, first = next(group)
                labels = {name: _label(first[name]) for name in _THREADS if name in first}
                if labels and thread in lately:
                    raise GovernorError(
                        f"{place}: an earlier conversation goes on here. Sort the messages by {next(iter(labels))}."
                    )
                lately.append(thread)
                yield Conversation(place if labels else whole, [first, *(item for _, item in group)], labels)

    def _thread_of(self, item: Any) -> list[Any] | None:
        """`None` unless it is a message."""
        if not is_message(item) or self._messages_of(item) is not None:
            return None
        return [item.get(name) for name in _THREADS] if isinstance(item, dict) else [None] * len(_THREADS)

    def _within(self, item: Any, place: str) -> Iterator[Conversation]:
        if isinstance(item, list):
            if any(self._thread_of(each) is not None for each in item[:2]) and not _has_threads(item):
                yield Conversation(place, item)
            elif place.count(", item ") > 3:
                raise GovernorError(f"{place}: there is no conversation here. {_MEND}")
            else:
                place = place.removesuffix(", line 1")  # Most often it is the whole file.
                yield from self.among(self._items(item, place), place)
        elif not isinstance(item, dict):
            raise GovernorError(f"{place}: {json.dumps(item):.40} is not a conversation. {_MEND}")
        elif (found := self._messages_of(item)) is not None:
            if not isinstance(found := maybe_parse_json(found), list):
                raise GovernorError(f"{place}: `{self.key}` is not a list of messages. {self._mend(item)}")
            yield Conversation(place, found, _labels(item))
        elif len(lists := [each for each in item.values() if self._lists_records(each)]) == 1:
            yield from self._within(lists[0], place)
        else:
            raise GovernorError(f"{place}: the record has no `{self.key}`. {self._mend(item)}")

    def _items(self, items: list[Any], place: str) -> Iterator[tuple[str, Any]]:
        for number, item in enumerate(items, 1):
            yield f"{place}, item {number}", item
            self.reach.part(number / len(items))

    def _messages_of(self, record: Any) -> Any:
        if isinstance(record, dict) and self.key in record:
            return record[self.key]
        for part in self.key.split("."):
            record = record.get(part) if isinstance(record, dict) else None
        return record

    def _lists_records(self, value: Any) -> bool:
        return isinstance(value, list) and bool(value) and self._messages_of(value[0]) is not None

    def _mend(self, record: dict[str, Any]) -> str:
        if (key := next(_keys_of_messages(record, 3), None)) is not None:
            return f"Its messages seem to be in `{key}`: give --messages-key {key}"
        return f"Name the field that holds them with --messages-key. It has: {', '.join(record):.200}"


def _has_threads(items: list[Any]) -> bool:
    return isinstance(items[0], dict) and any(name in items[0] for name in _THREADS)


def _keys_of_messages(record: dict[str, Any], depth: int) -> Iterator[str]:
    for key, value in record.items() if depth else ():
        first = value[0] if isinstance(value := maybe_parse_json(value), list) and value else None
        if is_message(first):
            yield key
        elif isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _keys_of_messages(value, depth - 1))
        elif isinstance(first, dict) and depth == 3:
            yield from _keys_of_messages(first, depth - 1)


def _labels(record: dict[str, Any]) -> dict[str, str]:
    inner = [each for name in ("metadata", "labels") if isinstance(each := record.get(name), dict)]
    return {
        fix_surrogates(key): label
        for fields in (*inner, record)
        for key, value in fields.items()
        if isinstance(value, str | int | float) and len(label := _label(value)) <= LONGEST_LABEL
    }


def _label(value: Any) -> str:
    return fix_surrogates(value) if isinstance(value, str) else json.dumps(value)
