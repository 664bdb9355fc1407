"""The memory that the process uses."""

import functools
import os
import time
from typing import Any

FRESH_SECONDS = 0.1
_sample = (-FRESH_SECONDS, 0)


def resident_bytes() -> int:
    """Read at most every `FRESH_SECONDS`, since reading costs more than a quick step does."""
    global _sample
    now = time.monotonic()
    if now - _sample[0] >= FRESH_SECONDS:
        _sample = now, _process(os.getpid()).memory_info().rss
    return _sample[1]


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> Any:
    import psutil

    return psutil.Process(pid)
