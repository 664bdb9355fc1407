"""An agent's requests to change a limit. They are stored, and only a person's command applies one."""

import os
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeVar

from pydantic import Field

from governor.engine.run import Run
from governor.errors import GovernorError, ProtocolError
from governor.live_protocol.amendments.keys import Key, LimitValue, format_limit, resolve_key, with_value
from governor.live_protocol.amendments.yaml_edit import as_yaml
from governor.live_protocol.document import parse_stored
from governor.records import Record
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util.error_text import quoted
from governor.util.serialization import fix_surrogates

T = TypeVar("T")

TOOL = "request_protocol_change"
MAX_CHARACTERS = 1000
"""For each of the key, the value and the reason."""
MAX_PER_RUN = 3
MAX_PENDING = 100
"""For each task. The same number of decided requests is kept."""
MAX_RETENTION_SECONDS = 36500 * 86400


class Amendment(Record):
    id: str
    task: str
    path: Key
    value: LimitValue
    was: str
    """The limit's value in the run's protocol."""
    reason: str
    run: str
    labels: dict[str, str] = Field(default_factory=dict)
    base: str
    """The hash of the run's protocol."""
    asked_at: datetime
    expires_at: datetime
    status: Literal["pending", "accepted", "rejected"] = "pending"
    note: str = ""
    """The reviewer's comment."""

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def change(self) -> str:
        return f"{self.key}: {as_yaml(self.value)}"


class _StoredAmendments(Record):
    """A task's requests are stored under one key, so that limits and decisions on them are atomic."""

    format: Literal[1] = 1
    amendments: tuple[Amendment, ...] = ()


def submit(run: Run, tools: Collection[str], key: str, value: LimitValue, reason: str) -> Amendment:
    """Store a request, or return an equal pending one. Raises `ProtocolError`, with a message for the model."""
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
        labels=run.labels,
        base=protocol.hash,
        asked_at=now,
        expires_at=now + timedelta(seconds=min(protocol.retention, MAX_RETENTION_SECONDS)),
    )

    def add(stored: dict[str, Amendment]) -> Amendment:
        pending = {each.change: each for each in stored.values() if each.status == "pending"}
        if amendment.change in pending:
            return pending[amendment.change]
        if sum(each.run == run.id for each in stored.values()) >= MAX_PER_RUN:
            raise ProtocolError(f"A run can make {MAX_PER_RUN} requests, and this one has. Go on without it.")
        if len(pending) >= MAX_PENDING:
            raise ProtocolError(f"{MAX_PENDING} requests already wait for a person. Go on without it.")
        return stored.setdefault(amendment.id, amendment)

    if run.sandboxed:
        return amendment
    return run.engine.client.call(lambda: _update(run.engine.store, protocol.task, add))


def amendments(store: Store, *, expired: bool = False) -> list[Amendment]:
    """The requests of all tasks, oldest first. `expired` adds those that have yet to be deleted."""
    stored = (store.get(name, "") for name in store.spaces(make_key("amendments")[:-1]))
    return sorted(
        (each for data in stored for each in _parse(data, expired=expired)), key=lambda each: each.asked_at
    )


def find(store: Store, prefix: str) -> Amendment:
    found = [each for each in amendments(store) if prefix and each.id.startswith(prefix)]
    if len(found) != 1:
        problem = "More than one request starts with" if found else "No request has the id"
        raise GovernorError(f"{problem} {quoted(prefix)}. `governor protocol amendments` lists them.")
    return found[0]


def check_pending(amendment: Amendment) -> None:
    if amendment.status != "pending":
        raise GovernorError(f"The request {amendment.id} has already been {amendment.status}.")


def decide(store: Store, amendment: Amendment, status: Literal["accepted", "rejected"], note: str) -> None:
    """Record a decision. Of several concurrent ones, all but the first raise `GovernorError`."""

    def set_status(stored: dict[str, Amendment]) -> None:
        if amendment.id not in stored:
            raise GovernorError(f"The request {amendment.id} has expired.")
        check_pending(stored.pop(amendment.id))
        stored[amendment.id] = amendment.model_copy(update={"status": status, "note": note})

    _update(store, amendment.task, set_status)


def reopen(store: Store, amendment: Amendment) -> None:
    """Undo the decision on a request. `amendment` is the request as it was before."""
    _update(store, amendment.task, lambda stored: stored.update({amendment.id: amendment}))


def remove(store: Store, amendment: Amendment) -> None:
    _update(store, amendment.task, lambda stored: stored.pop(amendment.id, None))


def _update(store: Store, task: str, change: Callable[[dict[str, Amendment]], T]) -> T:
    """Atomically let `change` modify a task's requests, by id, and return its result."""
    space = make_key("amendments", task)
    while True:
        old = store.get(space, "")
        result = change(stored := {each.id: each for each in _parse(old)})
        for each in [each for each in stored.values() if each.status != "pending"][:-MAX_PENDING]:
            del stored[each.id]
        ttl = max([1, *((each.expires_at - datetime.now(UTC)).total_seconds() for each in stored.values())])
        new = _StoredAmendments(amendments=tuple(stored.values())).model_dump_json().encode()
        if store.swap(space, "", old, new, ttl):
            return result


def _parse(data: bytes | None, *, expired: bool = False) -> list[Amendment]:
    stored = parse_stored(_StoredAmendments, b"{}" if data is None else data, "The list of requests")
    return [each for each in stored.amendments if expired or each.expires_at > datetime.now(UTC)]
