"""Whatever the text, the reader and the checks end in a plan or a PlanError."""

import random
import re
from collections import Counter

import pygraphviz
import pytest

from governor import PlanError
from governor.plan_format.reader import read_plan
from governor.plan_format.writer import write_plan
from governor.planning.catalog import catalog
from governor.planning.validation import validate_plan
from tests.core.plan_format.test_reader import EQUIVALENT_PLANS
from tests.core.planning.samples import OPERATIONS, graph

PIECES = [
    *"{}[]<>=;,:\"'\\$.+-#%\n\r\t\0 1é²\u201c\ud800\ufeff\u2028",
    *(
        "->",
        "--",
        "//",
        "/*",
        "*/",
        "\\n",
        "\\N",
        '\\"',
        "$$",
        "${",
        "```",
        "&#99999999999;",
        "<br/>",
        "1e999",
    ),
    *(
        "digraph",
        "graph",
        "subgraph",
        "node",
        "edge",
        "strict",
        "label=",
        "args=",
        "input:",
        "output:",
        "memory.",
    ),
    *("[START_GRAPH]", "[END_GRAPH]", "<think>", "A", "C", "sales", "$rates.usd.0", 'charset="x"', "\\ud800"),
]


def mutate(rng, text):
    parts = re.findall(r"\w+|\W", text) if rng.random() < 0.7 else list(text)
    for _ in range(rng.choice((1, 1, 2, 4, 12))):
        at, other = rng.randrange(len(parts) + 1), rng.randrange(len(parts) + 1)
        new = rng.choice(([], [rng.choice(PIECES)], rng.choices(PIECES, k=3), parts[other : other + 9]))
        parts[at : at + rng.choice((0, 0, 1, 5))] = new
    return "".join(parts)


def fuzz(seed, rounds):
    rng, texts, signatures = (
        random.Random(seed),
        list(EQUIVALENT_PLANS.values()),
        catalog(OPERATIONS).signatures,
    )
    outcomes = Counter()
    for _ in range(rounds):
        random_tokens = "digraph {" + " ".join(rng.choices(PIECES, k=rng.randrange(9))) + "}"
        text = random_tokens if rng.random() < 0.1 else mutate(rng, rng.choice(texts))
        try:
            validate_plan(plan := read_plan(text), signatures, inputs={"user_id": 7})
        except PlanError as error:
            assert error.problems and str(error).replace("\n", "").isprintable(), ascii(text)
            outcomes["error"] += 1
        else:
            assert read_plan(write_plan(plan)) == plan, ascii(text)
            outcomes["plan"] += 1
    return outcomes


@pytest.mark.slow
def test_a_seeded_fuzz_ends_in_a_plan_or_a_plan_error(capfd):
    outcomes = fuzz(seed=1, rounds=4000)
    assert min(outcomes["plan"], outcomes["error"]) > 200
    assert capfd.readouterr().err == ""


def test_nodes_and_arrows_match_graphviz():
    rng = random.Random(2)

    def operand(depth):
        if not depth or rng.random() < 0.6:
            return rng.choice(("a", '"a"', "b", "c:n", "d", "1", "-2.5", '"x y"', "é", "a, d"))
        name = rng.choice(("", "subgraph", "subgraph a", "subgraph s"))
        return f"{name} {{ {statement(depth - 1)}; {statement(depth - 1)} }}"

    def statement(depth):
        return " -> ".join(operand(depth) for _ in range(rng.randint(1, 3)))

    for _ in range(200):
        text = graph(statement(2), statement(2))
        expected, steps = pygraphviz.AGraph(string=text), read_plan(text).steps
        assert [each.id for each in steps] == expected.nodes(), text
        assert {(tail, each.id) for each in steps for tail in each.after} == set(
            map(tuple, expected.edges())
        ), text
