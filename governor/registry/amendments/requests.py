"""An agent's requests to change a limit. They wait in the store, and only a person's command acts on one."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import ValidationError

from governor.engine.run import Run
from governor.errors import GovernorError, ProtocolError
from governor.records import Record
from governor.registry.amendments.keys import Key, LimitValue, format_limit, resolve_key, with_value
from governor.registry.amendments.yaml_edit import as_yaml
from governor.registry.document import unreadable_error
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util.messages import quoted
from governor.util.serialization import fix_surrogates

TOOL = "request_protocol_change"
MAX_CHARACTERS = 1000
"""Of a key, of a value, and of a reason."""
MAX_PER_RUN = 3
MAX_PENDING = 100
"""For one task. As many decided ones are kept."""
_LONGEST = timedelta(days=36500)

Status = Literal["pending", "accepted", "rejected"]


class Amendment(Record):
    id: str
    task: str
    path: Key
    value: LimitValue
    was: str
    """The limit under the run's protocol."""
    reason: str
    run: str
    base: str
    """The hash of the run's protocol."""
    asked_at: datetime
    expires_at: datetime
    status: Status = "pending"
    note: str = ""
    """What the person said."""

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def change(self) -> str:
        return f"{self.key}: {as_yaml(self.value)}"


class _Stored(Record):
    """All of a task's, under one key, so that their bounds and decisions are atomic."""

    format: Literal[1] = 1
    amendments: tuple[Amendment, ...] = ()


def submit(run: Run, tools: Collection[str], key: str, value: LimitValue, reason: str) -> Amendment:
    """Store a request, or find the same one waiting. What it raises is written for the model."""
    protocol, reason = run.protocol, fix_surrogates(reason).strip()
    if isinstance(value, str | list):
        value = fix_surrogates(value) if isinstance(value, str) else [fix_surrogates(each) for each in value]
    for name, text in (("key", key), ("value", str(value)), ("reason", reason)):
        if len(text) > MAX_CHARACTERS:
            raise ProtocolError(f"The {name} is longer than {MAX_CHARACTERS} characters. Shorten it.")
    if not reason or not all(str(each).strip() for each in (value if isinstance(value, list) else [value])):
        raise ProtocolError("Give the new value, and a reason that a person can judge it by.")
    if protocol.hash is None:
        raise ProtocolError("This run has no protocol, and so no limit to change.")
    path = resolve_key(key, protocol.config, tools)
    was = format_limit(protocol.config, path)
    if format_limit(with_value(protocol.config, path, value), path) == was:
        raise ProtocolError(f"{'.'.join(path)} is {was} already. Ask for the value that you need.")
    now = datetime.now(UTC)
    amendment = Amendment(
        id=os.urandom(4).hex(),
        task=protocol.task,
        path=path,
        value=value,
        was=was,
        reason=protocol.redactor.redact_text(reason),
        run=run.id,
        base=protocol.hash,
        asked_at=now,
        expires_at=now + timedelta(seconds=min(protocol.retention, _LONGEST.total_seconds())),
    )

    def added(known: list[Amendment]) -> list[Amendment]:
        pending = [each for each in known if each.status == "pending"]
        if any(each.change == amendment.change for each in pending):
            return known
        if sum(each.run == run.id for each in known) >= MAX_PER_RUN:
            raise ProtocolError(f"A run can make {MAX_PER_RUN} requests, and this one has. Go on without it.")
        if len(pending) >= MAX_PENDING:
            raise ProtocolError(f"{MAX_PENDING} requests already wait for a person. Go on without it.")
        return [*known, amendment]

    if run.sandboxed:
        return amendment
    stored = run.engine.client.call(_change, run.engine.store, protocol.task, added)
    return next(
        (each for each in stored if (each.status, each.change) == ("pending", amendment.change)), amendment
    )


def amendments(store: Store) -> list[Amendment]:
    """Of every task, the oldest first."""
    stored = (store.get(name, "") for name in store.spaces(make_key("amendments")[:-1]))
    return sorted((each for data in stored for each in _read(data)), key=lambda each: each.asked_at)


def find(store: Store, start: str) -> Amendment:
    found = [each for each in amendments(store) if start and each.id.startswith(start)]
    if len(found) != 1:
        problem = "More than one request starts with" if found else "No request has the id"
        raise GovernorError(f"{problem} {quoted(start)}. `governor protocol amendments` lists them.")
    return found[0]


def check_pending(amendment: Amendment) -> None:
    if amendment.status != "pending":
        raise GovernorError(f"The request {amendment.id} has already been {amendment.status}.")


def reject(store: Store, amendment: Amendment, note: str) -> None:
    _move(store, amendment, "rejected", note)


@contextmanager
def accepting(store: Store, amendment: Amendment, note: str) -> Iterator[None]:
    """Of several people who decide at once, one enters. The request waits again if the block fails."""
    _move(store, amendment, "accepted", note)
    try:
        yield
    except BaseException:
        _change(
            store,
            amendment.task,
            lambda known: [amendment if each.id == amendment.id else each for each in known],
        )
        raise


def _move(store: Store, amendment: Amendment, status: Status, note: str) -> None:
    def moved(known: list[Amendment]) -> list[Amendment]:
        others = [each for each in known if each.id != amendment.id]
        if len(others) == len(known):
            raise GovernorError(f"The request {amendment.id} has expired.")
        check_pending(next(each for each in known if each.id == amendment.id))
        return [*others, amendment.model_copy(update={"status": status, "note": note})]

    _change(store, amendment.task, moved)


def _change(store: Store, task: str, change: Callable[[list[Amendment]], list[Amendment]]) -> list[Amendment]:
    name = make_key("amendments", task)
    while True:
        old = store.get(name, "")
        known = change(_read(old))
        dropped = {each.id for each in [each for each in known if each.status != "pending"][:-MAX_PENDING]}
        known = [each for each in known if each.id not in dropped]
        ttl = max([1, *((each.expires_at - datetime.now(UTC)).total_seconds() for each in known)])
        if store.swap(name, "", old, _Stored(amendments=tuple(known)).model_dump_json().encode(), ttl):
            return known


def _read(data: bytes | None) -> list[Amendment]:
    try:
        stored = _Stored() if data is None else _Stored.model_validate_json(data)
    except ValidationError:
        raise unreadable_error("The list of requests") from None
    return [each for each in stored.amendments if each.expires_at > datetime.now(UTC)]
