"""All that can be known to be wrong with a plan before it runs. What passes comes out in dependency order."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from governor.contracts.json_schema import SchemaCheck
from governor.errors import PlanError
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.references import Reference, filled, references_in, replaced, template
from governor.planning.binding import Fitting, Unknown, bind
from governor.planning.limits import breaches, cost_of
from governor.planning.shapes import Shape, Signature
from governor.protocol import Protocol
from governor.util.messages import did_you_mean, nearest, quoted, shorten

Given = Mapping[str, Any] | Collection[str]
"""Values by name, or only their names."""

_ANY = Shape(True)
_HINTED = 20
"""Only so many problems get a suggestion, since each compares a name with all the others."""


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
    """The same for the same call with the same output, in any plan."""
    template: dict[str, Any]

    @property
    def sources(self) -> dict[str, tuple[Reference, ...]]:
        """What each argument is made of. A literal is made of nothing."""
        return {name: tuple(references_in(value)) for name, value in self.template.items()}

    def arguments(
        self, outputs: Mapping[str, Any], inputs: Mapping[str, Any], memory: Mapping[str, Any]
    ) -> dict[str, Any]:
        sources: dict[str | None, Mapping[str, Any]] = {"output": outputs, "input": inputs, "memory": memory}

        def value_of(reference: Reference) -> Any:
            if reference.name not in sources[reference.source]:
                raise PlanError(f"Nothing gives {quoted(reference)}.")
            return reference.within(sources[reference.source][reference.name])

        arguments: dict[str, Any] = filled(self.template, value_of)
        return arguments


@dataclass(frozen=True, slots=True)
class Checked:
    steps: tuple[CheckedStep, ...]
    inputs: tuple[str, ...]
    memory: tuple[str, ...]
    cost: Decimal


def check(
    plan: Plan,
    signatures: Mapping[str, Signature] | None = None,
    *,
    inputs: Given | None = None,
    memory: Given | None = None,
    produced: Given = (),
    finished: Collection[str] = (),
    protocol: Protocol | None = None,
    spent: Decimal = Decimal(0),
) -> Checked:
    """Raises a PlanError that lists every problem. What is None is not known, and so not checked.

    `produced` and `finished` are the outputs and the step keys of an earlier plan. Those steps are left out.
    """
    checker = _Checker(plan, signatures, inputs, memory, produced, protocol)
    steps = {step.id: checker.step(step) for step in plan.steps}
    order = checker.order(steps)
    seen = Counter[str]()
    for id in order:  # Two steps that make the same call are two steps.
        seen[key := steps[id].key] += 1
        steps[id] = replace(steps[id], key=f"{key}.{seen[key]}")
    finished = set(finished)
    left = {step.id: step for step in plan.steps if steps[step.id].key not in finished}
    for step in left.values():
        if step.output in checker.given["output"]:
            checker.refuse(
                step, f"A finished step already gave {quoted(step.output)}. Use that, or another name."
            )
    problems = checker.problems
    if protocol is not None:
        problems += breaches(list(left.values()), protocol, spent)
    if problems:
        raise PlanError(*sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0))
    return Checked(
        tuple(
            replace(steps[id], needs=tuple(need for need in steps[id].needs if need in left))
            for id in order
            if id in left
        ),
        tuple(checker.used["input"]),
        tuple(checker.used["memory"]),
        cost_of(list(left.values()), protocol) if protocol else Decimal(0),
    )


def check_alone(plan: Plan) -> None:
    """What holds for any operations and any caller, who may give whatever `$name` no step does."""
    found = (each for step in plan.steps for each in step.references())
    check(plan, inputs={each.name for each in found if each.source != "output"})


class _Checker:
    def __init__(
        self,
        plan: Plan,
        signatures: Mapping[str, Signature] | None,
        inputs: Given | None,
        memory: Given | None,
        produced: Given,
        protocol: Protocol | None,
    ) -> None:
        self.steps = {step.id: step for step in plan.steps}
        self.signatures, self.protocol = signatures, protocol
        self.problems = list(plan.problems)
        self.unread = {problem.step for problem in plan.problems}
        labelled = [each for step in plan.steps for each in step.inputs if each.source == "input"]
        self.given: dict[str | None, Given] = {
            "input": _indexed([each.name for each in labelled] if inputs is None else inputs),
            "memory": _indexed(plan.memory_keys if memory is None else memory),
            "output": _indexed(produced),
        }
        self.used: dict[str | None, dict[str, None]] = {source: {} for source in self.given}
        self.contracts: dict[str, Signature | None] = {}
        self.givers: dict[str, PlanStep] = {}
        for step in plan.steps:
            if step.output and (first := self.givers.setdefault(step.output, step)) is not step:
                self.refuse(step, f"Step {first.id} also has the output {quoted(step.output)}. Rename one.")

    def refuse(self, step: PlanStep, message: str) -> None:
        self.problems.append(step.problem(message.strip()))

    @property
    def hinting(self) -> bool:
        return len(self.problems) < _HINTED

    def step(self, step: PlanStep) -> CheckedStep:
        signature = (self.signatures or {}).get(step.operation)
        if self.signatures is not None and signature is None and step.operation:
            mend = did_you_mean(step.operation, self.signatures) if self.hinting and self.signatures else ""
            self.refuse(step, f"There is no operation {quoted(step.operation)}. {mend}")
        declared = {each.name: each.source for each in step.inputs if each.source in ("input", "output")}

        def traced(reference: Reference) -> Reference:
            name, source = reference.name, reference.source or declared.get(reference.name)
            is_output = name in self.given["output"] or self.givers.get(name, step) is not step
            source = source or ("input" if name in self.given["input"] and not is_output else "output")
            self.follow(step, reference := Reference(name, reference.path, source))
            return reference

        inputs = list(map(traced, step.inputs))
        args, unplaced = bind(inputs, replaced(template(step.args or {}), traced), signature)
        if step.id not in self.unread:
            for message in unplaced or self.misfits(step, args, signature):
                self.refuse(step, message)
        reads = dict.fromkeys(
            each.name for each in (*inputs, *references_in(args)) if each.source == "output"
        )
        needs = dict.fromkeys([*step.after, *(self.givers[name].id for name in reads if name in self.givers)])
        key = hashlib.sha256(ascii((step.operation, sorted(args.items()), step.output)).encode()).hexdigest()
        return CheckedStep(step.id, step.operation, step.output, tuple(needs), tuple(reads), key[:24], args)

    def misfits(self, step: PlanStep, args: dict[str, Any], signature: Signature | None) -> list[str]:
        fitting, name = Fitting(self.value_of, self.shape_of), step.operation
        if signature and (found := list(fitting.problems(args, signature, quoted(name)))):
            return found
        if name not in self.contracts:
            schema = self.protocol.entry("tool", name).spec.input if self.protocol else None
            self.contracts[name] = Signature("", _ANY, _ANY, SchemaCheck(schema).faults) if schema else None
        if signature and (contract := self.contracts[name]):
            return list(fitting.problems(args, contract, f"the protocol's `spec.input` of {quoted(name)}"))
        return []

    # References

    def follow(self, step: PlanStep, reference: Reference) -> None:
        name, source = reference.name, reference.source
        self.used[source][name] = None
        if name not in self.given[source] and not (source == "output" and name in self.givers):
            mend = self.mend(step, reference) if self.hinting else ""
            self.refuse(step, f"Nothing gives {quoted(replace(reference, path=()))}. {mend}")
            return
        try:
            reference.within(self.whole(reference))
        except PlanError as error:
            self.refuse(step, str(error))
        except Unknown:
            shape = self.shape_of(replace(reference, path=()))
            for depth, part in enumerate(reference.path):
                if "string" in shape.types:  # It may be JSON text.
                    break
                if not shape.has(part):
                    mend = (
                        did_you_mean(part, shape.keys) if shape.keys else f"It is {' or '.join(shape.types)}."
                    )
                    holder = replace(reference, path=reference.path[:depth])
                    self.refuse(step, f"{quoted(holder)} has no {quoted(part)}. {mend}")
                    break
                shape = shape.part(part)

    def mend(self, step: PlanStep, reference: Reference) -> str:
        name = reference.name
        names = [
            *(str(Reference(each, (), "input")) for each in self.given["input"]),
            *(str(Reference(each, (), "memory")) for each in self.given["memory"]),
            *self.givers,
            *self.given["output"],
        ]
        same = [each for each in (name, f"{{{name}}}", f"{{memory.{name}}}") if each in names]
        if meant := same[0] if same else nearest(str(replace(reference, path=())), names):
            return f"Did you mean {quoted(meant)}?"
        if reference.source == "memory":
            return "The store that was given, if any, has no such key."
        others = [each for each in names if each != step.output]
        known = "It is not among the caller's inputs. " if reference.source == "input" else ""
        known += f"There are: {shorten(', '.join(others), 300)}. " if others else ""
        labelled = any(each.name == name for each in step.inputs)
        return known + ("A fixed value goes in `args`." if labelled else "A plain dollar sign is `$$`.")

    def whole(self, reference: Reference) -> Any:
        given = self.given[reference.source]
        if not isinstance(given, Mapping) or reference.name not in given:
            raise Unknown
        return given[reference.name]

    def value_of(self, reference: Reference) -> Any:
        try:
            return reference.within(self.whole(reference))
        except PlanError:  # `follow` has said so.
            raise Unknown from None

    def shape_of(self, reference: Reference) -> Shape:
        giver = self.givers.get(reference.name) if reference.source == "output" else None
        signature = (self.signatures or {}).get(giver.operation) if giver else None
        shape = signature.output if signature else _ANY
        for part in reference.path:
            shape = shape.part(part)
        return shape

    # Order

    def order(self, steps: Mapping[str, CheckedStep]) -> list[str]:
        """Depth first and without recursion, refusing each cycle that shares no step with an earlier one."""
        done: dict[str, None] = {}
        circling: set[str] = set()
        for start in steps:
            trail = {} if start in done else {start: iter(steps[start].needs)}
            while trail:
                id = next(reversed(trail))
                need = next(trail[id], None)
                if need is None:
                    done[trail.popitem()[0]] = None
                elif need not in trail and need not in done:
                    trail[need] = iter(steps[need].needs)
                elif need in trail and circling.isdisjoint((id, need)):
                    ids = list(trail)
                    circling.update(cycle := ids[ids.index(need) :])
                    drawn = shorten(" -> ".join([need, *reversed(cycle)]), 300)
                    self.refuse(
                        self.steps[need], f"It waits for itself, in the cycle {drawn}. Break the cycle."
                    )
        return list(done)


def _indexed(given: Mapping[str, Any] | Iterable[str]) -> Given:
    return given if isinstance(given, Mapping) else dict.fromkeys(given).keys()
