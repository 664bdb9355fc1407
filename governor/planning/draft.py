"""A plan while a model writes and repairs it. Each repair asks for as little as it can."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from governor.errors import PlanError, PlanProblem
from governor.plan_format.model import Plan
from governor.plan_format.reader import read_plan
from governor.planning import prompts
from governor.planning.argument_repair import (
    MAX_QUESTIONS,
    ArgumentQuestion,
    answer_schema,
    questions_about,
    read_answers,
)
from governor.planning.call_reader import CallReader
from governor.planning.call_scope import CallLine, CallScope
from governor.planning.call_steps import plan_of
from governor.planning.host import PlannerReply
from governor.planning.names import unused_name
from governor.planning.reply_code import calls_any, is_dot, without_reasoning
from governor.planning.shortlist import rank_operations
from governor.planning.signatures import format_operation

_MAX_OPERATION_CHOICES = 3


class Repair(NamedTuple):
    messages: list[prompts.Message]
    schema: dict[str, Any] | None = None
    """Of the reply, where that is JSON."""


class PlanDraft:
    def __init__(self, scope: CallScope, find_problems: Callable[[Plan], Sequence[PlanProblem]]) -> None:
        self._scope, self._find_problems = scope, find_problems
        self._reply = ""
        self._lines: list[CallLine] = []
        self._rejected: set[str] = set()
        """The names of the lines under repair. With none, the next reply is a whole plan."""
        self._questions: dict[str, ArgumentQuestion] = {}
        self._unanswered: set[str] = set()
        """The lines for which the model had no value. One of these may need another step before it."""

    def update(self, reply: PlannerReply) -> Plan:
        """Return the plan with this reply applied. Raises `PlanError` if there is none."""
        self._reply, text = reply.text, without_reasoning(reply.text)
        if is_dot(text):
            self._lines = []
            return read_plan(reply.text)
        if not self._rejected:
            self._lines = []  # Also if the reply cannot be read.
            self._lines = self._read(text, reply.truncated, []).lines
        elif (answers := read_answers(text, self._questions)) is not None:
            self._lines = [self._with_answers(line, answers) for line in self._lines]
        else:
            kept = [line for line in self._lines if line.name not in self._rejected]
            with suppress(PlanError):  # The plan stays as it was, and the repair is asked for again.
                self._lines = self._with_new_lines(self._read(text, reply.truncated, kept))
        if not self._lines:
            raise PlanError("The reply has no calls. Write them as [function(parameter=value), ...].")
        return plan_of(self._lines, self._scope)

    def _read(self, text: str, is_truncated: bool, kept: list[CallLine]) -> CallReader:
        if is_truncated:  # The lines that arrived may well be valid, and do half of what was asked.
            raise PlanError("The reply was cut off at its token limit. Write only the calls that are needed.")
        reader = CallReader(self._scope, kept, self._has_run)
        reader.read(text)
        return reader

    def _has_run(self, line: CallLine) -> bool:
        """A step may have the name of a finished one only if it is the same step."""
        return not self._find_problems(plan_of([line], self._scope))

    def _with_answers(self, line: CallLine, answers: dict[str, Any]) -> CallLine:
        questions = {key: each for key, each in self._questions.items() if each.line.name == line.name}
        if not questions:
            return line
        kept = next(iter(questions.values())).line
        names = {"memory", *(text for text, _ in self._scope.values(self._lines))}
        arguments = kept.arguments(())
        for key, question in questions.items():
            if (value := question.expression(answers.get(key), names)) is None:
                self._unanswered.add(line.name)
            else:
                arguments[question.parameter] = value
        return kept.with_arguments(arguments)

    def _with_new_lines(self, reply: CallReader) -> list[CallLine]:
        """A rejected line stays until one of its name or its operation replaces it, or it may be deleted."""
        new = {line.name: line for line in reply.lines}
        rejected = [line for line in self._lines if line.name in self._rejected]
        replaced: dict[str, CallLine | None] = {e.name: new.pop(e.name) for e in rejected if e.name in new}
        for line in rejected:
            same = next((each for each in new.values() if each.operation == line.operation), None)
            if same and line.name not in replaced:
                replaced[line.name] = new.pop(same.name)
        for line in filter(self._may_delete, rejected):
            if line.name not in replaced and (new or line.name in reply.deleted):
                replaced[line.name] = None if line.name in reply.deleted else new.pop(next(iter(new)))
        return [*filter(None, (replaced.get(line.name, line) for line in self._lines)), *new.values()]

    def _may_delete(self, line: CallLine) -> bool:
        return not calls_any(line.text, self._scope.operations)

    def repair(self, problems: Sequence[PlanProblem]) -> Repair:
        """What to ask next: some arguments, some lines, or, after DOT or a problem of the whole, a new plan."""
        names = {problem.step for problem in problems}
        rejected = [line for line in self._lines if line.name in names]
        text = "\n".join(line.text for line in self._lines)
        questions = self._questions_about(rejected) if len(rejected) == len(names) else None
        self._rejected = set() if questions is None else {line.name for line in rejected}
        self._questions = questions or {}
        if questions is None:
            return Repair(prompts.plan_repair(text or self._reply, problems))
        reasons = {
            line.text: [each.message for each in problems if each.step == line.name] for line in rejected
        }
        if questions:
            return Repair(prompts.argument_repair(text, reasons, questions), answer_schema(questions))
        for line in rejected:
            reasons[line.text] += self._operation_choices(line)
        return Repair(prompts.line_repair(text, reasons, self._scope.values(self._lines)))

    def _questions_about(self, rejected: list[CallLine]) -> dict[str, ArgumentQuestion] | None:
        """Empty unless they cover every rejected line. `None` if a call is rejected whatever its arguments."""
        questions: dict[str, ArgumentQuestion] = {}
        for line in rejected:
            if line.operation not in self._scope.operations or line.name in self._unanswered:
                return {}
            others = [each for each in self._lines if each is not line and line.name not in each.names_read]
            if (found := questions_about(line, others, self._scope, self._problems_of)) is None:
                return None
            if not found or len(questions) + len(found) > MAX_QUESTIONS:
                return {}
            for each in found:
                questions[unused_name(each.parameter, questions)] = each
        return questions

    def _problems_of(self, changed: CallLine) -> set[str]:
        plan = plan_of([changed if line.name == changed.name else line for line in self._lines], self._scope)
        return {each.message for each in self._find_problems(plan) if each.step == changed.name}

    def _operation_choices(self, line: CallLine) -> list[str]:
        signatures = self._scope.signatures
        if line.operation in signatures:
            return [f"It takes {format_operation(line.operation, signatures[line.operation])}"]
        nearest = rank_operations(line.text, signatures)[:_MAX_OPERATION_CHOICES]
        choices = [f"There is {format_operation(name, signatures[name])}" for name in nearest]
        deletion = f"If the request does not need this line, write: del {line.name}"
        return [*choices, deletion] if self._may_delete(line) else choices
