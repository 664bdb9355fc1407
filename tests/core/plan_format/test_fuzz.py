"""Whatever the text, the reader and the checks end in a plan or a PlanError."""

import random
import re
from collections import Counter

import pygraphviz

from governor import PlanError
from governor.plan_format.reader import read_plan
from governor.plan_format.writer import write_plan
from governor.planning.validation import check
from governor_langchain.plans.catalog import catalog
from tests.core.plan_format.test_reader import SAME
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


def mutated(chance, text):
    parts = re.findall(r"\w+|\W", text) if chance.random() < 0.7 else list(text)
    for _ in range(chance.choice((1, 1, 2, 4, 12))):
        at, other = chance.randrange(len(parts) + 1), chance.randrange(len(parts) + 1)
        new = chance.choice(
            ([], [chance.choice(PIECES)], chance.choices(PIECES, k=3), parts[other : other + 9])
        )
        parts[at : at + chance.choice((0, 0, 1, 5))] = new
    return "".join(parts)


def fuzz(seed, rounds):
    chance, texts, signatures = random.Random(seed), list(SAME.values()), catalog(OPERATIONS).signatures
    endings = Counter()
    for _ in range(rounds):
        soup = "digraph {" + " ".join(chance.choices(PIECES, k=chance.randrange(9))) + "}"
        text = soup if chance.random() < 0.1 else mutated(chance, chance.choice(texts))
        try:
            check(plan := read_plan(text), signatures, inputs={"user_id": 7})
        except PlanError as error:
            assert error.problems and str(error).replace("\n", "").isprintable(), ascii(text)
            endings["error"] += 1
        else:
            assert read_plan(write_plan(plan)) == plan, ascii(text)
            endings["plan"] += 1
    return endings


def test_a_seeded_fuzz_ends_in_a_plan_or_a_plan_error(capfd):
    endings = fuzz(seed=1, rounds=4000)
    assert min(endings["plan"], endings["error"]) > 200
    assert capfd.readouterr().err == ""


def test_nodes_and_arrows_are_those_that_graphviz_finds_in_the_text_itself():
    chance = random.Random(2)

    def operand(depth):
        if not depth or chance.random() < 0.6:
            return chance.choice(("a", '"a"', "b", "c:n", "d", "1", "-2.5", '"x y"', "é", "a, d"))
        name = chance.choice(("", "subgraph", "subgraph a", "subgraph s"))
        return f"{name} {{ {statement(depth - 1)}; {statement(depth - 1)} }}"

    def statement(depth):
        return " -> ".join(operand(depth) for _ in range(chance.randint(1, 3)))

    for _ in range(200):
        text = graph(statement(2), statement(2))
        theirs, ours = pygraphviz.AGraph(string=text), read_plan(text).steps
        assert [each.id for each in ours] == theirs.nodes(), text
        assert {(tail, each.id) for each in ours for tail in each.after} == set(map(tuple, theirs.edges())), (
            text
        )
