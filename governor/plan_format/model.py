"""A plan as it was written, before any check."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from governor.errors import PlanProblem
from governor.plan_format.references import Reference, parse_template, references_in

MAX_BYTES = 1 << 20
MAX_STEPS = 2_000
MAX_DEPTH = 64
TOO_LARGE = "The plan is above the limit of 1 MB. Pass large values as inputs, or split the plan."
TOO_MANY_STEPS = f"The plan is above the limit of {MAX_STEPS:,} steps. Split it into several."


@dataclass(frozen=True, slots=True)
class PlanStep:
    id: str
    operation: str
    inputs: tuple[Reference, ...] = ()
    output: str | None = None
    args: dict[str, Any] | None = None
    after: tuple[str, ...] = ()
    """The steps that have an arrow to this one."""
    line: int | None = field(default=None, compare=False)

    def references(self, known: Container[str] = ()) -> list[Reference]:
        return [*self.inputs, *references_in(parse_template(self.args, known))]

    def problem(self, message: str) -> PlanProblem:
        return PlanProblem(message, self.id, self.line)


@dataclass(frozen=True, slots=True)
class Plan:
    steps: tuple[PlanStep, ...]
    problems: tuple[PlanProblem, ...] = ()
    """Errors in the steps that could only be read in part."""

    @property
    def memory_keys(self) -> tuple[str, ...]:
        found = (reference for step in self.steps for reference in step.references())
        return tuple(dict.fromkeys(reference.name for reference in found if reference.source == "memory"))
