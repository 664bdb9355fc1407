"""Hooks the SDKs that retry any error from their transport, and wrap it in a connection error."""

import functools
from typing import Any

from governor.adapter import SCOPES
from governor_http.sdk_errors import unwrapping


def install(module: Any) -> None:
    sync, other = getattr(module, "SyncAPIClient", None), getattr(module, "AsyncAPIClient", None)
    if sync is None or other is None:
        return
    request, async_request = sync.request, other.request

    @functools.wraps(request)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if not SCOPES.get():
            return request(*args, **kwargs)
        with unwrapping():
            return request(*args, **kwargs)

    @functools.wraps(async_request)
    async def async_hooked(*args: Any, **kwargs: Any) -> Any:
        if not SCOPES.get():
            return await async_request(*args, **kwargs)
        with unwrapping():
            return await async_request(*args, **kwargs)

    sync.request, other.request = hooked, async_hooked
