"""The last good result of a call, kept for `use_cached_if_available` and read by nothing else."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING
from governor.stores.keys import make_key
from governor.util.serialization import to_payload

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt


async def keep(attempt: Attempt) -> None:
    key, frozen = _key(attempt), attempt.call.freeze(attempt.result)
    if key is None or frozen is NOTHING:
        return
    cache, engine = attempt.policy.entry.cache, attempt.engine
    entry = {"at": engine.clock.now(), "result": frozen}
    if cache.scope == "thread":
        attempt.invocation.thread.set("cache", key, entry)
    else:
        ttl = min(cache.max_age_seconds, attempt.rulebook.retention)
        await engine.link.atry_call(
            attempt.driver, engine.store.put, key, {"entry": json.dumps(entry).encode()}, ttl
        )


async def recall(attempt: Attempt) -> Any:
    cache, engine, key = attempt.policy.entry.cache, attempt.engine, _key(attempt)
    if key is None or attempt.call.observed:
        return NOTHING
    if cache.scope == "thread":
        entry = attempt.invocation.thread.get("cache", key)
    else:
        stored = await engine.link.atry_call(attempt.driver, engine.store.get, key, "entry")
        entry = None if stored is None else json.loads(stored)
    if entry is None or (age := engine.clock.now() - entry["at"]) > cache.max_age_seconds:
        return NOTHING
    return attempt.call.thaw(entry["result"], stale_seconds=age)


def _key(attempt: Attempt) -> str | None:
    """`None` where it is not certain whose result this is, so that nobody is shown another's."""
    call, scope = attempt.call, attempt.policy.entry.cache.scope
    owner = "" if scope in ("thread", "task") else attempt.run.labels.get(scope)
    caller = to_payload(call.caller(wide=scope != "thread"))
    if owner is None or attempt.input.opaque or caller.opaque:
        return None
    return make_key(
        "cache", attempt.rulebook.task, scope, owner, call.kind, call.name, attempt.input.hash, caller.hash
    )
