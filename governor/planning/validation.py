"""Validates a plan against its operations, inputs and protocol, and sorts its steps by dependency."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from governor.errors import PlanError
from governor.plan_format.binding import Signature
from governor.plan_format.checker import PlanChecker
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.references import Reference, fill_template
from governor.planning.limits import limit_problems, plan_cost
from governor.protocol import Protocol
from governor.util.error_text import quoted

ValuesOrNames = Mapping[str, Any] | Collection[str]
"""Values by name, or only their names."""


@dataclass(frozen=True, slots=True)
class CheckedStep:
    id: str
    operation: str
    output: str | None
    needs: tuple[str, ...]
    """The steps that must finish first, by arrow or by data."""
    reads: tuple[str, ...]
    """The outputs that it reads."""
    key: str
    """Identifies the call and its output name across plans. It is stored in checkpoints."""
    template: dict[str, Any]

    def arguments(
        self, outputs: Mapping[str, Any], inputs: Mapping[str, Any], memory: Mapping[str, Any]
    ) -> dict[str, Any]:
        sources: dict[str | None, Mapping[str, Any]] = {"output": outputs, "input": inputs, "memory": memory}

        def value_of(reference: Reference) -> Any:
            if reference.name not in sources[reference.source]:
                raise PlanError(f"Nothing gives {quoted(reference)}.")
            return reference.follow_path(sources[reference.source][reference.name])

        return dict(fill_template(self.template, value_of))


@dataclass(frozen=True, slots=True)
class CheckedPlan:
    steps: tuple[CheckedStep, ...]
    inputs: tuple[str, ...]
    memory: tuple[str, ...]
    cost: Decimal


def validate_plan(
    plan: Plan,
    signatures: Mapping[str, Signature] | None = None,
    *,
    inputs: ValuesOrNames | None = None,
    memory: ValuesOrNames | None = None,
    produced: ValuesOrNames = (),
    finished: Collection[str] = (),
    protocol: Protocol | None = None,
    spent: Decimal = Decimal(0),
) -> CheckedPlan:
    """Return the validated plan, or raise a PlanError with every problem. An argument that is None is not checked.

    `produced` and `finished` are the outputs and the step keys of an earlier plan. Those steps are left out.
    """
    if inputs is None:
        inputs = [each.name for step in plan.steps for each in step.inputs if each.source == "input"]
    memory = plan.memory_keys if memory is None else memory
    values = {"input": inputs, "memory": memory, "output": produced}
    checker = PlanChecker(
        plan, values, signatures, lambda name: protocol and protocol.entry("tool", name).spec.input
    )
    steps = {step.id: _check_step(checker, step) for step in plan.steps}
    order = checker.sort_steps()
    seen = Counter[str]()
    for id in order:  # Two steps that make the same call get different keys.
        seen[key := steps[id].key] += 1
        steps[id] = replace(steps[id], key=f"{key}.{seen[key]}")
    finished = set(finished)
    remaining = {step.id: step for step in plan.steps if steps[step.id].key not in finished}
    for step in remaining.values():
        if step.output in checker.available["output"]:
            message = f"A finished step already gave {quoted(step.output)}. Use that, or another name."
            checker.report(step, message)
    if protocol is not None:
        checker.problems += limit_problems(list(remaining.values()), protocol, spent)
    checker.raise_problems()
    pending = [steps[id] for id in order if id in remaining]
    return CheckedPlan(
        tuple(replace(step, needs=tuple(id for id in step.needs if id in remaining)) for step in pending),
        tuple(checker.used["input"]),
        tuple(checker.used["memory"]),
        plan_cost(list(remaining.values()), protocol) if protocol else Decimal(0),
    )


def _check_step(checker: PlanChecker, step: PlanStep) -> CheckedStep:
    args, reads = checker.resolve_step(step)
    key = hashlib.sha256(ascii((step.operation, sorted(args.items()), step.output)).encode()).hexdigest()
    needs = checker.dependencies[step.id]
    return CheckedStep(step.id, step.operation, step.output, needs, reads, key[:24], args)
