"""The last good result of a call, which only `use_cached_if_available` reads."""

import json
from typing import Any

from governor.adapter.calls import NOTHING
from governor.engine.attempt import Attempt
from governor.engine.state import CacheEntry
from governor.stores.keys import make_key
from governor.util.serialization import to_payload


async def save_result(attempt: Attempt) -> None:
    if (key := _key(attempt)) is None or (result := attempt.call.dump_result(attempt.result)) is NOTHING:
        return
    cache, engine = attempt.policy.config.cache, attempt.run.engine
    entry = CacheEntry(at=engine.clock.now(), result=result)
    if cache.scope == "thread":
        attempt.invocation.thread.cache[key] = entry
    else:
        ttl = min(cache.max_age_seconds, attempt.run.protocol.retention)
        fields = {"entry": json.dumps(entry).encode(), "labels": json.dumps(attempt.run.labels).encode()}
        await engine.client.atry_call(attempt.driver, engine.store.put, key, fields, ttl)


async def load_result(attempt: Attempt) -> Any:
    if (key := _key(attempt)) is None:
        return NOTHING
    cache, engine = attempt.policy.config.cache, attempt.run.engine
    if cache.scope == "thread":
        entry = attempt.invocation.thread.cache.get(key)
    else:
        stored = await engine.client.atry_call(attempt.driver, engine.store.get, key, "entry")
        entry = None if stored is None else json.loads(stored)
    if entry is None or (age := engine.clock.now() - entry["at"]) > cache.max_age_seconds:
        return NOTHING
    return attempt.call.load_result(entry["result"], stale_seconds=age)


def _key(attempt: Attempt) -> str | None:
    """`None` where it is not certain whose result this is, so that nobody gets another's."""
    call, run, scope = attempt.call, attempt.run, attempt.policy.config.cache.scope
    owner = "" if scope in ("thread", "task") else run.labels.get(scope)
    caller = to_payload(call.caller_identity(run.labels, across_threads=scope != "thread"))
    if call.observed or owner is None or attempt.input.opaque or caller.opaque:
        return None
    return make_key("cache", run.task, scope, owner, call.kind, call.name, attempt.input.hash, caller.hash)
