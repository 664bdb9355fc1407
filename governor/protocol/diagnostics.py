"""What is wrong with a protocol, gathered so that all of it is reported at once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from governor.errors import ProtocolError
from governor.util.messages import shorten

KeyPath = tuple[str | int, ...]
Found = Iterator[tuple[KeyPath, str]]
"""What a check yields: a key, and what there is to say about it."""

_SHOWN = 100


@dataclass
class Problems:
    source: str
    lines: dict[KeyPath, int] = field(default_factory=dict)
    """Where each key was written. A dict has no lines."""
    _found: list[tuple[int, str]] = field(default_factory=list)
    _unread: set[KeyPath] = field(default_factory=set)

    def add(self, path: KeyPath, message: str, line: int = 0) -> None:
        line = line or next((self.lines[part] for part in _outwards(path) if part in self.lines), 0)
        place = f"{self.source}:{line}" if line else self.source
        self._found.append((line, ": ".join(filter(None, (place, dotted(path), message)))))

    def unreadable(self, path: KeyPath, message: str, line: int = 0) -> None:
        """Add a problem that leaves the value at `path` unknown, so that no check goes by it."""
        self.add(path, message, line)
        self.skip(path)

    def skip(self, path: KeyPath) -> None:
        self._unread.add(path)

    def was_read(self, path: KeyPath) -> bool:
        return self._unread.isdisjoint(_outwards(path))

    @property
    def full(self) -> bool:
        """More were found than are shown, so looking further only takes time."""
        return len(self._found) > _SHOWN

    def error(self) -> ProtocolError:
        texts = [text for _, text in sorted(dict.fromkeys(self._found), key=lambda found: found[0])]
        if self.full:
            texts[_SHOWN:] = [f"{self.source}: There are more problems. Mend these first."]
        return ProtocolError("\n".join(texts))

    def raise_any(self) -> None:
        if self._found:
            raise self.error()


def dotted(path: KeyPath) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{shorten(part)}" for part in path)
    return "".join(parts).removeprefix(".")


def _outwards(path: KeyPath) -> Iterable[KeyPath]:
    return (path[:length] for length in range(len(path), -1, -1))
