"""Warns of a Redis that drops keys when it is full."""

import logging
from typing import Any

from redis import RedisCluster
from redis.exceptions import RedisClusterException, RedisError

log = logging.getLogger("governor")


def warn_of_eviction(client: Any, store: str) -> None:
    """It reads INFO, since managed services often forbid CONFIG. Blocks on the server."""
    try:
        if isinstance(client, RedisCluster):
            primaries = client.get_primaries()  # type: ignore[no-untyped-call]
            nodes = [client.info("memory", target_nodes=node) for node in primaries]
        else:
            nodes = [client.info("memory")]
    except (RedisError, RedisClusterException, OSError, ValueError) as error:
        log.debug("The eviction policy of %s cannot be read: %s", store, type(error).__name__)
        return
    # The `volatile-*` policies count too, since a balance expires after its window.
    if evicting := sorted({each.get("maxmemory_policy", "noeviction") for each in nodes} - {"noeviction"}):
        log.warning(
            "The store %s has the eviction policy %s. When it is full it can drop a ledger, and its caps "
            "would start again from zero. Set maxmemory-policy to noeviction.",
            store,
            " and ".join(evicting),
        )
