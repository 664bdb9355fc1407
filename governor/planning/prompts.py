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

_SYSTEM_PROMPT = """Answer the user by calling one or more of the listed functions. \
Reply with one list of calls, and nothing else. \
To pass the result of an earlier call, write function.field. Never make up such a value. \
If a function is called twice, its results are function_1 and function_2. \
A call that must follow another, and does not read its result, takes wait_for=function. \
If the request lacks a value or a function that is needed, reply [ERROR] insufficient_context and what is missing."""
_EXAMPLES = [
    (
        """find_car(plate: string) -> {model: string, owner: string}: Finds a car.
order_part(part: string) -> {order: integer}: Orders a part.
add_note(text: string) -> {id: integer}: Saves a note.""",
        ["Inputs: plate: string"],
        "Note down who owns this car.",
        '[find_car(plate=plate), add_note(text=f"Owner: {find_car.owner}")]',
    ),
    (
        """opening_hours(branch: string) -> {hours: string}: When a branch is open.
notify(reader: string, text: string) -> {sent: boolean}: Sends a message.
find_book(title: string) -> {isbn: string, author: string}: Finds a book.
renew(loan: integer) -> {due: string}: Renews a loan.""",
        [],
        "Find the book 'Emma', and then send its author to the reader R-5.",
        '[find_book(title="Emma"), notify(reader="R-5", text=find_book.author)]',
    ),
    (
        """book_van(day: string) -> {booking: integer}: Books a van.
price_postage(weight: number, speed?: string) -> {price: number}: Prices a parcel.
order_boxes(sizes: [string]) -> {order: integer}: Orders boxes.
weigh_parcel(code: string) -> {kilograms: number, scale: string}: Weighs a parcel.
cancel_van(booking: integer) -> {done: boolean}: Cancels a van.""",
        [],
        "Weigh the parcel Z-77 and order a small box. Then get the postage for the parcel's weight.",
        '[weigh_parcel(code="Z-77"), order_boxes(sizes=["small"]), price_postage(weight=weigh_parcel.kilograms)]',
    ),
]
"""Each leaves some of its operations unused, or a small model calls all that it sees. A list also makes it stop:
asked for one assignment a line, it goes on to write a script."""


def planning_messages(
    request: str, operations: Iterable[str], inputs: Mapping[str, str], notes: Sequence[str]
) -> list[Message]:
    """`inputs` maps names to outlines: the model sees no values."""
    listed = ", ".join(f"{name}: {kind}" if kind else name for name, kind in inputs.items())
    messages = [("system", _SYSTEM_PROMPT)]
    for functions, example_notes, example, plan in _EXAMPLES:
        messages += [_user_message(functions, example_notes, example), ("assistant", plan)]
    notes = [f"Inputs: {listed}", *notes] if listed else notes
    return [*messages, _user_message("\n".join(operations), notes, request)]


def _user_message(operations: str, notes: Sequence[str], request: str) -> Message:
    return "user", "\n".join(["Functions:", operations, "", *notes, f"Request: {request}"])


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
    has_plan = "label" in answer or re.search(r"[=\[] *+[\w.]++\(", answer)
    start = r"^[ \t/*`>#-]*+(?:\[START_GRAPH\][ \t]*+)?" if has_plan else ""
    found = re.search(rf"(?im){start}\[ERROR\][\s:*`]*+insufficient[_ ]context", answer)
    if found is None:
        return None
    reason = re.sub(r"\[END_GRAPH\]|```", "", answer[found.end() :])
    return shorten(" ".join(reason.split()).strip(" :-.,*`/"), 300)
