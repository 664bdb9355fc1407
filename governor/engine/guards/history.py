"""Guards on what came earlier in the thread, and those that keep as much of it as they need."""

from governor.adapter.calls import ModelCall
from governor.engine.attempt import Attempt
from governor.engine.condition_context import result_data
from governor.engine.guards.base import Guard, handle_store_error
from governor.engine.policy import Policy
from governor.engine.recovery import cache
from governor.errors import StoreError
from governor.util.serialization import maybe_parse_json, to_jsonable
from governor.util.text_index import flatten_text, json_leaves


class RequireThreadState(Guard):
    """A rule must not be evaluated on a history that could not be read."""

    id = "ThreadKnown"

    @staticmethod
    def applies(policy: Policy) -> bool:
        limits, conditions = policy.constraints, policy.protocol.conditions
        sources = filter(None, (limits.requires, limits.approval))
        read = {name for source in sources for name in conditions[source].names}
        return bool(limits.after or limits.grounded or read & {"vars", "results"})

    async def admit(self, attempt: Attempt) -> None:
        if not (thread := attempt.invocation.thread).loaded:
            try:
                await attempt.run.engine.client.acall(attempt.driver, thread.load)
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


class GroundedArguments(Guard):
    id, setting = "Grounded", "{entry}.constraints.grounded"

    async def admit(self, attempt: Attempt) -> None:
        names = {name for path in self.constraints.grounded for name in path.split(".")}
        args, index = (
            to_jsonable(attempt.call.supplied_args(names)) or {},
            attempt.invocation.thread.grounding_index(),
        )
        for path in self.constraints.grounded or ():
            if path.split(".")[0] not in args:
                self._warn_if_unknown(attempt, path.split(".")[0])
            values = [args]
            for key in path.split("."):
                items = (item for value in values for item in (value if isinstance(value, list) else [value]))
                values = [item.get(key) for item in items if isinstance(item, dict)]
            if any(value != "" and index.find(value) is None for value in json_leaves(values)):
                raise self.invalid_call(
                    f"The argument {path} of {self.name} is not grounded: its value is in no message from "
                    "the user and no earlier result. Look it up or ask for it; do not make it up"
                )

    def _warn_if_unknown(self, attempt: Attempt, argument: str) -> None:
        """An optional argument may be left out. A misspelt one would turn the rule off."""
        definition = attempt.call.definition
        known = definition().get("parameters", {}).get("properties") if definition else None
        if known is not None and argument not in known:
            others = f"only {', '.join(known)}" if known else "nor any other"
            attempt.run.engine.warn_once(
                f"`grounded` checks nothing for {self.name}: it has no argument {argument!r}, {others}."
            )


class TrackUserInput(Guard):
    """Collects what the user has said from the prompts that go to the model."""

    id = "Listening"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model" and policy.protocol.checks_grounding

    async def admit(self, attempt: Attempt) -> None:
        assert isinstance(attempt.call, ModelCall) and attempt.prompt is not None
        # The "user" of a subagent is the model that called it.
        if all(each.call.kind == "node" for each in attempt.ancestors):
            for source, text in attempt.call.grounding_texts(attempt.prompt):
                attempt.invocation.thread.add_grounding_text(source, flatten_text(maybe_parse_json(text)))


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
            thread.results[self.name] = result_data(attempt)
        if protocol.checks_grounding and self.kind != "node":
            thread.add_grounding_text(attempt.id, flatten_text(result_data(attempt)))
        if attempt.policy.may_take("use_cached_if_available"):
            await cache.save_result(attempt)
