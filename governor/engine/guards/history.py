"""Guards on what came earlier in the thread, and those that keep as much of it as they need."""

from governor.engine import grounding, taint
from governor.engine.attempt import Attempt
from governor.engine.condition_context import as_data, result_data
from governor.engine.guards.base import Guard, handle_store_error
from governor.engine.policy import Policy
from governor.engine.recovery import cache
from governor.errors import StoreError


class RequireThreadState(Guard):
    """A rule must not be evaluated on a history that could not be read, nor a step add to one that cannot be kept."""

    id = "ThreadKnown"

    @staticmethod
    def applies(policy: Policy) -> bool:
        limits, conditions = policy.constraints, policy.protocol.conditions
        after_the_call = (limits.ensures, *(rule.when for _, rule in policy.rules))
        sources = filter(None, (limits.requires, limits.approval, *after_the_call))
        read = {name for source in sources for name in conditions[source].names}
        if policy.kind != "model" and policy.protocol.keeps_state_of(policy.kind, policy.name):
            return True
        return bool(limits.after or limits.grounded or read & {"vars", "results", "tainted"})

    async def admit(self, attempt: Attempt) -> None:
        invocation, run, driver = attempt.invocation, attempt.run, attempt.driver
        thread, client = invocation.thread, run.engine.client
        if thread is run.stored or thread.store is None:
            return
        was_down = client.down  # A store that is full still answers the reads below.
        try:
            if not thread.loaded:
                await client.acall(driver, invocation.load_thread)
            await run.engine.threads.verify(thread, run, invocation.info, driver)
            if was_down and run.protocol.keeps_state_of(self.kind, self.name):
                await client.acall(driver, client.probe)
        except StoreError as error:
            handle_store_error(attempt, "what came earlier in its thread", error)


class CallOrder(Guard):
    id, setting = "After", "{entry}.constraints.after"

    async def admit(self, attempt: Attempt) -> None:
        succeeded = attempt.invocation.thread.succeeded
        if missing := " and ".join(name for name in self.constraints.after or () if name not in succeeded):
            raise self.invalid_call(
                f"{self.name} may only come after a successful call to {missing}. Call that first"
            )


class TrackMessages(Guard):
    """Reads the messages that a step is given, for `grounded` and `tainted`."""

    id = "Listening"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.protocol.checks_grounding or policy.protocol.tracks_taint

    async def admit(self, attempt: Attempt) -> None:
        protocol = attempt.run.protocol
        with attempt.invocation.history_lock:
            for passage in attempt.call.new_passages(attempt, attempt.prompt):
                if protocol.checks_grounding:
                    grounding.add_passage(attempt, passage)
                if protocol.tracks_taint and passage.role == "result":
                    may_be_untrusted = passage.tool is None or protocol.policy("tool", passage.tool).untrusted
                    if may_be_untrusted and not taint.is_tainted(attempt):
                        taint.add_earlier_result(attempt, passage.tool)

    async def settle(self, attempt: Attempt) -> None:
        """A message that a step wrote must not be taken for the user's in the next turn."""
        if attempt.succeeded and attempt.run.protocol.grounding_sources:
            with attempt.invocation.history_lock:
                for passage in attempt.call.passages_in(attempt.result):
                    grounding.add_passage(attempt, passage)


class TrackResults(Guard):
    """Keeps what `after`, `results`, `grounded` and the cache need of a good result."""

    id = "Remembering"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind != "model" and policy.protocol.needs_thread_state

    async def settle(self, attempt: Attempt) -> None:
        if not attempt.succeeded:
            return
        protocol, thread = attempt.run.protocol, attempt.invocation.thread
        if self.name in protocol.prerequisites and self.name not in thread.succeeded:
            thread.succeeded[self.name] = True
        if protocol.reads_result_of(self.name):
            thread.results[self.name] = result_data(attempt, protocol.expected_types_of(self.name))
        if protocol.checks_grounding and self.kind != "node":
            for value in attempt.values():
                grounding.add_result(attempt, as_data(value))
        if attempt.policy.may_take("use_cached_if_available"):
            await cache.save_result(attempt)
