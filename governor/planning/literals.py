"""Checks a plan's fixed values against `constraints.grounded`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from governor.engine.grounding import Scalar
from governor.engine.guards.grounded import values_at
from governor.errors import PlanProblem
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.references import parse_template
from governor.protocol import Protocol
from governor.util.error_text import quoted
from governor.util.text_index import TextIndex, json_leaves
from governor.util.whole_values import is_only_fragment, occurs_whole


class Literal(NamedTuple):
    """A fixed value in an argument that must be grounded."""

    step: PlanStep
    argument: str
    value: Scalar
    sources: tuple[str, ...] | None

    def problem(self, text: str, plan: Plan) -> PlanProblem | None:
        """`text` is all that the caller gave."""
        subject = f"The argument {quoted(self.argument)} of {quoted(self.step.operation)} is not grounded"
        if not is_in(self.value, text, whole=bool(self.sources)):
            reason = f"the request does not give {quoted(self.value)}. Do not make a value up"
        elif self.sources and {"user", "prompt", *(step.operation for step in plan.steps)}.isdisjoint(
            self.sources
        ):
            reason = f"its value must come from {' or '.join(self.sources)}"
        else:
            return None
        return self.step.problem(f"{subject}: {reason}.")


def checked_literals(plan: Plan, protocol: Protocol) -> Iterator[Literal]:
    for step, template in argument_templates(plan):
        rule = protocol.entry("tool", step.operation).constraints.grounded
        for argument in rule:
            sources = tuple(rule[argument]) if isinstance(rule, Mapping) else None
            values = json_leaves(values_at(template, argument.split(".")))
            yield from (Literal(step, argument, value, sources) for value in values if value != "")


def argument_templates(plan: Plan) -> Iterator[tuple[PlanStep, Any]]:
    outputs = {step.output for step in plan.steps if step.output}
    for step in plan.steps:
        yield step, parse_template(step.args, outputs | {each.name for each in step.inputs})


def is_in(value: Scalar, text: str, *, whole: bool) -> bool:
    if TextIndex([text]).find(value) is None:
        return False
    return occurs_whole(value, text) if whole else not is_only_fragment(value, text)
