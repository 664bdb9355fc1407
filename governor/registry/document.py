"""A protocol together with its source text and plan files, which can be stored and loaded again."""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from governor.errors import ProtocolError
from governor.protocol import Protocol, parse, tree
from governor.protocol.diagnostics import Problems
from governor.protocol.loader import read_text
from governor.protocol.macros import plan_file_reader
from governor.util.messages import shorten

LOAD_LOCK = threading.Lock()
"""Held while loading, which imports libraries. A child forked during an import would deadlock on its lock."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOAD_LOCK.acquire, after_in_parent=LOAD_LOCK.release, after_in_child=LOAD_LOCK.release
    )


@dataclass(frozen=True)
class ProtocolDocument:
    name: str
    """Identifies it in error messages."""
    text: str
    files: Mapping[str, str]
    """The text of the plan files that its macros name."""
    protocol: Protocol

    @classmethod
    def of(cls, name: str, text: str, files: Mapping[str, str]) -> ProtocolDocument:
        """Parse `text`, taking its plans from `files`. Raises `ProtocolError`."""

        def read_plan(plan: str) -> str:
            if plan not in files:
                raise ProtocolError("This plan was not stored with the protocol. Push it again.")
            return files[plan]

        return cls._parse(name, text, read_plan)

    @classmethod
    def _parse(cls, name: str, text: str, read_plan: Callable[[str], str]) -> ProtocolDocument:
        files: dict[str, str] = {}
        with LOAD_LOCK:
            protocol = parse(text, name=name, read_plan=lambda plan: files.setdefault(plan, read_plan(plan)))
        return cls(name, text, files, protocol)

    @classmethod
    def read(cls, path: Path, name: str, read_plan: Callable[[str], str] | None = None) -> ProtocolDocument:
        """Read a protocol file and its plans. An empty protocol is a `ProtocolError`."""
        name = shorten(name, 1000)
        text = re.sub("\r\n?", "\n", read_text(path, name).removeprefix("\ufeff"))
        document = cls._parse(name, text, read_plan or plan_file_reader(path.parent))
        if document.tree.value is None:
            raise ProtocolError(
                f"{name}: The file has no keys, which would lift every limit. If you mean that, write `mode: enforce`."
            )
        return document

    @property
    def tree(self) -> tree.ValueNode:
        return tree.from_yaml(self.text, Problems(self.name))

    def dump(self) -> bytes:
        return json.dumps({"format": 1, "text": self.text, "files": self.files}, sort_keys=True).encode()

    @classmethod
    def load(cls, data: bytes, name: str) -> ProtocolDocument:
        return cls.of(name, *parse_stored(data, name))


def parse_stored(data: bytes, name: str) -> tuple[str, dict[str, str]]:
    """The text and files of a dumped document, without validating the protocol."""
    try:
        match json.loads(data):
            case {"format": 1, "text": str(text), "files": dict(files)}:
                return text, files
    except ValueError:
        pass
    raise unreadable_error(name)


def unreadable_error(name: str) -> ProtocolError:
    """The error for stored data that cannot be parsed."""
    return ProtocolError(f"{name}: It is damaged, or was stored by a newer Governor. Upgrade Governor here.")
