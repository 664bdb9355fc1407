"""What a pickle says about a Governor, and the arguments that this gives in the process that loads it."""

import os
import pickle
import uuid
import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from governor.adapter import Runtime
from governor.live_protocol.sources import PushedVersions, WatchedFile
from governor.pickling.attachments import AttachmentKey
from governor.protocol import Protocol
from governor.stores.reference import StoreReference, configured_url


@dataclass(slots=True)
class GovernorOrigin:
    """What a Governor was made from, where its parts do not say."""

    source: WatchedFile | PushedVersions | None
    store: Any
    """A URL or a client. `None` for the default file."""
    local_options: list[str]
    """The names of the arguments whose values are of use only in this process."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pid: int = field(default_factory=os.getpid)
    """Its copies in other processes have the same `id` and `pid`."""


@dataclass(frozen=True, slots=True)
class GovernorSnapshot:
    id: str
    pid: int
    protocol: Protocol | None
    """For a live one, its version at the time."""
    source: Path | str | None
    """A watched file, or the task whose pushed versions are followed."""
    store: StoreReference
    http: bool
    variable: tuple[str, str] | None
    """The module and name of a global variable that holds the Governor."""
    load_hooks: frozenset[Callable[[Runtime], None]]
    attachments: dict[AttachmentKey, bytes]

    @property
    def settings(self) -> Hashable:
        """Governors with equal settings can be one. A store in memory is like no other."""
        store = self.id if self.store.is_in_memory else self.store
        return self.protocol and self.protocol.hash, self.source, store, self.http, *self.attachments.items()

    def arguments(self, known_stores: Iterable[Any]) -> dict[str, Any]:
        """For the constructor. `known_stores` are the URLs and clients of this process's Governors."""
        return {"store": self._store(known_stores), "protocol": self._protocol(), "http": self.http}

    def report_lost_store(self, instead: str | None = None) -> None:
        """Raises if the copy would have shared caps all to itself, unless it is given a store `instead`."""
        why = "is in another process's memory" if self.store.is_in_memory else "does not exist here"
        problem = f"The store of this wrapped object's Governor, {self.store.name}, {why}"
        if instead is None and self.protocol is not None and self.protocol.budget.shared:
            raise pickle.UnpicklingError(
                f"{problem}, so the copy could not share its budget.shared caps. Give the Governor a store "
                "that both processes reach, or set GOVERNOR_STORE here to the one that the copy is to use."
            )
        uses = "a store of its own" if instead is None else "the one in GOVERNOR_STORE"
        warnings.warn(
            f"{problem}. The copy uses {uses}, so the two do not share runs, threads or limits.", stacklevel=2
        )

    def _store(self, known_stores: Iterable[Any]) -> Any:
        store, configured = self.store, configured_url()
        if store.is_in_memory or store.is_missing:
            self.report_lost_store(None if configured == "memory://" else configured)
            return configured or (store.url if store.is_in_memory else None)
        if store.may_be_another:
            warnings.warn(
                f"This wrapped object was pickled on {store.host}, where {store.name} may be another store. "
                "If so, the copy shares no runs, threads or limits with it. Use Redis, by a host name that all reach.",
                stacklevel=2,
            )
        if (found := store.url or store.find_in([configured, *known_stores])) is None:
            raise pickle.UnpicklingError(
                f"This wrapped object's Governor uses {store.name}, and a pickle holds no password and no client. "
                "Before you load it, set GOVERNOR_STORE to that store's URL, or create a Governor on that store."
            )
        return found

    def _protocol(self) -> Any:
        if isinstance(self.source, str):
            return PushedVersions(self.source)
        if self.source is not None:
            if self.source.exists():
                return WatchedFile(self.source)
            warnings.warn(
                f"This wrapped object's Governor watches {self.source}, which does not exist here. "
                "The copy keeps the version that it was pickled with.",
                stacklevel=2,
            )
        return self.protocol
