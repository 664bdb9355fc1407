"""Where a task's records about its tools are kept. Every method blocks on the store."""

from collections.abc import Callable
from typing import Generic, TypeVar

from pydantic import ValidationError

from governor.errors import StoreError
from governor.records import Record
from governor.stores.base import Store
from governor.stores.keys import make_key

R = TypeVar("R", bound=Record)

_TASKS = "tool tasks"


def tasks_with_records(store: Store) -> list[str]:
    """The tasks that have ever had such a record."""
    return list(store.get_all(_TASKS))


class ToolRecordRepository(Generic[R]):
    """One kind of record, by the name of its tool."""

    def __init__(self, kind: type[R], name: str, store: Store, task: str, ttl: float | None = None) -> None:
        self._store, self._task, self._kind, self._ttl = store, task, kind, ttl
        self._space = make_key(name, task)
        self._listed = False

    def get(self, tool: str) -> R | None:
        return self._decode(self._store.get(self._space, tool))

    def names(self) -> list[str]:
        return list(self._store.get_all(self._space))

    def all(self) -> dict[str, R]:
        stored = self._store.get_all(self._space)
        return {tool: record for tool, data in stored.items() if (record := self._decode(data)) is not None}

    def update(self, tool: str, change: Callable[[R | None], R | None]) -> tuple[R | None, R | None]:
        """Change a record atomically, and return it before and after. Only a difference is written."""
        old = new = None

        def changed(data: bytes | None) -> bytes | None:
            nonlocal old, new
            new = change(old := self._decode(data))
            return data if new == old else _encode(new)

        self._store.update(self._space, tool, changed, self._ttl)
        if new != old:
            self._register_task()
        return old, new

    def put(self, tool: str, record: R | None) -> None:
        self._store.put(self._space, {tool: _encode(record)}, self._ttl)
        self._register_task()

    def _register_task(self) -> None:
        if not self._listed:
            self._store.put(_TASKS, {self._task: b"1"})
            self._listed = True

    def _decode(self, data: bytes | None) -> R | None:
        try:
            return None if data is None else self._kind.model_validate_json(data)
        except ValidationError as error:
            raise StoreError(
                f"A tool's record in {self._space} is damaged. Remove it with `governor tools --forget NAME`."
            ) from error


def _encode(record: Record | None) -> bytes | None:
    return None if record is None else record.model_dump_json(exclude_defaults=True).encode()
