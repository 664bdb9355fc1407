"""The two sources that a Governor can watch: a file, and the versions in its store.

`poll` returns the version that should replace `current`, if any, and raises until an error is fixed.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from governor.errors import ProtocolError
from governor.live_protocol.document import ProtocolDocument
from governor.live_protocol.versions import Version, Versions
from governor.protocol import tree
from governor.protocol.diagnostics import KeyPath
from governor.protocol.macros import plan_file_reader
from governor.stores.base import Store
from governor.util.error_text import quoted

STABLE_SECONDS = 0.4
"""A file is loaded once it has been unchanged for this long."""
SHRUNK_STABLE_SECONDS = 3.0
"""The wait for a file that has lost a key, since it may be only partly written."""


class WatchedFile:
    """Each poll reopens the path and compares content, so renames, links and coarse clocks do not matter."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ProtocolError("watch=True follows a file, so give the protocol as a path.")
        self.path, self._name = Path(path).absolute(), os.fspath(path)
        self._seen: dict[Path, bytes | None] = {self.path: None}
        """The last content of the file, and of the plans that it names."""
        self._due = 0.0
        self._found: ProtocolDocument | str | None = None
        """The result of loading `_seen`: a document, or an error message."""

    def load(self, store: Store) -> ProtocolDocument:
        return ProtocolDocument.read(self.path, self._name)

    def poll(self, store: Store, current: ProtocolDocument) -> ProtocolDocument | None:
        now = time.monotonic()
        if (seen := {path: _read_bytes(path) for path in self._seen}) != self._seen:
            self._seen, self._found, self._due = seen, None, now + STABLE_SECONDS
        if self._found is None and now >= self._due:
            found = self._found = self._read(current)
            if not isinstance(found, str) and set(_key_paths(current.tree)) - set(_key_paths(found.tree)):
                self._due += SHRUNK_STABLE_SECONDS - STABLE_SECONDS
            return None  # The next poll shows whether it changed while it was read.
        if isinstance(self._found, str):
            raise ProtocolError(self._found)
        return self._found if now >= self._due and self._found is not current else None

    def _read(self, current: ProtocolDocument) -> ProtocolDocument | str:
        def read_plan(plan: str) -> str:
            self._seen[self.path.parent / plan] = _read_bytes(self.path.parent / plan)
            return plan_file_reader(self.path.parent)(plan)

        self._seen = {self.path: self._seen[self.path]}
        try:
            document = ProtocolDocument.read(self.path, self._name, read_plan)
        except ProtocolError as error:
            return str(error)
        if document.protocol.task != current.protocol.task:
            return (
                f"{document.name}: task: It cannot change from {quoted(current.protocol.task)} while the file is "
                "watched, since shared limits are kept by task. Change it back, or start the process again."
            )
        return current if document == current else document


class PushedVersions:
    def __init__(self, task: str) -> None:
        if not isinstance(task, str) or not task.isprintable():
            raise ProtocolError(f"from_store takes the name of a task, not {quoted(task)}.")
        self.task = task
        self._seen: Version | None = None
        self._error = ""

    def load(self, store: Store) -> ProtocolDocument:
        """The newest valid version, which is the one that running workers have kept."""
        versions, errors = Versions(store, self.task), list[ProtocolError]()
        for version in versions.history():
            try:
                document = versions.document(version)
                self._seen = None if errors else version
                return document
            except ProtocolError as error:
                errors.append(error)
        raise errors[0]

    def poll(self, store: Store, current: ProtocolDocument) -> ProtocolDocument | None:
        versions = Versions(store, self.task)
        if (latest := versions.current()) is None:
            raise versions.not_pushed_error()
        if latest != self._seen:
            try:
                document = versions.document(latest)
                self._seen, self._error = latest, ""
                return document
            except ProtocolError as error:
                self._seen, self._error = latest, f"{error}\nIf it loads elsewhere, upgrade Governor here."
        if self._error:
            raise ProtocolError(self._error)
        return None


ProtocolSource = WatchedFile | PushedVersions


def _read_bytes(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            return file.read(tree.MAX_BYTES + 1)
    except (OSError, ValueError):
        return None


def _key_paths(node: tree.ValueNode, path: KeyPath = ()) -> Iterator[KeyPath]:
    """The path of each value that is set."""
    if isinstance(node.value, dict | list):
        for key, child in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
            yield from _key_paths(child, (*path, key))
    elif node.value is not None:
        yield path
