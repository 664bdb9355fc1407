"""The way to the store: off the event loop, and failing open or closed as the caller needs."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from governor.engine.drivers import SYNC, Driver, finish
from governor.errors import StoreError
from governor.stores.base import Store

T = TypeVar("T")
log = logging.getLogger("governor")

REST_SECONDS = 5.0
"""How long optional work leaves a store alone after it has failed."""


class Link:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._failed_at: float | None = None

    @property
    def resting(self) -> bool:
        return self._failed_at is not None and time.monotonic() - self._failed_at < REST_SECONDS

    async def must(self, driver: Driver, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Work that a limit depends on. Raises `StoreError`."""
        try:
            result = await (driver if self.store.blocking else SYNC).blocking(work, *args, **kwargs)
        except StoreError as error:
            if self._failed_at is None:
                log.warning("The store is unavailable: %s", error)
            self._failed_at = time.monotonic()
            raise
        self._failed_at = None
        return result

    async def may(self, driver: Driver, work: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        """Work that a run can do without. Gives `None` while the store is down."""
        if self.resting:
            return None
        try:
            return await self.must(driver, work, *args, **kwargs)
        except StoreError:
            return None

    def must_now(self, work: Callable[..., T], *args: Any) -> T:
        return finish(self.must(SYNC, work, *args))

    def may_now(self, work: Callable[..., T], *args: Any) -> T | None:
        return finish(self.may(SYNC, work, *args))
