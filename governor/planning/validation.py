"""Validates a plan against its operations, inputs and protocol, and sorts its steps by dependency."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from governor.contracts.json_schema import SchemaCheck
from governor.contracts.schema_view import ANY_VALUE, SchemaView
from governor.errors import PlanError
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.references import Reference, fill_template, references_in
from governor.plan_format.structure import StructureChecker
from governor.planning.binding import ArgumentChecker, Signature, ValueNotAvailable
from governor.planning.limits import limit_problems, plan_cost
from governor.protocol import Protocol
from governor.util.messages import did_you_mean, quoted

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

    @property
    def sources(self) -> dict[str, tuple[Reference, ...]]:
        """The references in each argument. A literal has none."""
        return {name: tuple(references_in(value)) for name, value in self.template.items()}

    def arguments(
        self, outputs: Mapping[str, Any], inputs: Mapping[str, Any], memory: Mapping[str, Any]
    ) -> dict[str, Any]:
        sources: dict[str | None, Mapping[str, Any]] = {"output": outputs, "input": inputs, "memory": memory}

        def value_of(reference: Reference) -> Any:
            if reference.name not in sources[reference.source]:
                raise PlanError(f"Nothing gives {quoted(reference)}.")
            return reference.follow_path(sources[reference.source][reference.name])

        arguments: dict[str, Any] = fill_template(self.template, value_of)
        return arguments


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
    checker = _PlanChecker(plan, signatures, inputs, memory, produced, protocol)
    steps = {step.id: checker.check_step(step) for step in plan.steps}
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


class _PlanChecker(StructureChecker):
    """Adds the checks that need signatures, values or the protocol."""

    def __init__(
        self,
        plan: Plan,
        signatures: Mapping[str, Signature] | None,
        inputs: ValuesOrNames,
        memory: ValuesOrNames,
        produced: ValuesOrNames,
        protocol: Protocol | None,
    ) -> None:
        super().__init__(plan, inputs, memory, produced)
        self.signatures, self.protocol = signatures, protocol
        self.values: dict[str | None, ValuesOrNames] = {"input": inputs, "memory": memory, "output": produced}
        self.contracts: dict[str, SchemaCheck | None] = {}

    def signature_of(self, step: PlanStep) -> Signature | None:
        return (self.signatures or {}).get(step.operation)

    def check_step(self, step: PlanStep) -> CheckedStep:
        signature, known = self.signature_of(step), self.signatures
        if known is not None and signature is None and step.operation:
            hint = did_you_mean(step.operation, known) if known and self.wants_hints else ""
            self.report(step, f"There is no operation {quoted(step.operation)}. {hint}")
        args, reads = self.resolve_step(step, signature.input if signature else None)
        key = hashlib.sha256(ascii((step.operation, sorted(args.items()), step.output)).encode()).hexdigest()
        needs = self.dependencies[step.id]
        return CheckedStep(step.id, step.operation, step.output, needs, reads, key[:24], args)

    def argument_errors(self, step: PlanStep, args: Mapping[str, Any]) -> list[str]:
        if (signature := self.signature_of(step)) is None:
            return []
        checker, name = ArgumentChecker(self.value_of, self.schema_of), step.operation
        if errors := list(checker.errors(args, signature, quoted(name))):
            return errors
        if name not in self.contracts:
            spec = self.protocol.entry("tool", name).spec.input if self.protocol else None
            self.contracts[name] = SchemaCheck(spec) if spec else None
        if (contract := self.contracts[name]) is None:
            return []
        signature = Signature("", ANY_VALUE, ANY_VALUE, contract.violations)
        return list(checker.errors(args, signature, f"the protocol's `spec.input` of {quoted(name)}"))

    def check_path(self, step: PlanStep, reference: Reference) -> None:
        try:
            self.look_up(reference)
        except PlanError as error:
            self.report(step, str(error))
        except ValueNotAvailable:
            schema = self.schema_of(replace(reference, path=()))
            for depth, key in enumerate(reference.path):
                if "string" in schema.types:  # It may be JSON text.
                    break
                if not schema.allows_key(key):
                    types = " or ".join(schema.types)
                    hint = did_you_mean(key, schema.keys) if schema.keys else f"It is {types}."
                    parent = replace(reference, path=reference.path[:depth])
                    self.report(step, f"{quoted(parent)} has no {quoted(key)}. {hint}")
                    break
                schema = schema.child(key)

    def look_up(self, reference: Reference) -> Any:
        values = self.values[reference.source]
        if not isinstance(values, Mapping) or reference.name not in values:
            raise ValueNotAvailable
        return reference.follow_path(values[reference.name])

    def value_of(self, reference: Reference) -> Any:
        try:
            return self.look_up(reference)
        except PlanError:  # `check_path` has reported it.
            raise ValueNotAvailable from None

    def schema_of(self, reference: Reference) -> SchemaView:
        producer = self.producers.get(reference.name) if reference.source == "output" else None
        signature = self.signature_of(producer) if producer else None
        schema = signature.output if signature else ANY_VALUE
        for key in reference.path:
            schema = schema.child(key)
        return schema
