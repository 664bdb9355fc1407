"""A plan while a model writes and repairs it. Each repair asks for as little as it can."""

import re
from collections.abc import Callable, Sequence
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
from governor.planning.call_lines import CallLine, CallReader
from governor.planning.call_steps import CallScope
from governor.planning.host import PlannerReply
from governor.planning.names import unused_name
from governor.planning.reply_code import without_reasoning
from governor.planning.shortlist import rank_operations
from governor.planning.signatures import format_operation

_DOT = re.compile(r"""(?im)^[^"'\n]*?\bdigraph\b[^\n{]*+\s*+\{""")
_MAX_OPERATION_CHOICES = 3


class Repair(NamedTuple):
    messages: list[prompts.Message]
    schema: dict[str, Any] | None = None
    """Of the reply, where that is JSON."""


class Draft:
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
        earlier, self._lines, self._reply = self._lines if self._rejected else [], [], reply.text
        text = without_reasoning(reply.text)
        if _DOT.search(text):
            return read_plan(reply.text)
        if reply.truncated:  # The lines that arrived may well be valid, and do half of what was asked.
            raise PlanError("The reply was cut off at its token limit. Write only the calls that are needed.")
        if (answers := read_answers(text, self._questions)) is not None:
            self._lines = [self._with_answers(line, answers) for line in earlier]
        else:
            self._lines = self._with_new_lines(earlier, text)
        if not self._lines:
            raise PlanError("The reply has no calls. Write each as name = operation(parameter=value).")
        return self._scope.plan(self._lines)

    def _with_answers(self, line: CallLine, answers: dict[str, Any]) -> CallLine:
        questions = {key: each for key, each in self._questions.items() if each.line.name == line.name}
        if not questions:
            return line
        kept = next(iter(questions.values())).line
        arguments = kept.arguments(())
        for key, question in questions.items():
            if answers.get(key) is None:
                self._unanswered.add(line.name)
            else:
                arguments[question.parameter] = question.expression(answers[key])
        return kept.with_arguments(arguments)

    def _with_new_lines(self, earlier: list[CallLine], reply: str) -> list[CallLine]:
        """The lines that passed stay as they are. A rejected line stays until it is replaced or deleted."""
        kept = [line for line in earlier if line.name not in self._rejected]
        reader = CallReader(self._scope.operations, self._scope.inputs, kept)
        reader.read(reply)
        new = {line.name: line for line in reader.lines}
        lines = []
        for line in earlier:
            renamed = (
                name for name in new if name not in self._rejected and new[name].operation == line.operation
            )
            if line in kept:
                lines.append(line)
            elif replacement := new.pop(line.name if line.name in new else next(renamed, ""), None):
                lines.append(replacement)
            elif line.name not in reader.deleted or line.operation in self._scope.operations:
                lines.append(line)
        return [*lines, *new.values()]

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
            earlier = self._lines[: self._lines.index(line)]
            if (found := questions_about(line, earlier, self._scope, self._problems_of)) is None:
                return None
            if not found or len(questions) + len(found) > MAX_QUESTIONS:
                return {}
            for each in found:
                questions[unused_name(each.parameter, questions)] = each
        return questions

    def _problems_of(self, changed: CallLine) -> set[str]:
        plan = self._scope.plan([changed if line.name == changed.name else line for line in self._lines])
        return {each.message for each in self._find_problems(plan) if each.step == changed.name}

    def _operation_choices(self, line: CallLine) -> list[str]:
        signatures = self._scope.signatures
        if line.operation in signatures:
            return [f"It takes {format_operation(line.operation, signatures[line.operation])}"]
        nearest = rank_operations(line.text, signatures)[:_MAX_OPERATION_CHOICES]
        choices = [f"There is {format_operation(name, signatures[name])}" for name in nearest]
        return [*choices, f"If the request does not need this line, write: del {line.name}"]
