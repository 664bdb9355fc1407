"""Guards on which tools may be called, and on which hosts they may reach."""

from fnmatch import fnmatchcase

from governor.adapter.calls import NOTHING
from governor.contracts import domains
from governor.engine.attempt import Attempt
from governor.engine.condition_context import as_data
from governor.engine.guards.base import Guard
from governor.engine.policy import Policy
from governor.engine.run import Run
from governor.failures.fault import Fault
from governor.util.serialization import to_jsonable


def allowed_in_state(run: Run, name: str) -> bool:
    allowed = run.protocol.state(run.state).allow_tools
    return allowed is None or any(name == pattern or fnmatchcase(name, pattern) for pattern in allowed)


class ToolAllowlist(Guard):
    id, setting = "Listed", "unlisted_tools"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.is_unlisted

    async def admit(self, attempt: Attempt) -> None:
        raise self.invalid_call(
            f"{self.name} is not in the protocol (unlisted_tools: deny). Use another tool"
        )


class WarnUnenforceable(Guard):
    """Warns, once, where a tool is called in a way that some of its rules cannot be applied to."""

    id = "OutOfReach"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool" and policy.protocol.enforces and bool(_rules_that_need_wrapping(policy))

    async def admit(self, attempt: Attempt) -> None:
        if attempt.call.observed:
            rules = " and ".join(_rules_that_need_wrapping(attempt.policy))
            attempt.run.engine.warn_once(
                f"{self.name} is called inside your own code, so its {rules} cannot be applied. "
                "Call gov.wrap(tool) instead."
            )


def _rules_that_need_wrapping(policy: Policy) -> list[str]:
    actions = sorted({rule.fallback_action or "" for rule in policy.on_failure.values()})
    keys = {"timeout_seconds": policy.constraints.timeout_seconds, "retry_policy": policy.has_retries}
    return [*filter(keys.get, keys), *(action for action in actions if action.startswith("use_"))]


class AllowedInState(Guard):
    id, setting = "AllowedInState", "failure_states.states.*.allow_tools"

    @staticmethod
    def applies(policy: Policy) -> bool:
        states = policy.protocol.config.failure_states.states.values()
        return policy.kind == "tool" and any(state.allow_tools is not None for state in states)

    async def admit(self, attempt: Attempt) -> None:
        if not allowed_in_state(run := attempt.run, self.name):
            allowed = ", ".join(run.protocol.state(run.state).allow_tools or ()) or "none"
            raise self.invalid_call(
                f"{self.name} is not allowed in the state {run.state}. Its allow_tools: {allowed}"
            )


class RefuseUnreachable(Guard):
    id, setting = "Reachable", "{entry}.on_failure"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool" and policy.may_take("mark_unreachable_and_continue")

    async def admit(self, attempt: Attempt) -> None:
        marked = attempt.run.stored.unreachable
        # A run that the first release paused has its marks under keys with no fingerprint.
        if marked and (
            step := marked.get(attempt.input_key()) or marked.get(f"{self.name} {attempt.input.hash}")
        ):
            message = f"These arguments to {self.name} were marked unreachable at {step}. Use others, or go on without"
            raise Fault("TOOL_UNAVAILABLE", message)


class AllowedDomains(Guard):
    """Checks the URLs in the arguments or, where there are none, filters the result's records."""

    id, setting = "Domains", "{entry}.constraints.allowed_domains"
    unset = None  # An empty list allows no host.

    async def admit(self, attempt: Attempt) -> None:
        allowed = self.constraints.allowed_domains or ()
        urls = domains.urls_in(to_jsonable(attempt.call.args))
        # A URL that is only a default, such as that of a search API, says nothing about the result's records.
        attempt.guard_state[self] = urls and domains.urls_in(to_jsonable(attempt.call.supplied_args()))
        for url in urls:
            if not domains.allows(allowed, url):
                raise self.invalid_call(
                    f"A URL is outside the allowed_domains ({', '.join(allowed)})", url[:200]
                )

    def verify(self, attempt: Attempt) -> None:
        if attempt.guard_state[self]:
            return
        call, run, forms = attempt.call, attempt.run, list(map(as_data, attempt.values()))
        found = [domains.filter_records(self.constraints.allowed_domains or (), data) for data in forms]
        if any(forms) and not any(checked for _, checked in found):
            run.engine.warn_once(
                f"allowed_domains found nothing to check for {self.name}: its arguments hold no URL, "
                "and its result has no records with a url, link or href."
            )
        if not (filtered := [kept for data, (kept, _) in zip(forms, found, strict=True) if kept is not data]):
            return
        kept = filtered[0]  # It replaces every form.
        replaceable = kept is not None and run.protocol.enforces and not call.observed
        if not replaceable or (result := call.with_value(attempt.result, kept)) is NOTHING:
            raise Fault("OUTPUT_INVALID", f"The result of {self.name} comes from outside its allowed_domains")
        attempt.set_result(result, "filtered")
