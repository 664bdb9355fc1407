"""Guards on what came earlier in the thread, and the keeping of just as much of it as they need."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor.adapter.calls import ModelCall
from governor.engine.condition_context import result_data
from governor.engine.guards.base import Guard
from governor.engine.recovery import cache
from governor.errors import StoreError
from governor.util.serialization import maybe_parse_json, to_jsonable
from governor.util.text_index import flatten_text, json_leaves

if TYPE_CHECKING:
    from governor.engine.policy import Policy


class ThreadKnown(Guard):
    """A rule must not be judged on a past that could not be read."""

    id = "ThreadKnown"

    @staticmethod
    def applies(policy: Policy) -> bool:
        limits, condition = policy.entry.constraints, policy.rulebook.condition
        read = {
            name
            for source in (limits.requires, limits.approval)
            if source
            for name in condition(source).names
        }
        return bool(limits.after or limits.grounded or read & {"vars", "results"})

    async def admit(self) -> None:
        invocation = self.attempt.invocation
        if not invocation.thread.loaded:
            try:
                await invocation.engine.link.acall(self.attempt.driver, invocation.recall_thread)
            except StoreError as error:
                self.store_down("what came earlier in its thread", error)


class After(Guard):
    id = "After"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return bool(policy.entry.constraints.after)

    async def admit(self) -> None:
        thread = self.attempt.invocation.thread
        if missing := [name for name in self.limits.after or () if not thread.get("succeeded", name)]:
            names = " and ".join(missing)
            raise self.invalid(
                f"{self.call.name} may only come after a successful call to {names}. Call that first"
            )


class Grounded(Guard):
    id = "Grounded"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return bool(policy.entry.constraints.grounded)

    async def admit(self) -> None:
        args, origins = to_jsonable(self.call.args) or {}, self.attempt.invocation.origins
        for path in self.limits.grounded or ():
            if path.split(".")[0] not in args:
                self._warn_if_unknown(path.split(".")[0])
            values = [args]
            for key in path.split("."):
                items = (item for value in values for item in (value if isinstance(value, list) else [value]))
                values = [item.get(key) for item in items if isinstance(item, dict)]
            if any(value != "" and origins.find(value) is None for value in json_leaves(values)):
                raise self.invalid(
                    f"The argument {path} of {self.call.name} is not grounded: its value is in no message from "
                    "the user and no earlier result. Look it up or ask for it; do not make it up"
                )

    def _warn_if_unknown(self, argument: str) -> None:
        """An optional argument may be left out. A misspelt one would turn the rule off."""
        known = (self.call.definition() or {}).get("parameters", {}).get("properties")
        if known is not None and argument not in known:
            others = f"only {', '.join(known)}" if known else "nor any other"
            self.attempt.engine.warn_once(
                f"`grounded` checks nothing for {self.call.name}: it has no argument {argument!r}, {others}."
            )


class Listening(Guard):
    """Learns what the user has said from the prompts that go to the model."""

    id = "Listening"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model" and policy.rulebook.grounds

    async def admit(self) -> None:
        assert isinstance(self.call, ModelCall)
        # The "user" of a subagent is the model that called it.
        if all(above.call.kind == "node" for above in self.attempt.ancestors):
            for source, text in self.call.heard(self.run):
                self.attempt.invocation.hear(source, flatten_text(maybe_parse_json(text)))


class Remembering(Guard):
    id = "Remembering"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind != "model" and policy.rulebook.remembers

    async def settle(self) -> None:
        if not self.succeeded:
            return
        attempt, name = self.attempt, self.call.name
        rulebook, thread = attempt.rulebook, attempt.invocation.thread
        if name in rulebook.awaited and not thread.get("succeeded", name):
            thread.set("succeeded", name, True)
        if rulebook.reads_result_of(name):
            thread.set("result", name, result_data(attempt))
        if rulebook.grounds and self.call.kind != "node":
            attempt.invocation.hear(attempt.id, flatten_text(result_data(attempt)))
        if attempt.policy.falls_back_on("use_cached_if_available"):
            await cache.keep(attempt)
