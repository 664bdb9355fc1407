"""The guard that keeps the condition variable `tainted`."""

from governor.engine import taint
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard, handle_store_error
from governor.engine.policy import Policy
from governor.errors import StoreError


class TrackTaint(Guard):
    id = "TrackTaint"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.protocol.tracks_taint

    async def admit(self, attempt: Attempt) -> None:
        await self._load_nested_thread(attempt)
        # What an untrusted step passes to the calls inside it may already be from outside.
        for outer in attempt.ancestors:
            if outer.policy.untrusted:
                taint.add_output(outer)
        with attempt.invocation.history_lock:
            taint.share(attempt)

    async def settle(self, attempt: Attempt) -> None:
        if attempt.policy.untrusted and attempt.took_effect:
            taint.add_output(attempt)
        for thread in list(attempt.invocation.nested_threads.values()):
            if thread.has_changes:
                await attempt.run.engine.threads.save(thread, attempt.driver)

    async def _load_nested_thread(self, attempt: Attempt) -> None:
        """A subagent may have a thread of its own, which other runs use too."""
        thread = attempt.invocation.nested_thread(attempt.call.thread)
        if thread is None or thread.loaded:
            return
        try:
            await attempt.run.engine.client.acall(attempt.driver, thread.load)
        except StoreError as error:
            handle_store_error(attempt, "what came earlier in its thread", error)
