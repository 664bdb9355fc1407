"""Checks a plan's fixed values against `constraints.grounded`, and passes the result on to its execution."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from governor.engine.grounding import Scalar
from governor.engine.guards.grounded import values_at
from governor.engine.invocation import Invocation
from governor.engine.state import TextOrigin
from governor.errors import PlanProblem
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.references import parse_template
from governor.protocol import Protocol
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util.error_text import quoted
from governor.util.text_index import TextIndex, flatten_text, json_leaves
from governor.util.whole_values import is_only_fragment, occurs_whole

_FORMAT = 1


class Literal(NamedTuple):
    """A fixed value in an argument that must be grounded."""

    step: PlanStep
    argument: str
    value: Scalar
    sources: tuple[str, ...] | None

    def problem(self, text: str, plan: Plan) -> PlanProblem | None:
        """`text` is all that the caller gave."""
        subject = f"The argument {quoted(self.argument)} of {quoted(self.step.operation)} is not grounded"
        if not _is_in(self.value, text, whole=bool(self.sources)):
            reason = f"the request does not give {quoted(self.value)}. Do not make a value up"
        elif self.sources and {"user", "prompt", *(step.operation for step in plan.steps)}.isdisjoint(
            self.sources
        ):
            reason = f"its value must come from {' or '.join(self.sources)}"
        else:
            return None
        return self.step.problem(f"{subject}: {reason}.")


def checked_literals(plan: Plan, protocol: Protocol) -> Iterator[Literal]:
    for step, template in _templates(plan):
        rule = protocol.entry("tool", step.operation).constraints.grounded
        for argument in rule:
            sources = tuple(rule[argument]) if isinstance(rule, Mapping) else None
            values = json_leaves(values_at(template, argument.split(".")))
            yield from (Literal(step, argument, value, sources) for value in values if value != "")


def _templates(plan: Plan) -> Iterator[tuple[PlanStep, Any]]:
    outputs = {step.output for step in plan.steps if step.output}
    for step in plan.steps:
        yield step, parse_template(step.args, outputs | {each.name for each in step.inputs})


def _is_in(value: Scalar, text: str, *, whole: bool) -> bool:
    if TextIndex([text]).find(value) is None:
        return False
    return occurs_whole(value, text) if whole else not is_only_fragment(value, text)


# `execute` gets no request, and a plan's own text could claim anything. So the planner says it through the store.


def save_requested(store: Store, dot: str, plan: Plan, request: str, ttl: float) -> None:
    """Record the positions of the plan's fixed values that the request has, whole or as a part of a longer one."""
    values = list(enumerate(_fixed_values(plan)))
    record = {
        "format": _FORMAT,
        "whole": [at for at, value in values if _is_in(value, request, whole=True)],
        "part": [at for at, value in values if _is_in(value, request, whole=False)],
    }
    store.put(_space(dot), {"requested": json.dumps(record).encode()}, ttl)


def load_requested(store: Store, dot: str) -> dict[str, Any]:
    return dict(json.loads(store.get(_space(dot), "requested") or b"{}"))


def ground_requested(invocation: Invocation, plan: Plan, record: Mapping[str, Any] | None) -> None:
    if record and record["format"] == _FORMAT:
        values = _fixed_values(plan)
        invocation.add_user_input([values[at] for at in record["whole"]])
        # Only the list form of `grounded` takes a part of a value, and only that takes a message.
        parts = flatten_text([values[at] for at in record["part"]])
        invocation.add_grounding_text(parts, TextOrigin(role="message", tool=None))


def _fixed_values(plan: Plan) -> list[Scalar]:
    return list(json_leaves([template for _, template in _templates(plan)], keys=True))


def _space(dot: str) -> str:
    return make_key("planned", hashlib.sha256(dot.encode(errors="replace")).hexdigest())
