"""A protocol together with its source text and plan files, which can be stored and loaded again."""

import json
import os
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeVar

from pydantic import ValidationError

from governor.errors import ProtocolError
from governor.protocol import Protocol, parse, tree
from governor.protocol.diagnostics import Diagnostics
from governor.protocol.loader import read_text
from governor.protocol.macros import plan_file_reader
from governor.records import Record
from governor.util.error_text import shorten

R = TypeVar("R", bound=Record)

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
    def of(cls, name: str, text: str, files: Mapping[str, str]) -> Self:
        """Parse `text`, taking its plans from `files`. Raises `ProtocolError`."""

        def read_plan(plan: str) -> str:
            if plan not in files:
                raise ProtocolError("This plan was not stored with the protocol. Push it again.")
            return files[plan]

        return cls._parse(name, text, read_plan, needs_keys=False)

    @classmethod
    def _parse(cls, name: str, text: str, read_plan: Callable[[str], str], *, needs_keys: bool) -> Self:
        files: dict[str, str] = {}

        def keep_plan(plan: str) -> str:
            return files.setdefault(plan, read_plan(plan))

        with LOAD_LOCK:
            protocol = parse(text, name=name, read_plan=keep_plan, needs_keys=needs_keys)
        return cls(name, text, files, protocol)

    @classmethod
    def read(cls, path: Path, name: str, read_plan: Callable[[str], str] | None = None) -> Self:
        """Read a protocol file and its plans. An empty protocol is a `ProtocolError`."""
        name = shorten(name, 1000)
        text = re.sub("\r\n?", "\n", read_text(path, name).removeprefix("\ufeff"))
        return cls._parse(name, text, read_plan or plan_file_reader(path.parent), needs_keys=True)

    @property
    def tree(self) -> tree.ValueNode:
        return tree.from_yaml(self.text, Diagnostics(self.name))

    def dump(self) -> bytes:
        return json.dumps({"format": 1, "text": self.text, "files": self.files}, sort_keys=True).encode()


class StoredDocument(Record):
    format: Literal[1]
    text: str
    files: dict[str, str]

    def load(self, name: str) -> ProtocolDocument:
        return ProtocolDocument.of(name, self.text, self.files)


def parse_stored(model: type[R], data: bytes, name: str) -> R:
    try:
        return model.model_validate_json(data)
    except ValidationError:
        problem = "It is damaged, or was stored by a newer Governor. Upgrade Governor here."
        raise ProtocolError(f"{name}: {problem}") from None
