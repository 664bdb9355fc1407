"""The guard that keeps the condition variable `tainted`."""

from governor.adapter.calls import ModelCall
from governor.engine import taint
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard, handle_store_error
from governor.engine.policy import Policy
from governor.errors import StoreError

_NOT_CARRIED = (
    "`tainted` may be false where it should be true. An untrusted step has run, and then a call that reads `tainted`, "
    "each as a run of its own. Put the loop that makes these calls in `with gov.run():`, or give them a thread_id."
)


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
        is_lone = self.kind != "model" and attempt.parent is None and taint.is_outside_runs(attempt)
        if is_lone and not taint.take_from_reply(attempt) and self._reads_taint(attempt):
            attempt.run.engine.warn_once(_NOT_CARRIED)

    async def settle(self, attempt: Attempt) -> None:
        if attempt.policy.untrusted and attempt.took_effect:
            taint.add_output(attempt)
        if taint.is_outside_runs(attempt):
            if isinstance(attempt.call, ModelCall):
                if attempt.succeeded:
                    taint.pass_to_requests(attempt, attempt.call)
            elif attempt.parent is None and attempt.run.stored.taint:
                attempt.run.engine.reply_taint.has_untrusted_output = True
        for thread in list(attempt.invocation.nested_threads.values()):
            if thread.has_changes:
                await attempt.run.engine.threads.save(thread, attempt.driver)

    def _reads_taint(self, attempt: Attempt) -> bool:
        conditions = filter(
            None, (self.constraints.requires, self.constraints.approval, self.constraints.ensures)
        )
        return any("tainted" in attempt.run.protocol.conditions[each].names for each in conditions)

    async def _load_nested_thread(self, attempt: Attempt) -> None:
        """A subagent may have a thread of its own, which other runs use too."""
        thread = attempt.invocation.nested_thread(attempt.call.thread)
        if thread is None or thread.loaded:
            return
        try:
            await attempt.run.engine.client.acall(attempt.driver, thread.load)
        except StoreError as error:
            handle_store_error(attempt, "what came earlier in its thread", error)
