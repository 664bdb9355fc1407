"""The two places that a Governor can follow: a file, and the versions in its store."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path

from governor.errors import ProtocolError
from governor.protocol import tree
from governor.protocol.diagnostics import KeyPath
from governor.protocol.macros import plans_in
from governor.registry.document import ProtocolDocument
from governor.registry.versions import Version, Versions
from governor.registry.watcher import ProtocolSource
from governor.stores.base import Store
from governor.util.messages import quoted

STILL_SECONDS = 0.4
"""A file is taken up once it has stayed the same for this long."""
SHORTER_STILL_SECONDS = 3.0
"""The same for one that has lost a key, as a file does that is still being written."""


class WatchedFile(ProtocolSource):
    """It goes by content and opens the path anew each time, so renames, links and coarse clocks are all alike."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ProtocolError("watch=True follows a file, so give the protocol as a path.")
        self._path, self._name = Path(path).absolute(), os.fspath(path)
        self._seen: dict[Path, bytes | None] = {self._path: None}
        """The file, and the plans that it names."""
        self._due = 0.0
        self._found: ProtocolDocument | str | None = None
        """What `_seen` was read as: a version, or what is wrong with it."""

    def first(self, store: Store) -> ProtocolDocument:
        return ProtocolDocument.read(self._path, self._name)

    def news(self, store: Store, held: ProtocolDocument) -> ProtocolDocument | None:
        now = time.monotonic()
        if (seen := {path: _bytes_of(path) for path in self._seen}) != self._seen:
            self._seen, self._found, self._due = seen, None, now + STILL_SECONDS
        if self._found is None and now >= self._due:
            self._found = self._read(held)
            if isinstance(self._found, ProtocolDocument) and not set(_keys(held.tree)) <= set(
                _keys(self._found.tree)
            ):
                self._due += SHORTER_STILL_SECONDS - STILL_SECONDS
            return None  # The next look shows whether it changed while it was read.
        if isinstance(self._found, str):
            raise ProtocolError(self._found)
        return self._found if now >= self._due and self._found is not held else None

    def _read(self, held: ProtocolDocument) -> ProtocolDocument | str:
        self._seen = {self._path: self._seen[self._path]}
        try:
            edition = ProtocolDocument.read(self._path, self._name, self._read_plan)
        except ProtocolError as error:
            return str(error)
        if edition.protocol.task != held.protocol.task:
            return (
                f"{edition.name}: task: It cannot change from {quoted(held.protocol.task)} while the file is "
                "watched, since shared limits are kept by task. Change it back, or start the process again."
            )
        return held if edition == held else edition

    def _read_plan(self, plan: str) -> str:
        path = self._path.parent / plan
        self._seen[path] = _bytes_of(path)
        return plans_in(self._path.parent)(plan)


class PushedVersions(ProtocolSource):
    def __init__(self, task: str) -> None:
        if not isinstance(task, str) or not task.isprintable():
            raise ProtocolError(
                f"from_store takes the name of a task, as in its protocol, not {quoted(task)}."
            )
        self._task = task
        self._seen: Version | None = None
        self._refusal = ""

    def first(self, store: Store) -> ProtocolDocument:
        """The newest that loads, so that a worker that starts holds what those that run have kept."""
        versions, refusals = Versions(store, self._task), []
        for version in versions.history():
            try:
                edition = versions.edition(version)
            except ProtocolError as error:
                refusals.append(error)
            else:
                self._seen = None if refusals else version
                return edition
        raise refusals[0]

    def news(self, store: Store, held: ProtocolDocument) -> ProtocolDocument | None:
        versions = Versions(store, self._task)
        if (current := versions.current()) is None:
            raise versions.none_pushed()
        if current != self._seen:
            try:
                edition = versions.edition(current)
            except ProtocolError as error:
                self._seen, self._refusal = current, f"{error}\nIf it loads elsewhere, upgrade Governor here."
            else:
                self._seen, self._refusal = current, ""
                return edition
        if self._refusal:
            raise ProtocolError(self._refusal)
        return None


def _bytes_of(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            return file.read(tree.MAX_BYTES + 1)
    except (OSError, ValueError):
        return None


def _keys(node: tree.Node, path: KeyPath = ()) -> Iterator[KeyPath]:
    """The place of each value that is written."""
    if isinstance(node.value, dict | list):
        for key, child in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
            yield from _keys(child, (*path, key))
    elif node.value is not None:
        yield path
