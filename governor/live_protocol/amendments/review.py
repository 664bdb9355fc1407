"""Previews and applies an agent's request to change the protocol."""

import shutil
import tempfile
from pathlib import Path

from governor.errors import GovernorError
from governor.live_protocol.amendments.keys import format_limit
from governor.live_protocol.amendments.requests import Amendment, decide, reopen
from governor.live_protocol.amendments.yaml_edit import apply_change
from governor.live_protocol.document import ProtocolDocument
from governor.live_protocol.versions import Version, Versions
from governor.protocol import warnings_for
from governor.stores.base import Store
from governor.util.error_text import quoted


class Review:
    """A request applied to `file`, or without one to the current version in the store."""

    def __init__(self, store: Store, amendment: Amendment, file: Path | None) -> None:
        self._store, self.amendment, self._file = store, amendment, file
        self._versions = Versions(store, amendment.task)
        self._version = self._versions.current()
        if file is not None:
            self.current = ProtocolDocument.read(file, str(file))
        elif self._version is not None:
            self.current = self._versions.document(self._version)
        else:
            raise GovernorError(
                f"No protocol for the task {quoted(amendment.task)} has been pushed to this store. "
                "Name the file that its Governor reads, with --file."
            )
        if (task := self.current.protocol.task) != amendment.task:
            raise GovernorError(
                f"{file} is for the task {quoted(task)}, and the request for {quoted(amendment.task)}."
            )
        self.amended = apply_change(self.current, amendment.path, amendment.value)

    def remarks(self) -> list[str]:
        """Effects of the change that the text diff does not show."""
        request, old, new = self.amendment, self.current.protocol, self.amended.protocol
        found = [warning for warning in warnings_for(new) if warning not in warnings_for(old)]
        if (now := format_limit(old, request.path)) != request.was:
            found.append(f"{request.key} was {request.was} when the agent asked, and is {now} now.")
        section, name = request.path[:2]
        if section == "tools" and old.unlisted_tools == "deny" and not old.lists("tool", name):
            found.append(f"This also lists {name}, which unlisted_tools has denied until now.")
        if self.amended.text.count("#") < self.current.text.count("#"):
            found.append("Comments are lost. To keep them, make the change in the file yourself.")
        history = () if self._version is None else self._versions.history()
        pushed = any(each.hash == request.base for each in history)
        if self._file is None and not pushed:
            found.append("The run that asked was not under a pushed version. To change a file, give --file.")
        elif self._file is not None and pushed:
            found.append("A Governor that follows the store sees this only once the file is pushed.")
        return found

    def accept(self, note: str) -> Version | None:
        """Push or write the change. Raises `GovernorError` if the protocol changed since the review."""
        request = self.amendment
        decide(self._store, request, "accepted", note)
        try:
            if self._file is None:
                message = f"Request {request.id}, {request.change}. {note}".strip()
                return self._versions.push(self.amended, message, expected=self._version)
            if ProtocolDocument.read(self._file, str(self._file)) != self.current:
                raise GovernorError(f"{self._file} was changed meanwhile. Nothing was written.")
            _write_atomically(self._file.resolve(), self.amended.text)
            return None
        except BaseException:
            reopen(self._store, request)
            raise


def _write_atomically(path: Path, text: str) -> None:
    newline = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".governor-") as folder:
        temporary = Path(folder, path.name)
        temporary.write_text(text, encoding="utf-8", newline=newline)
        shutil.copymode(path, temporary)
        temporary.replace(path)
