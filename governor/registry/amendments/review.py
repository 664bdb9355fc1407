"""What accepting a request would do to the protocol as it is now, and doing exactly that."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from governor.errors import GovernorError
from governor.protocol import warnings_for
from governor.registry.amendments.keys import shown
from governor.registry.amendments.requests import Amendment, accepting
from governor.registry.amendments.yaml_edit import amended
from governor.registry.document import ProtocolDocument
from governor.registry.versions import Overtaken, Version, Versions
from governor.stores.base import Store
from governor.tuning.audit.report import Finding, RunAudit
from governor.util.messages import quoted


@dataclass(frozen=True)
class Difference:
    """One run's findings that the change would lift, and those that it would add."""

    run: str
    lifted: list[Finding]
    added: list[Finding]


@dataclass(frozen=True)
class Effect:
    runs: int
    with_findings_now: int
    with_findings_after: int
    differences: list[Difference]
    undecided: list[str]


class Review:
    """Of the current version in the store, or else of `file`."""

    def __init__(self, store: Store, amendment: Amendment, file: Path | None) -> None:
        self._store, self.amendment, self._file = store, amendment, file
        self._versions = Versions(store, amendment.task)
        self._version = self._versions.current()
        if file is not None:
            self.current = ProtocolDocument.read(file, str(file))
        elif self._version is not None:
            self.current = self._versions.edition(self._version)
        else:
            raise GovernorError(
                f"No protocol for the task {quoted(amendment.task)} has been pushed to this store. "
                "Name the file that its Governor reads, with --file."
            )
        if (task := self.current.protocol.task) != amendment.task:
            raise GovernorError(
                f"{file} is for the task {quoted(task)}, and the request for {quoted(amendment.task)}."
            )
        self.amended = amended(self.current, amendment.path, amendment.value)

    def remarks(self) -> list[str]:
        """What the difference in the text does not show."""
        asked, old, new = self.amendment, self.current.protocol, self.amended.protocol
        found = [warning for warning in warnings_for(new) if warning not in warnings_for(old)]
        if (now := shown(old, asked.path)) != asked.was:
            found.append(f"{asked.key} was {asked.was} when the agent asked, and is {now} now.")
        if asked.path[0] == "tools" and old.unlisted_tools == "deny" and not old.lists("tool", asked.path[1]):
            found.append(f"This also lists {asked.path[1]}, which unlisted_tools has denied until now.")
        if self.amended.text.count("#") < self.current.text.count("#"):
            found.append("Comments are lost. To keep them, make the change in the file yourself.")
        pushed = self._version is not None and any(
            each.hash == asked.base for each in self._versions.history()
        )
        if self._file is None and not pushed:
            found.append("The run that asked was not under a pushed version. To change a file, give --file.")
        elif self._file is not None and pushed:
            found.append("A Governor that follows the store sees this only once the file is pushed.")
        return found

    def audit(self, last: int) -> Effect:
        from governor.tuning.audit.auditor import Auditor
        from governor.tuning.history.sources import from_store

        now: list[RunAudit] = []
        after: list[RunAudit] = []
        with (
            Auditor(self.current.protocol, partial=True) as old,
            Auditor(self.amended.protocol, partial=True) as new,
        ):
            for recording in from_store(self._store, self.amendment.task, last=last):
                now += old.add(recording)
                after += new.add(recording)
            now += old.finish()
            after += new.finish()
        before = {run.run: run for run in now}
        differences = [
            Difference(run.run, _only(before[run.run], run), _only(run, before[run.run])) for run in after
        ]
        undecided = {f"{each.rule}: {each.reason}" for run in (*now, *after) for each in run.undecided}
        return Effect(
            len(now),
            sum(bool(run.findings) for run in now),
            sum(bool(run.findings) for run in after),
            [each for each in differences if each.lifted or each.added],
            sorted(undecided),
        )

    def accept(self, note: str) -> Version | None:
        """Nothing is changed if the protocol is no longer the one that was reviewed."""
        asked = self.amendment
        with accepting(self._store, asked, note):
            if self._file is None:
                said = f"Request {asked.id}, {asked.change}. {note}".strip()
                return self._versions.push(self.amended, said, over=self._version)
            if ProtocolDocument.read(self._file, str(self._file)) != self.current:
                raise Overtaken(f"{self._file} was changed meanwhile. Nothing was written.")
            _replace(self._file.resolve(), self.amended.text)
            return None


def _only(run: RunAudit, other: RunAudit) -> list[Finding]:
    shared = {(each.step, each.rule) for each in other.findings}
    return [each for each in run.findings if (each.step, each.rule) not in shared]


def _replace(path: Path, text: str) -> None:
    """By a rename, so that no reader sees a part of it."""
    newline = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".governor-") as folder:
        draft = Path(folder, path.name)
        draft.write_text(text, encoding="utf-8", newline=newline)
        shutil.copymode(path, draft)
        draft.replace(path)
