"""The time source, which tests can replace."""

import asyncio
import time


class Clock:
    """The system's clock. See `governor.testing.FakeClock` for one that never waits."""

    def now(self) -> float:
        """The seconds since the epoch."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        """Block the calling thread for `seconds`."""
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        """Suspend the calling task for `seconds`."""
        await asyncio.sleep(seconds)


class BackdatedClock(Clock):
    """Runs `seconds_ago` behind the system's clock. Unlike any other, it also dates runs and steps. For the demo."""

    def __init__(self, seconds_ago: float) -> None:
        self.seconds_ago = seconds_ago

    def now(self) -> float:
        return super().now() - self.seconds_ago
