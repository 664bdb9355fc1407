"""A protocol with its text, comments and all, in a form that can travel through the store."""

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
from governor.protocol.macros import plans_in
from governor.util.messages import shorten

FORMAT = 1

LOADING = threading.Lock()
"""Loading imports libraries, and a child that was forked in mid-import would wait for ever on its lock."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOADING.acquire, after_in_parent=LOADING.release, after_in_child=LOADING.release
    )


@dataclass(frozen=True)
class ProtocolDocument:
    name: str
    """What messages call it."""
    text: str
    files: Mapping[str, str]
    """The plans that its macros name."""
    protocol: Protocol

    @classmethod
    def of(cls, name: str, text: str, files: Mapping[str, str]) -> ProtocolDocument:
        def stored(plan: str) -> str:
            if plan not in files:
                raise ProtocolError("This plan was not stored with the protocol. Push it again.")
            return files[plan]

        return cls._parsed(name, text, stored)

    @classmethod
    def _parsed(cls, name: str, text: str, read_plan: Callable[[str], str]) -> ProtocolDocument:
        files: dict[str, str] = {}
        with LOADING:
            protocol = parse(text, name=name, read_plan=lambda plan: files.setdefault(plan, read_plan(plan)))
        return cls(name, text, files, protocol)

    @classmethod
    def read(cls, path: Path, name: str, read_plan: Callable[[str], str] | None = None) -> ProtocolDocument:
        name = shorten(name, 1000)
        text = re.sub("\r\n?", "\n", read_text(path, name).removeprefix("\ufeff"))
        edition = cls._parsed(name, text, read_plan or plans_in(path.parent))
        if edition.tree.value is None:
            raise ProtocolError(
                f"{name}: The file has no keys, which would lift every limit. If you mean that, write `mode: enforce`."
            )
        return edition

    @property
    def tree(self) -> tree.Node:
        return tree.from_yaml(self.text, Problems(self.name))

    def dump(self) -> bytes:
        return json.dumps({"format": FORMAT, "text": self.text, "files": self.files}, sort_keys=True).encode()

    @classmethod
    def load(cls, data: bytes, name: str) -> ProtocolDocument:
        return cls.of(name, *undumped(data, name))


def undumped(data: bytes, name: str) -> tuple[str, dict[str, str]]:
    """The text and files, which can be shown even where they cannot be loaded."""
    try:
        match json.loads(data):
            case {"format": 1, "text": str(text), "files": dict(files)}:
                return text, files
    except ValueError:
        pass
    raise unreadable(name)


def unreadable(name: str) -> ProtocolError:
    return ProtocolError(f"{name}: It is damaged, or was stored by a newer Governor. Upgrade Governor here.")
