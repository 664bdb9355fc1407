"""Working records: what enforcement must remember about a run or a thread."""

import json
import threading
from collections import defaultdict
from typing import Any

from governor.stores.base import Store
from governor.stores.keys import make_key


class Memory:
    """JSON values by kind and key, read from memory and written through to a store in batches."""

    def __init__(self, store: Store | None = None, name: str = "", ttl: float | None = None) -> None:
        self.store, self.name, self._ttl = store, name, ttl
        self.loaded = store is None
        self._kinds: dict[str, dict[str, Any]] = defaultdict(dict)
        self._changed: set[tuple[str, str]] = set()
        self._saving = threading.Lock()

    @property
    def unsaved(self) -> bool:
        return self.store is not None and bool(self._changed)

    def get(self, kind: str, key: str = "", default: Any = None) -> Any:
        return self._kinds[kind].get(key, default)

    def all(self, kind: str) -> list[tuple[str, Any]]:
        return list(self._kinds[kind].items())

    def set(self, kind: str, key: str, value: Any) -> None:
        self._kinds[kind][key] = value
        self._changed.add((kind, key))

    def remove(self, kind: str, key: str) -> None:
        self._kinds[kind].pop(key, None)
        self._changed.add((kind, key))

    def clear(self, *, but: str | None = None) -> None:
        for kind, values in list(self._kinds.items()):
            for key in list(values) if kind != but else ():
                self.remove(kind, key)

    def load(self) -> None:
        """What was set before the store could be read is newer, and stays."""
        for name, value in self.store.get_all(self.name).items() if self.store else ():
            kind, key = json.loads(name)
            self._kinds[kind].setdefault(key, json.loads(value))
        self.loaded = True

    def save(self) -> None:
        with self._saving:
            if self.store is None or not self._changed:
                return
            keys = [self._changed.pop() for _ in range(len(self._changed))]
            try:
                self.store.put(self.name, {make_key(*key): self._encoded(*key) for key in keys}, self._ttl)
            except BaseException:
                self._changed.update(keys)
                raise

    def discard(self) -> None:
        """Remove the stored copy, and keep none from now on."""
        with self._saving:
            store, self.store = self.store, None
            if store is not None:
                store.drop(self.name)

    def _encoded(self, kind: str, key: str) -> bytes | None:
        missing = object()
        value = self.get(kind, key, missing)
        return None if value is missing else json.dumps(value).encode()
