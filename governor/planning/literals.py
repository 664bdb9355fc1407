"""Checks a plan's fixed values against `constraints.grounded`, and passes the result on to its execution."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from governor.engine.grounding import Scalar
from governor.engine.guards.grounded import values_at
from governor.errors import PlanProblem
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.references import parse_template
from governor.protocol import Protocol
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util.error_text import quoted
from governor.util.text_index import TextIndex, json_leaves
from governor.util.whole_values import is_only_fragment, occurs_whole

_FORMAT = 1


class Literal(NamedTuple):
    """A fixed value in an argument that must be grounded."""

    step: PlanStep
    argument: str
    value: Scalar
    sources: tuple[str, ...] | None

    def is_in(self, text: str) -> bool:
        index = TextIndex([text])
        if index.find(self.value) is None:
            return False
        return occurs_whole(self.value, text) if self.sources else not is_only_fragment(self.value, text)

    def problem(self, text: str, plan: Plan) -> PlanProblem | None:
        """`text` is all that the caller gave."""
        subject = f"The argument {quoted(self.argument)} of {quoted(self.step.operation)} is not grounded"
        if not self.is_in(text):
            reason = f"the request does not give {quoted(self.value)}. Do not make a value up"
        elif self.sources and {"user", "prompt", *(step.operation for step in plan.steps)}.isdisjoint(
            self.sources
        ):
            reason = f"its value must come from {' or '.join(self.sources)}"
        else:
            return None
        return self.step.problem(f"{subject}: {reason}.")


def checked_literals(plan: Plan, protocol: Protocol) -> Iterator[Literal]:
    for step in plan.steps:
        rule = protocol.entry("tool", step.operation).constraints.grounded
        for argument in rule:
            sources = tuple(rule[argument]) if isinstance(rule, Mapping) else None
            yield from (
                Literal(step, argument, value, sources) for value in _fixed_values(plan, step, argument)
            )


def _fixed_values(plan: Plan, step: PlanStep, argument: str) -> Iterator[Scalar]:
    names = {*(each.name for each in step.inputs), *(each.output for each in plan.steps if each.output)}
    found = values_at(parse_template(step.args, names), argument.split("."))
    return (value for value in json_leaves(found) if value != "")


# `execute` gets no request, and a plan's own text could claim anything. So the planner says it through the store.


def save_grounded(store: Store, dot: str, literals: list[Literal], text: str, ttl: float) -> None:
    """Record the names of the arguments whose fixed values are all in `text`. The record holds no value."""
    absent = {(each.step.id, each.argument) for each in literals if not each.is_in(text)}
    arguments = sorted({(each.step.id, each.argument) for each in literals} - absent)
    store.put(
        _space(dot), {"grounded": json.dumps({"format": _FORMAT, "arguments": arguments}).encode()}, ttl
    )


def load_grounded(store: Store, dot: str, plan: Plan) -> list[Any]:
    """The fixed values of this plan that its planner found in the request."""
    record = json.loads(store.get(_space(dot), "grounded") or b"{}")
    arguments = record["arguments"] if record.get("format") == _FORMAT else ()
    steps = {step.id: step for step in plan.steps}
    return [value for id, argument in arguments for value in _fixed_values(plan, steps[id], argument)]


def _space(dot: str) -> str:
    return make_key("planned", hashlib.sha256(dot.encode(errors="replace")).hexdigest())
