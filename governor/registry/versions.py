"""The versions of a task's protocol in the store. Nothing here expires, and every method waits for the store."""

from __future__ import annotations

import hashlib
from datetime import UTC, datetime
from typing import Literal

from pydantic import ValidationError

from governor.errors import GovernorError, ProtocolError
from governor.records import Record
from governor.registry.document import ProtocolDocument, undumped, unreadable
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util.messages import did_you_mean, quoted

_TASKS = "protocol tasks"
_CURRENT = "current"


class Version(Record):
    format: Literal[1] = 1
    task: str
    number: int
    hash: str
    """The `protocol_hash` of the runs under it."""
    digest: str
    """Of its text and files, in which comments count too."""
    pushed_at: datetime
    note: str = ""
    restores: int | None = None
    """For a rollback, the version that it brought back."""

    @property
    def name(self) -> str:
        return f"version {self.number} of {self.task}"


class Overtaken(GovernorError):
    """A change was made for a version that is no longer the current one."""


def pushed_tasks(store: Store) -> list[str]:
    return sorted(store.get_all(_TASKS))


class Versions:
    """One key says which version is current, and a push ends by swapping it. So it happens wholly or not at all."""

    def __init__(self, store: Store, task: str) -> None:
        self._store, self.task = store, task
        self._entries, self._texts = make_key("protocol", task), make_key("protocol texts", task)

    def current(self) -> Version | None:
        data = self._store.get(self._entries, _CURRENT)
        return None if data is None else self._read(data)

    def history(self) -> list[Version]:
        """The newest first. Raises if there is none."""
        entries = self._store.get_all(self._entries)
        if _CURRENT not in entries:
            raise self.none_pushed()
        by_number = {version.number: version for version in map(self._read, entries.values())}
        return [by_number[number] for number in sorted(by_number, reverse=True)]

    def numbered(self, number: int | None) -> Version:
        """`None` is the current one."""
        history = self.history()
        found = next((each for each in history if number in (None, each.number)), None)
        if found is None:
            raise GovernorError(f"{self.task} has no version {number}. Its newest is {history[0].number}.")
        return found

    def text(self, version: Version) -> str:
        return undumped(self._stored(version), version.name)[0]

    def edition(self, version: Version) -> ProtocolDocument:
        return ProtocolDocument.load(self._stored(version), version.name)

    def push(
        self,
        edition: ProtocolDocument,
        note: str = "",
        *,
        over: Version | None = None,
        restores: int | None = None,
    ) -> Version | None:
        """`None` if it is current already. With `over`, it is pushed only while that version is current."""
        store, data = self._store, edition.dump()
        digest = hashlib.sha256(data).hexdigest()
        while True:
            head = store.get(self._entries, _CURRENT)
            last = None if head is None else self._read(head)
            if over is not None and last != over:
                raise Overtaken(f"Another version of {self.task} was pushed meanwhile. Nothing was changed.")
            if last is not None and last.digest == digest:
                return None
            version = Version(
                task=self.task,
                number=last.number + 1 if last else 1,
                hash=edition.protocol.hash,
                digest=digest,
                pushed_at=datetime.now(UTC),
                note=note,
                restores=restores,
            )
            store.put(self._texts, {digest: data})
            store.put(_TASKS, {self.task: b"1"})
            if last is not None:
                store.put(self._entries, {str(last.number): head})
            if store.swap(self._entries, _CURRENT, head, version.model_dump_json().encode()):
                return version

    def roll_back(self, number: int | None, note: str = "") -> Version | None:
        """By default to the version before the current one. A second rollback goes further back, not forward."""
        history = self.history()
        if number is None:
            number = history[0].number
            for version in history:
                if version.number == number and version.restores is not None:
                    number = version.restores
            if not (number := number - 1):
                raise GovernorError(f"{self.task} is as it was first pushed. To choose a version, give --to.")
        return self.push(self.edition(self.numbered(number)), note, over=history[0], restores=number)

    def none_pushed(self) -> ProtocolError:
        others = [task for task in pushed_tasks(self._store) if task != self.task]
        return ProtocolError(
            f"No protocol for the task {quoted(self.task)} has been pushed to {self._store}. "
            "Run `governor protocol push FILE`, with that `task` in the file, and with this store as --store."
            + (f" Other tasks have one. {did_you_mean(self.task, others)}" if others else "")
        )

    def _stored(self, version: Version) -> bytes:
        if (data := self._store.get(self._texts, version.digest)) is None:
            raise ProtocolError(f"The text of {version.name} is gone from the store. Push a version again.")
        return data

    def _read(self, data: bytes) -> Version:
        try:
            return Version.model_validate_json(data)
        except ValidationError:
            raise unreadable(f"A version of {self.task}") from None
