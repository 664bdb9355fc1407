"""Checks that need no operations and no protocol: undefined references, duplicate outputs and cycles."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from governor.contracts.schema_view import SchemaView
from governor.errors import PlanError
from governor.plan_format.binding import bind_inputs
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.references import Reference, map_references, parse_template, references_in
from governor.util.messages import nearest, quoted, shorten

_MAX_HINTS = 20
"""Only the first problems get a suggestion, since each one compares a name with all the others."""


def check_structure(plan: Plan) -> None:
    """Raise PlanError for what is wrong with any operations and inputs. An unknown `$name` is taken as an input."""
    references = (each for step in plan.steps for each in step.references())
    inputs = {each.name for each in references if each.source != "output"}
    checker = StructureChecker(plan, inputs, plan.memory_keys, ())
    for step in plan.steps:
        checker.resolve_step(step, None)
    checker.sort_steps()
    checker.raise_problems()


class StructureChecker:
    """Resolves each step's references and dependencies, and collects the problems."""

    def __init__(
        self, plan: Plan, inputs: Iterable[str], memory: Iterable[str], outputs: Iterable[str]
    ) -> None:
        self.steps = {step.id: step for step in plan.steps}
        self.problems = list(plan.problems)
        self.malformed_steps = {problem.step for problem in plan.problems}
        sources = {"input": inputs, "memory": memory, "output": outputs}
        self.available = {source: dict.fromkeys(names) for source, names in sources.items()}
        self.used: dict[str, dict[str, None]] = {source: {} for source in sources}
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

    def resolve_step(
        self, step: PlanStep, parameters: SchemaView | None
    ) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Return the step's argument template and the outputs that it reads, and record its dependencies."""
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
        template = map_references(parse_template(step.args or {}), resolve)
        args, errors = bind_inputs(inputs, template, parameters)
        if step.id not in self.malformed_steps:
            for message in errors or self.argument_errors(step, args):
                self.report(step, message)
        references = (*inputs, *references_in(args))
        reads = dict.fromkeys(each.name for each in references if each.source == "output")
        producers = (self.producers[name].id for name in reads if name in self.producers)
        self.dependencies[step.id] = tuple(dict.fromkeys([*step.after, *producers]))
        return args, tuple(reads)

    def check_path(self, step: PlanStep, reference: Reference) -> None:
        """Hook for a subclass that knows values or schemas."""

    def argument_errors(self, step: PlanStep, args: Mapping[str, Any]) -> list[str]:
        """Hook for a subclass that knows the operations."""
        return []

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
