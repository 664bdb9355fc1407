"""Guards that the protocol writes as CEL conditions."""

from governor.contracts.conditions import ConditionError
from governor.engine import taint
from governor.engine.approvals import APPROVAL_NEEDED
from governor.engine.attempt import Attempt
from governor.engine.condition_context import ConditionContext
from governor.engine.guards.base import LOST_STATE, Guard, evaluate, reads_lost_state
from governor.engine.policy import Policy
from governor.failures.fault import Fault


class Precondition(Guard):
    id, setting = "Requires", "{entry}.constraints.requires"

    async def admit(self, attempt: Attempt) -> None:
        source = self.constraints.requires or ""
        if (verdict := evaluate(attempt, source)) is not True:
            reason = verdict or "that is not so. Change the arguments, or do first what it needs"
            if verdict is False and (cause := _taint_behind(attempt, source)):
                raise self.invalid_call(f"{self.name} requires `{source}`, and that is not so.{cause}")
            raise self.invalid_call(f"{self.name} requires `{source}`", reason)


class Postcondition(Guard):
    id, setting = "Ensures", "{entry}.constraints.ensures"

    def verify(self, attempt: Attempt) -> None:
        source = self.constraints.ensures or ""
        if (verdict := evaluate(attempt, source)) is not True:
            raise Fault(
                "OUTPUT_INVALID", f"The result of {self.name} breaks `ensures: {source}`", verdict or ""
            )


class RequireApproval(Guard):
    id, setting, unset = "Approval", "{entry}.constraints.approval", "false"

    async def admit(self, attempt: Attempt) -> None:
        source = self.constraints.approval or ""
        verdict = evaluate(attempt, source)
        if verdict is True:
            because = "" if source == "true" else f", because {source}"
            cause = _taint_behind(attempt, source)
            raise Fault(APPROVAL_NEEDED, f"{self.name} needs a person's approval{because}.{cause}")
        if verdict == LOST_STATE:
            raise Fault(APPROVAL_NEEDED, f"{self.name} needs a person's approval if {source}, and {verdict}.")
        if verdict is not False:
            raise self.invalid_call(f"{self.name} is checked with `approval: {source}`", verdict)


def _taint_behind(attempt: Attempt, condition: str) -> str:
    """If the condition that stops a call has read that it is tainted, mark the step and say where that came from."""
    if "tainted" not in attempt.run.protocol.conditions[condition].names or not taint.is_tainted(attempt):
        return ""
    if "tainted" not in attempt.marks:
        attempt.marks.append("tainted")
    return f" {taint.explain(attempt)}."


class ApplyEffects(Guard):
    """Applies what a good result leads to: `sets`, `rules` and `enters`."""

    id, setting = "Consequences", "{entry}.sets"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return bool(policy.config.sets or policy.config.enters or policy.rules)

    def verify(self, attempt: Attempt) -> None:
        self._set_variables(attempt)
        self._apply_rules(attempt)
        if self.config.enters is not None:
            attempt.run.enter_state(self.config.enters, attempt.id)

    def _set_variables(self, attempt: Attempt) -> None:
        values = {}
        for name, source in self.config.sets.items():
            if reads_lost_state(attempt, source):
                attempt.invocation.thread.forget(f"vars.{name}")  # It is as unknown as what it is made from.
                continue
            try:
                values[name] = attempt.run.protocol.conditions[source].value(
                    ConditionContext(attempt, source)
                )
            except ConditionError as error:
                message = f"The result of {self.name} cannot give `sets.{name}: {source}`"
                raise Fault("OUTPUT_INVALID", message, str(error)) from None
        for name, value in values.items():
            attempt.invocation.thread.variables[name] = value

    def _apply_rules(self, attempt: Attempt) -> None:
        counters = attempt.run.counters
        for number, rule in attempt.policy.rules:
            verdict = True if rule.when is None else evaluate(attempt, rule.when)
            setting, key = f"rules[{number}]", f"rule {number}"
            if isinstance(verdict, str):
                message = f"The result of {self.name} does not fit `when: {rule.when}`"
                raise Fault("OUTPUT_INVALID", message, verdict, setting=setting)
            with attempt.run.lock:
                counters[key] = counters[key] + 1 if verdict else 0
                if counters[key] >= rule.consecutive:
                    times = f" {counters.pop(key)} times in a row".replace(" 1 times in a row", "")
                    found = f"met `{rule.when}`" if rule.when else "was called"
                    message = f"{self.name} {found}{times}"
                    attempt.warnings.append(Fault(rule.raise_, message, setting=setting))
