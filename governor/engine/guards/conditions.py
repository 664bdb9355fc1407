"""Guards that the protocol writes as CEL conditions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor.contracts.conditions import ConditionError
from governor.engine import approvals
from governor.engine.condition_context import Facts
from governor.engine.guards.base import Guard
from governor.failures.fault import Fault

if TYPE_CHECKING:
    from governor.engine.policy import Policy


class Requires(Guard):
    id = "Requires"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.entry.constraints.requires is not None

    async def admit(self) -> None:
        source = self.limits.requires or ""
        if (verdict := self.judge(source)) is not True:
            reason = verdict or "that is not so. Change the arguments, or do first what it needs"
            raise self.invalid(f"{self.call.name} requires `{source}`", reason)


class Ensures(Guard):
    id = "Ensures"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.entry.constraints.ensures is not None

    def verify(self) -> None:
        source = self.limits.ensures or ""
        if (verdict := self.judge(source)) is not True:
            raise Fault(
                "OUTPUT_INVALID", f"The result of {self.call.name} breaks `ensures: {source}`", verdict or ""
            )


class Approval(Guard):
    id = "Approval"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.entry.constraints.approval not in (None, "false")

    async def admit(self) -> None:
        source = self.limits.approval or ""
        verdict = self.judge(source)
        if verdict is True:
            because = "" if source == "true" else f", because {source}"
            raise Fault(approvals.APPROVAL, f"{self.call.name} needs a person's approval{because}.")
        if verdict is not False:
            raise self.invalid(f"{self.call.name} is checked with `approval: {source}`", verdict)


class Consequences(Guard):
    """What a good result leads to: `sets`, `rules` and `enters`."""

    id = "Consequences"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return bool(policy.entry.sets or policy.entry.enters or policy.rules)

    def verify(self) -> None:
        self._set_variables()
        self._apply_rules()
        if self.entry.enters is not None:
            self.run.move_to(self.entry.enters, self.attempt.id)

    def _set_variables(self) -> None:
        attempt, values = self.attempt, {}
        for name, source in self.entry.sets.items():
            try:
                values[name] = attempt.rulebook.condition(source).value(Facts(attempt))
            except ConditionError as error:
                message = f"The result of {self.call.name} cannot give `sets.{name}: {source}`"
                raise Fault("OUTPUT_INVALID", message, str(error)) from None
        for name, value in values.items():
            attempt.invocation.thread.set("var", name, value)

    def _apply_rules(self) -> None:
        name, tally = self.call.name, self.run.tally
        for number, rule in self.attempt.policy.rules:
            verdict = True if rule.when is None else self.judge(rule.when)
            setting = f"rules[{number}]"
            if isinstance(verdict, str):
                message = f"The result of {name} does not fit `when: {rule.when}`"
                raise Fault("OUTPUT_INVALID", message, verdict, setting=setting)
            key = f"rule {number}"
            with self.run.lock:
                tally[key] = tally[key] + 1 if verdict else 0
                if tally[key] >= rule.consecutive:
                    times = f" {tally.pop(key)} times in a row".replace(" 1 times in a row", "")
                    found = f"met `{rule.when}`" if rule.when else "was called"
                    self.attempt.notices.append(Fault(rule.raise_, f"{name} {found}{times}", setting=setting))
