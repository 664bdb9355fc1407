"""Collects a protocol's errors, so that all of them are reported at once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from governor.errors import ProtocolError
from governor.util.error_text import shorten

KeyPath = tuple[str | int, ...]
Findings = Iterator[tuple[KeyPath, str]]
"""What a check yields: a key path and a message."""

_MAX_REPORTED = 100


@dataclass
class Diagnostics:
    source: str
    lines: dict[KeyPath, int] = field(default_factory=dict)
    """The line of each key. A protocol given as a dict has none."""
    messages: list[tuple[int, str]] = field(default_factory=list)
    invalid_paths: set[KeyPath] = field(default_factory=set)

    def add(self, path: KeyPath, message: str, line: int = 0) -> None:
        line = line or next((self.lines[part] for part in _prefixes(path) if part in self.lines), 0)
        location = f"{self.source}:{line}" if line else self.source
        self.messages.append((line, ": ".join(filter(None, (location, format_path(path), message)))))

    def add_invalid(self, path: KeyPath, message: str, line: int = 0) -> None:
        """Add an error that leaves the value at `path` unknown, so that later checks skip it."""
        self.add(path, message, line)
        self.invalid_paths.add(path)

    def is_valid(self, path: KeyPath) -> bool:
        return self.invalid_paths.isdisjoint(_prefixes(path))

    @property
    def full(self) -> bool:
        """Whether there are more errors than are reported, so that checking can stop."""
        return len(self.messages) > _MAX_REPORTED

    def error(self) -> ProtocolError:
        texts = [text for _, text in sorted(dict.fromkeys(self.messages), key=lambda entry: entry[0])]
        if self.full:
            texts[_MAX_REPORTED:] = [f"{self.source}: There are more problems. Fix these first."]
        return ProtocolError("\n".join(texts))


def format_path(path: KeyPath) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{shorten(part)}" for part in path)
    return "".join(parts).removeprefix(".")


def _prefixes(path: KeyPath) -> Iterable[KeyPath]:
    return (path[:length] for length in range(len(path), -1, -1))
