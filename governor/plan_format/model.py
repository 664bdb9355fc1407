"""A plan as it was written, before any check."""

from dataclasses import dataclass, field
from typing import Any

from governor.errors import PlanProblem
from governor.plan_format.references import Reference, references_in, template

MAX_BYTES = 1 << 20
MAX_STEPS = 2_000
MAX_DEPTH = 64
TOO_LARGE = "The plan is above the limit of 1 MB. Pass large values as inputs, or split the plan."
TOO_MANY = f"The plan is above the limit of {MAX_STEPS:,} steps. Split it into several."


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

    def references(self) -> list[Reference]:
        return [*self.inputs, *references_in(template(self.args))]

    def problem(self, message: str) -> PlanProblem:
        return PlanProblem(message, self.id, self.line)


@dataclass(frozen=True, slots=True)
class Plan:
    steps: tuple[PlanStep, ...]
    problems: tuple[PlanProblem, ...] = ()
    """What is wrong with the steps that could not be read in full."""

    @property
    def memory_keys(self) -> tuple[str, ...]:
        found = (each for step in self.steps for each in step.references())
        return tuple(dict.fromkeys(each.name for each in found if each.source == "memory"))
