"""The stored versions of a task's protocol. They never expire, and every method blocks on the store."""

import hashlib
from datetime import UTC, datetime
from typing import Literal

from governor.errors import GovernorError, ProtocolError
from governor.live_protocol.document import ProtocolDocument, StoredDocument, parse_stored
from governor.records import Record
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util.error_text import did_you_mean, quoted

_TASKS_SPACE = "protocol tasks"
_CURRENT_KEY = "current"


class Version(Record):
    format: Literal[1] = 1
    task: str
    number: int
    hash: str
    """The `protocol_hash` of the runs that use it."""
    digest: str
    """The hash of its text and files, comments included."""
    pushed_at: datetime
    note: str = ""
    restores: int | None = None
    """For a rollback, the number of the restored version."""

    @property
    def name(self) -> str:
        return f"version {self.number} of {self.task}"


def pushed_tasks(store: Store) -> list[str]:
    return sorted(store.get_all(_TASKS_SPACE))


class Versions:
    """One task's versions. A push is atomic: it ends with a compare-and-swap of the current version."""

    def __init__(self, store: Store, task: str) -> None:
        self._store, self.task = store, task
        self._versions_space, self._texts_space = make_key("protocol", task), make_key("protocol texts", task)

    def current(self) -> Version | None:
        data = self._store.get(self._versions_space, _CURRENT_KEY)
        return None if data is None else self._parse_version(data)

    def history(self) -> list[Version]:
        """All versions, newest first. Raises `ProtocolError` if there are none."""
        entries = self._store.get_all(self._versions_space)
        if _CURRENT_KEY not in entries:
            raise self.not_pushed_error()
        by_number = {version.number: version for version in map(self._parse_version, entries.values())}
        return [by_number[number] for number in sorted(by_number, reverse=True)]

    def get(self, number: int | None) -> Version:
        """The version with this number, or the current one for `None`."""
        history = self.history()
        found = next((each for each in history if number in (None, each.number)), None)
        if found is None:
            raise GovernorError(f"{self.task} has no version {number}. Its newest is {history[0].number}.")
        return found

    def stored_document(self, version: Version) -> StoredDocument:
        """Its text and files, which can be read even if this Governor cannot load them."""
        if (data := self._store.get(self._texts_space, version.digest)) is None:
            raise ProtocolError(f"The text of {version.name} is missing from the store. Push it again.")
        return parse_stored(StoredDocument, data, version.name)

    def document(self, version: Version) -> ProtocolDocument:
        return self.stored_document(version).load(version.name)

    def push(
        self,
        document: ProtocolDocument,
        note: str = "",
        *,
        expected: Version | None = None,
        restores: int | None = None,
    ) -> Version | None:
        """Make `document` the current version, or return `None` if it already is.

        Raises `GovernorError` if `expected` is given and is no longer current.
        """
        store, data = self._store, document.dump()
        digest = hashlib.sha256(data).hexdigest()
        while True:
            head = store.get(self._versions_space, _CURRENT_KEY)
            last = None if head is None else self._parse_version(head)
            if expected is not None and last != expected:
                raise GovernorError(
                    f"Another version of {self.task} was pushed meanwhile. Nothing was changed."
                )
            if last is not None and last.digest == digest:
                return None
            version = Version(
                task=self.task,
                number=last.number + 1 if last else 1,
                hash=document.protocol.hash,
                digest=digest,
                pushed_at=datetime.now(UTC),
                note=note,
                restores=restores,
            )
            store.put(self._texts_space, {digest: data})
            store.put(_TASKS_SPACE, {self.task: b"1"})
            if last is not None:
                store.put(self._versions_space, {str(last.number): head})
            if store.swap(self._versions_space, _CURRENT_KEY, head, version.model_dump_json().encode()):
                return version

    def roll_back(self, number: int | None, note: str = "") -> Version | None:
        """Push an earlier version again, by default the previous one. A second rollback goes further back."""
        history = self.history()
        if number is None:
            number = history[0].number
            for version in history:
                if version.number == number and version.restores is not None:
                    number = version.restores
            if not (number := number - 1):
                raise GovernorError(f"{self.task} is as it was first pushed. To choose a version, give --to.")
        return self.push(self.document(self.get(number)), note, expected=history[0], restores=number)

    def not_pushed_error(self) -> ProtocolError:
        others = [task for task in pushed_tasks(self._store) if task != self.task]
        return ProtocolError(
            f"No protocol for the task {quoted(self.task)} has been pushed to {self._store}. "
            "Run `governor protocol push FILE`, with that `task` in the file, and with this store as --store."
            + (f" Other tasks have one. {did_you_mean(self.task, others)}" if others else "")
        )

    def _parse_version(self, data: bytes) -> Version:
        return parse_stored(Version, data, f"A version of {self.task}")
