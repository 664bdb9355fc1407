"""Guards on which tools may be called, and on where they may reach."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from governor.adapter.calls import NOTHING
from governor.contracts import domains
from governor.engine.condition_context import result_data
from governor.engine.guards.base import Guard
from governor.failures.fault import Fault
from governor.util.serialization import to_jsonable

if TYPE_CHECKING:
    from governor.engine.policy import Policy
    from governor.engine.run import Run


def is_unlisted(policy: Policy) -> bool:
    protocol = policy.rulebook.protocol
    return (
        policy.kind == "tool"
        and protocol.unlisted_tools == "deny"
        and not protocol.lists("tool", policy.name)
    )


def allowed_in_state(run: Run, name: str) -> bool:
    allowed = run.rulebook.state(run.state).allow_tools
    return allowed is None or any(name == pattern or fnmatchcase(name, pattern) for pattern in allowed)


class Listed(Guard):
    id = "Listed"

    applies = staticmethod(is_unlisted)

    async def admit(self) -> None:
        raise self.invalid(
            f"{self.call.name} is not in the protocol (unlisted_tools: deny). Use another tool"
        )


class OutOfReach(Guard):
    """Says so, once, where a tool is called in a way that some of its rules cannot reach."""

    id = "OutOfReach"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool" and policy.rulebook.enforces and bool(_needs_wrapping(policy))

    async def admit(self) -> None:
        if self.call.observed:
            self.attempt.engine.warn_once(
                f"{self.call.name} is called inside your own code, so its "
                f"{' and '.join(_needs_wrapping(self.attempt.policy))} cannot be applied. Call gov.wrap(tool) instead."
            )


def _needs_wrapping(policy: Policy) -> list[str]:
    fallbacks = sorted({rule.fallback_action or "" for rule in policy.on_failure.values()})
    keys = {"timeout_seconds": policy.entry.constraints.timeout_seconds, "retry_policy": policy.retries}
    return [key for key, value in keys.items() if value] + [
        each for each in fallbacks if each.startswith("use_")
    ]


class AllowedInState(Guard):
    id = "AllowedInState"

    @staticmethod
    def applies(policy: Policy) -> bool:
        states = policy.rulebook.protocol.failure_states.states.values()
        return policy.kind == "tool" and any(state.allow_tools is not None for state in states)

    async def admit(self) -> None:
        if not allowed_in_state(self.run, self.call.name):
            state = self.run.state
            allowed = ", ".join(self.run.rulebook.state(state).allow_tools or ()) or "none"
            raise self.invalid(
                f"{self.call.name} is not allowed in the state {state}. Its allow_tools: {allowed}"
            )


class Reachable(Guard):
    id = "Reachable"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool" and policy.falls_back_on("mark_unreachable_and_continue")

    async def admit(self) -> None:
        if step := self.run.memory.get("unreachable", f"{self.call.name} {self.attempt.input.hash}"):
            message = (
                f"These arguments to {self.call.name} were marked unreachable at {step}. Use others, or go on"
            )
            raise Fault("TOOL_UNAVAILABLE", f"{message} without")


class Domains(Guard):
    """Checks the URLs in the arguments or, where there are none, filters the result's records."""

    id = "Domains"

    _searching = False

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.entry.constraints.allowed_domains is not None

    async def admit(self) -> None:
        allowed = self.limits.allowed_domains or ()
        urls = domains.urls_in(to_jsonable(self.call.args))
        self._searching = not urls
        for url in urls:
            if not domains.allows(allowed, url):
                raise self.invalid(f"A URL is outside the allowed_domains ({', '.join(allowed)})", url[:200])

    def verify(self) -> None:
        if not self._searching:
            return
        attempt, name, data = self.attempt, self.call.name, result_data(self.attempt)
        kept, checked = domains.filter_records(self.limits.allowed_domains or (), data)
        if not checked and data:
            attempt.engine.warn_once(
                f"allowed_domains found nothing to check for {name}: its arguments hold no URL, "
                "and its result has no records with a url, link or href."
            )
        if kept is data:
            return
        replaceable = kept is not None and attempt.rulebook.enforces and not self.call.observed
        if not replaceable or (result := self.call.with_value(attempt.result, kept)) is NOTHING:
            raise Fault("OUTPUT_INVALID", f"The result of {name} comes from outside its allowed_domains")
        attempt.returned(result)
        attempt.marks.append("filtered")
