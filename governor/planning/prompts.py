"""The planner's prompts. The parts that change least come first, so that a provider can cache them.

A replay finds a recorded model call by the hash of its prompt, so rewording a prompt invalidates recordings.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from governor.contracts.schema_view import SchemaView
from governor.errors import PlanProblem
from governor.planning.argument_repair import MAX_QUESTIONS, ArgumentQuestion
from governor.planning.reply_code import without_reasoning
from governor.planning.signatures import MAX_LISTED, format_type
from governor.util.error_text import shorten

Message = tuple[str, str]

_SYSTEM_PROMPT = """You write a plan as Python calls, one a line: name = operation(parameter=value)
Call only listed operations, and only those that the request asks for.
A value is a fixed value from the request, a listed input, or a field of an earlier result, such as name.field.
Where the request refers to an earlier result, pass its field. Leave out optional (?) parameters that are not asked for.
Calls may run at the same time. If one must follow another whose result it does not read, add wait_for=name.
Write no other code or text. If the request lacks a value or an operation that is needed, reply \
[ERROR] insufficient_context and what is missing."""
_EXAMPLES = [
    (
        """opening_hours(branch: string) -> {hours: string}: When a branch is open.
notify(reader: string, text: string) -> {sent: boolean}: Sends a message.
find_book(title: string) -> {isbn: string, author: string}: Finds a book.
renew(loan: integer) -> {due: string}: Renews a loan.
count_copies(book: string (Its ISBN), branch?: string) -> {copies: integer}: Counts a book's copies.""",
        "reader: string",
        "Find the book 'Emma' and count its copies in Leeds. Tell the reader how many there are.",
        """book = find_book(title="Emma")
stock = count_copies(book=book.isbn, branch="Leeds")
message = notify(reader=reader, text=f"Copies in Leeds: {stock.copies}")""",
    ),
    (
        """book_service(plate: string, day: string) -> {booking: integer}: Books a service.
list_recalls(model: string, since?: integer) -> {recalls: [string]}: The recalls of a model.
find_car(plate: string) -> {model: string, owner: string}: Finds a car.
order_parts(parts: [string], urgent?: boolean) -> {order: integer}: Orders parts.
check_stock(part: string) -> {count: integer}: How many of a part there are.""",
        "none",
        "Has the car with the plate KT19 been recalled? Also order a filter and a belt.",
        """car = find_car(plate="KT19")
recalls = list_recalls(model=car.model)
order = order_parts(parts=["filter", "belt"])""",
    ),
    (
        """convert_weight(amount: number, unit: string) -> {weight: number}: Converts kilograms.
track_parcel(code: string) -> {status: string, kilograms: number}: Tracks a parcel.
print_label(code: string) -> {file: string}: Prints a label.
add_note(text: string, tag?: string) -> {id: integer}: Saves a note.""",
        "none",
        "Track the parcel Z-77, and then save the result as a note with the tag 'late'.",
        """parcel = track_parcel(code="Z-77")
note = add_note(text=parcel.status, tag="late")""",
    ),
]
"""Each leaves some of its operations unused. Otherwise a small model calls every operation that it sees."""


def planning_messages(
    request: str, operations: Iterable[str], inputs: Mapping[str, str], notes: Sequence[str]
) -> list[Message]:
    """`inputs` maps names to outlines: the model sees no values."""
    listed = ", ".join(f"{name}: {kind}" if kind else name for name, kind in inputs.items()) or "none"
    messages = [("system", _SYSTEM_PROMPT)]
    for *example, plan in _EXAMPLES:
        messages += [_user_message(*example), ("assistant", plan)]
    return [*messages, _user_message("\n".join(operations), "\n".join([listed, *notes]), request)]


def _user_message(operations: str, inputs: str, request: str) -> Message:
    return "user", f"Operations:\n{operations}\n\nInputs: {inputs}\nRequest: {request}"


def plan_repair(reply: str, problems: Sequence[PlanProblem]) -> list[Message]:
    listed = "\n".join(f"- {problem}" for problem in problems[:MAX_LISTED])
    request = f"That plan was rejected:\n{listed}\nWrite the whole plan again, with these fixed."
    return [("assistant", reply.strip() or "(nothing)"), ("user", request)]


def line_repair(
    plan: str, reasons: Mapping[str, Sequence[str]], values: Iterable[tuple[str, SchemaView]]
) -> list[Message]:
    typed = (f"{text} ({kind})" if (kind := format_type(schema, 0)) else text for text, schema in values)
    return _repair(
        plan,
        reasons,
        f"A line can read: {shorten(', '.join(typed), 2000)}",
        "Write only the rejected lines again, fixed, with the same names.",
    )


def argument_repair(
    plan: str, reasons: Mapping[str, Sequence[str]], questions: Mapping[str, ArgumentQuestion]
) -> list[Message]:
    keys = []
    for key, each in questions.items():
        fixed = [f"a fixed value ({format_type(each.wanted, 1, True) or 'any'})"] if each.fixed else []
        answers = " or ".join([*map(json.dumps, each.choices), *fixed])
        keys.append(f'- "{key}", for {each.parameter} in {each.line.name}: {answers}')
    request = "Reply with a JSON object that has these keys. Use null only for a value that nothing gives."
    return _repair(plan, reasons, "\n".join([request, *keys]))


def _repair(plan: str, reasons: Mapping[str, Sequence[str]], *request: str) -> list[Message]:
    rejected = ["\n- ".join([line, *notes]) for line, notes in reasons.items()][:MAX_QUESTIONS]
    return [("assistant", plan), ("user", "\n\n".join(["These lines were rejected:", *rejected, *request]))]


def missing_context(reply: str) -> str | None:
    """Return the model's reason if it declined. In a reply with a plan, the marker must start a line."""
    answer = without_reasoning(reply)
    has_plan = "label" in answer or re.search(r"= *+[\w.]++\(", answer)
    start = r"^[ \t/*`>#-]*+(?:\[START_GRAPH\][ \t]*+)?" if has_plan else ""
    found = re.search(rf"(?im){start}\[ERROR\][\s:*`]*+insufficient[_ ]context", answer)
    if found is None:
        return None
    reason = re.sub(r"\[END_GRAPH\]|```", "", answer[found.end() :])
    return shorten(" ".join(reason.split()).strip(" :-.,*`/"), 300)
