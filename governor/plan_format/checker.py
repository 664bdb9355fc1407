"""Checks a plan's steps against each other and their operations: references, arguments, outputs and cycles."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from governor.contracts.json_schema import SchemaCheck
from governor.contracts.schema_view import ANY_VALUE, SchemaView
from governor.errors import PlanError
from governor.plan_format.binding import ArgumentChecker, Signature, ValueNotAvailable, bind_inputs
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.paths import EVERY, first_key
from governor.plan_format.references import Reference, map_references, parse_template, references_in
from governor.util.error_text import did_you_mean, nearest, quoted, shorten

_MAX_HINTS = 20
"""Only the first problems get a suggestion, since each one compares a name with all the others."""
_ANY_LIST = SchemaView({"type": "array"})


def check_structure(plan: Plan) -> None:
    """Raise PlanError for what is wrong with any operations and inputs. An unknown `$name` is taken as an input."""
    references = (each for step in plan.steps for each in step.references())
    inputs = {each.name for each in references if each.source != "output"}
    checker = PlanChecker(plan, {"input": inputs, "memory": plan.memory_keys, "output": ()})
    for step in plan.steps:
        checker.resolve_step(step)
    checker.sort_steps()
    checker.raise_problems()


class PlanChecker:
    """Resolves each step's references and dependencies, and collects the problems."""

    def __init__(
        self,
        plan: Plan,
        values: Mapping[str, Collection[str]],
        signatures: Mapping[str, Signature] | None = None,
        input_spec: Callable[[str], Any] = lambda operation: None,
    ) -> None:
        """`values` has, by source, a mapping of values or only their names. `input_spec` is the protocol's."""
        self.values, self.signatures, self.input_spec = values, signatures, input_spec
        self.contracts: dict[str, SchemaCheck | None] = {}
        self.steps = {step.id: step for step in plan.steps}
        self.problems = list(plan.problems)
        self.malformed_steps = {problem.step for problem in plan.problems}
        self.available = {source: dict.fromkeys(names) for source, names in values.items()}
        self.used: dict[str, dict[str, None]] = {source: {} for source in values}
        self.dependencies: dict[str, tuple[str, ...]] = {}
        self.producers: dict[str, PlanStep] = {}
        for step in plan.steps:
            if step.output and (first := self.producers.setdefault(step.output, step)) is not step:
                self.report(step, f"Step {first.id} also has the output {quoted(step.output)}. Rename one.")

    def report(self, step: PlanStep, message: str) -> None:
        self.problems.append(step.problem(message.strip()))

    def raise_problems(self) -> None:
        if self.problems:
            raise PlanError(*sorted(dict.fromkeys(self.problems), key=lambda problem: problem.line or 0))

    @property
    def wants_hints(self) -> bool:
        return len(self.problems) < _MAX_HINTS

    def resolve_step(self, step: PlanStep) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Return the step's argument template and the outputs that it reads, and record its dependencies."""
        signature, known = self.signature_of(step), self.signatures
        if known is not None and signature is None and step.operation:
            hint = did_you_mean(step.operation, known) if known and self.wants_hints else ""
            self.report(step, f"There is no operation {quoted(step.operation)}. {hint}")
        declared = {each.name: each.source for each in step.inputs if each.source in ("input", "output")}

        def resolve(reference: Reference) -> Reference:
            name, source = reference.name, reference.source or declared.get(reference.name)
            is_output = name in self.available["output"] or self.producers.get(name, step) is not step
            source = source or ("input" if name in self.available["input"] and not is_output else "output")
            self.used[source][name] = None
            resolved = Reference(name, reference.path, source)
            if name in self.available[source] or (source == "output" and name in self.producers):
                self.check_path(step, resolved)
            else:
                whole = replace(resolved, path=())
                hint = self._undefined_hint(step, whole) if self.wants_hints else ""
                self.report(step, f"Nothing gives {quoted(whole)}. {hint}")
            return resolved

        inputs = list(map(resolve, step.inputs))
        names = ChainMap[str, Any](
            declared, self.producers, self.available["input"], self.available["output"]
        )
        earlier = len(self.problems)
        template = parse_template(step.args or {}, names, partial(self.report, step))
        if len(self.problems) > earlier:
            self.malformed_steps.add(step.id)
        template = map_references(template, resolve)
        args, errors = bind_inputs(inputs, template, signature.input if signature else None)
        if step.id not in self.malformed_steps:
            for message in errors or (
                self.argument_errors(step.operation, args, signature) if signature else ()
            ):
                self.report(step, message)
        references = (*inputs, *references_in(args))
        reads = dict.fromkeys(each.name for each in references if each.source == "output")
        producers = (self.producers[name].id for name in reads if name in self.producers)
        self.dependencies[step.id] = tuple(dict.fromkeys([*step.after, *producers]))
        return args, tuple(reads)

    def signature_of(self, step: PlanStep) -> Signature | None:
        return (self.signatures or {}).get(step.operation)

    def argument_errors(self, name: str, args: Mapping[str, Any], signature: Signature) -> list[str]:
        checker = ArgumentChecker(self.value_of, self.schema_of)
        if errors := list(checker.errors(args, signature, quoted(name))):
            return errors
        if name not in self.contracts:
            self.contracts[name] = SchemaCheck(spec) if (spec := self.input_spec(name)) else None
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
            schema, rest = self.schema_of(replace(reference, path=())), reference.path
            while rest and "string" not in schema.types:  # Text may be JSON.
                parent = replace(reference, path=reference.path[: -len(rest)])
                key, rest = first_key(rest, schema.keys)
                if not (schema.accepts_any(["array"]) if key is EVERY else schema.allows_key(key)):
                    name = "[*]" if key is EVERY else key
                    types = " or ".join(schema.types)
                    hint = did_you_mean(name, schema.keys) if schema.keys else f"It is {types}."
                    self.report(step, f"{quoted(parent)} has no {quoted(name)}. {hint}")
                    break
                schema = schema.child("0" if key is EVERY else key)

    def look_up(self, reference: Reference) -> Any:
        values = self.values[reference.source or "output"]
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
        schema, rest = signature.output if signature else ANY_VALUE, reference.path
        while rest:
            key, rest = first_key(rest, schema.keys)
            if key is EVERY:
                return _ANY_LIST
            schema = schema.child(key)
        return schema

    def _undefined_hint(self, step: PlanStep, reference: Reference) -> str:
        name = reference.name
        names = [
            *(str(Reference(each, (), "input")) for each in self.available["input"]),
            *(str(Reference(each, (), "memory")) for each in self.available["memory"]),
            *self.producers,
            *self.available["output"],
        ]
        same = [each for each in (name, f"{{{name}}}", f"{{memory.{name}}}") if each in names]
        if suggestion := same[0] if same else nearest(str(reference), names):
            return f"Did you mean {quoted(suggestion)}?"
        if reference.source == "memory":
            return "The store that was given, if any, has no such key."
        others = [each for each in names if each != step.output]
        hint = "It is not among the caller's inputs. " if reference.source == "input" else ""
        hint += f"There are: {shorten(', '.join(others), 300)}. " if others else ""
        in_label = any(each.name == name for each in step.inputs)
        return hint + ("A fixed value goes in `args`." if in_label else "A plain dollar sign is `$$`.")

    def sort_steps(self) -> list[str]:
        """Sort by iterative depth-first search, and report each cycle that shares no step with an earlier one."""
        done: dict[str, None] = {}
        in_cycle: set[str] = set()
        for start in self.dependencies:
            stack = {} if start in done else {start: iter(self.dependencies[start])}
            while stack:
                id = next(reversed(stack))
                need = next(stack[id], None)
                if need is None:
                    done[stack.popitem()[0]] = None
                elif need not in stack and need not in done:
                    stack[need] = iter(self.dependencies[need])
                elif need in stack and in_cycle.isdisjoint((id, need)):
                    ids = list(stack)
                    in_cycle.update(cycle := ids[ids.index(need) :])
                    path = shorten(" -> ".join([need, *reversed(cycle)]), 300)
                    message = f"It waits for itself, in the cycle {path}. Break the cycle."
                    self.report(self.steps[need], message)
        return list(done)
