"""One plan and its operations, which count their calls."""

from collections import Counter
from typing import TypedDict

import pytest

from governor import PlanError
from governor.plan_format.reader import read_plan
from governor.planning.catalog import catalog
from governor.planning.validation import validate_plan

CLEAN = r"""digraph G {
  A [label="fetch_sales\ninput: {user_id}\noutput: sales"];
  B [label="fetch_rates\noutput: rates"];
  C [label="convert\ninput: sales, rates\noutput: report", args="{\"rows\": \"$sales\", \"rate\": \"$rates.usd\"}"];
  A -> C; B -> C;
}
"""
CALLS = Counter()


class Rates(TypedDict):
    usd: float
    date: str


def fetch_sales(user_id: int, limit: int = 10) -> list[float]:
    """A user's sales."""
    CALLS["fetch_sales"] += 1
    return [10.0, 20.0]


def fetch_rates() -> Rates:
    """Today's rates."""
    CALLS["fetch_rates"] += 1
    return {"usd": 2.0, "date": "2025-01-02"}


def convert(rows: list[float], rate: float) -> list[float]:
    """Each row at the rate."""
    CALLS["convert"] += 1
    return [row * rate for row in rows]


def echo(value):
    """Gives its argument back."""
    CALLS["echo"] += 1
    return value


OPERATIONS = [fetch_sales, fetch_rates, convert, echo]


def graph(*statements):
    return "digraph G {\n" + "\n".join(statements) + "\n}"


def step(id, operation, inputs="", output="", args=""):
    escaped = args.replace('"', '\\"')
    return rf'{id} [label="{operation}\ninput: {inputs}\noutput: {output}", args="{escaped}"];'


def checked(text, operations=OPERATIONS, **options):
    return validate_plan(read_plan(text), catalog(operations).signatures if operations else None, **options)


def problems(text, operations=OPERATIONS, **options):
    with pytest.raises(PlanError) as raised:
        checked(text, operations, **options)
    return raised.value.problems
