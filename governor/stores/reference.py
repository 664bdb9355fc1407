"""Names a store for another process, without its password."""

import os
import re
import socket
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from governor.errors import ProtocolError, StoreError
from governor.stores import Store, open_store

_SQLITE = "sqlite:///"
_HAS_PASSWORD = re.compile(r"@|[?&][^=&]*(?:pass|%)[^=&]*=", re.IGNORECASE)
_LOCAL = re.compile(r"^sqlite:|://(?:localhost|127\.|\[::1\])")


def configured_url() -> str | None:
    return os.environ.get("GOVERNOR_STORE", "").strip() or None


@dataclass(frozen=True, slots=True)
class StoreReference:
    name: str
    """As the store prints itself."""
    url: str | None
    """`None` if it was given as a client, or its URL has a password."""
    host: str

    @classmethod
    def of(cls, store: Store, given: Any) -> Self:
        """`given` is the URL or client that `store` was opened with."""
        name = str(store)
        if not name.startswith(_SQLITE):
            is_public = isinstance(given, str) and not _HAS_PASSWORD.search(given)
            return cls(name, given if is_public else None, socket.gethostname())
        with suppress(StoreError):
            store.get("", "")  # This creates the file, so that a missing one means another file system.
        return cls(name, name, socket.gethostname())

    @property
    def is_in_memory(self) -> bool:
        return self.name == "memory://"

    @property
    def is_missing(self) -> bool:
        return self.name.startswith(_SQLITE) and not Path(self.name.removeprefix(_SQLITE)).exists()

    @property
    def may_be_another(self) -> bool:
        """Whether its name is local to a machine, and this is another machine."""
        return self.host != socket.gethostname() and bool(_LOCAL.search(self.name))

    def find_in(self, candidates: Iterable[Any]) -> Any:
        """The first of these URLs and clients that is for this store, or `None`. It connects to none."""
        for given in (each for each in candidates if each is not None):
            with suppress(ProtocolError), closing(open_store(given)) as store:
                if _with_defaults(str(store)) == _with_defaults(self.name):
                    return given
        return None


def _with_defaults(name: str) -> str:
    found = re.fullmatch(r"(rediss?://[^/]+?)(:\d+)?(?:/(\d*))?", name)
    return name if found is None else f"{found[1]}{found[2] or ':6379'}/{found[3] or 0}"
