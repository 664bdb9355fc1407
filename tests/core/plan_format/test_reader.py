import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pygraphviz
import pytest

from governor import PlanError
from governor.plan_format.reader import read_plan, read_plan_file
from governor.plan_format.writer import write_plan
from tests.core.planning.samples import CLEAN, graph, problems, step

ARGS = r'"{\"rows\": \"$sales\", \"rate\": \"$rates.usd\"}"'
JSON = '{"rows": "$sales", "rate": "$rates.usd"}'
MARKED = f"[START_GRAPH]\n{CLEAN}[END_GRAPH]\n"
DRAFT = 'digraph G { X [label="draft"]; }'


def commented(text):
    return "".join(f"// {line}\n" for line in text.splitlines())


EQUIVALENT_PLANS = {
    "markers": MARKED,
    "markers on one line": " ".join(MARKED.split("\n")),
    "fence": f"```dot\n{CLEAN}```",
    "prose": f'Here\'s the "graph {{user_id}} needs, as a digraph G {{...}}:\n{CLEAN}It reads {{user_id}}. "',
    "markers named in prose": f"It goes between [START_GRAPH] and [END_GRAPH].\n{MARKED}",
    "commented": commented(MARKED),
    "commented in a fence, with CRLF": f"Sure:\n```\n{commented(CLEAN)}```".replace("\n", "\r\n"),
    "commented, with raw breaks": commented(CLEAN.replace(r"\n", "\n")),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "BOM": f"\ufeff{CLEAN}",
    "raw breaks": CLEAN.replace(r"\n", "\r\n     "),
    "breaks escaped twice": CLEAN.replace(r"\n", r"\\n"),
    "all escaped twice": CLEAN.replace("\\", "\\\\"),
    "left-justified breaks": CLEAN.replace(r"\n", r"\l"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "every quote curled": CLEAN.replace('="', "=\u201c").replace('"', "\u201d"),
    "upper case": CLEAN.replace("digraph", "DiGraph").replace("input:", "Inputs :").replace("label", "Label"),
    "strict": f"strict {CLEAN}",
    "comments": CLEAN.replace("G {", 'G // a plan\n{ /* } " */\n# }\n').replace("];", "]; // it's }"),
    "an old graph in comments": f"{commented(DRAFT)}/* {DRAFT} */\n{CLEAN}",
    "a draft beside the marked graph": f"{DRAFT}\n{MARKED}",
    "a draft in the reasoning": f"<think>{DRAFT}</think>{CLEAN}",
    "the same graph twice": f"{CLEAN}\nAgain:\n{CLEAN}",
    "styling": CLEAN.replace(
        "G {", 'G { label="x"; rankdir=LR; node [shape=box, label="\\N"]; edge [label=y]'
    ),
    "labelled and repeated arrows": CLEAN.replace("A -> C;", 'A:s -> C:n [label="sales"]; A -> C;'),
    "grouped arrows": CLEAN.replace("A -> C; B -> C;", "{A B} -> C"),
    "subgraphs": CLEAN.replace("  A [", 'subgraph cluster_a { label="get"; A [').replace("  C [", "} C ["),
    "a dangling arrow at the end": CLEAN.replace("B -> C;", "B -> C ->"),
    "quoted ids": CLEAN.replace("A -> C", '"A" -> "C"'),
    "an arrow character": CLEAN.replace("->", "\u2192"),
    "styled again": CLEAN.replace("A -> C;", "A [color=red]; A -> C;"),
    "joined strings": CLEAN.replace(r"fetch_rates\n", 'fetch_" +\n "rat\\\nes\\n'),
    "HTML label": CLEAN.replace(
        r'"fetch_rates\noutput: rates"', "<<b>fetch_rates</b><br/>output:&nbsp;rates>"
    ),
    "no input": CLEAN.replace(r"fetch_rates\n", r"fetch_rates\ninput: none\n"),
    "output as an attribute": CLEAN.replace(r'\noutput: rates"', '", output=rates'),
    "bare args": CLEAN.replace(ARGS, JSON),
    "args in single quotes": CLEAN.replace(ARGS, f"'{JSON}'"),
    "args not escaped": CLEAN.replace(ARGS, f'"{JSON}"'),
    "args as a Python dict": CLEAN.replace(ARGS, "\"{'rows': '$sales', 'rate': '$rates.usd',}\""),
    "bare references": CLEAN.replace(ARGS, r'"{\"rows\": $sales,\n \"rate\": $rates.usd}"'),
    "args in the label": CLEAN.replace('", args="', r"\nargs: "),
}


def test_the_clean_plan():
    a, b, c = read_plan(CLEAN).steps
    assert (a.id, a.operation, [*map(str, a.inputs)], a.output) == (
        "A",
        "fetch_sales",
        ["{user_id}"],
        "sales",
    )
    assert (b.inputs, b.args, b.after, b.line) == ((), None, (), 3)
    assert (c.args, c.after) == (json.loads(JSON), ("A", "B"))


@pytest.mark.parametrize("text", EQUIVALENT_PLANS.values(), ids=EQUIVALENT_PLANS)
def test_common_variants_read_as_the_clean_plan(text):
    assert text != CLEAN
    assert read_plan(text) == read_plan(CLEAN)


def test_a_chain_of_arrows():
    plan = read_plan(graph(*(step(id, "echo") for id in "ABC"), "A->B->C"))
    assert [each.after for each in plan.steps] == [(), ("A",), ("B",)]


def test_defaults_and_the_node_name_work_as_in_graphviz():
    (only,) = read_plan(graph(r'node [label="\N\noutput: rates"]', "fetch_rates")).steps
    assert (only.operation, only.output) == ("fetch_rates", "rates")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files(tmp_path, encoding):
    (file := tmp_path / "plan.dot").write_text(CLEAN, encoding=encoding)
    assert read_plan(read_plan_file(file)) == read_plan(CLEAN)


@pytest.mark.parametrize(
    "value",
    ['say "hi"', "C:\\new\\", '\\"', "a\nb", "// [END_GRAPH] ``` }", "é\u201c\ufeff😀", "x" * 50_000],
    ids=lambda value: ascii(value[:12]),
)
def test_text_in_args_survives_writing_and_reading(value):
    escaped = json.dumps({"value": value}).replace("\\\\", "\\u005c").replace('\\"', "\\u0022")
    plan = read_plan(graph(step('"my step"', "echo", args=escaped)))
    assert plan.steps[0].args == {"value": value}
    assert read_plan(write_plan(plan)) == plan


def test_args_that_are_escaped_as_a_json_string():
    args = {"value": 'say "hi"\n'}
    assert read_plan(graph(f"A [label=echo, args={json.dumps(json.dumps(args))}]")).steps[0].args == args


def test_what_is_written_is_plain_dot():
    drawn = pygraphviz.AGraph(string=write_plan(read_plan(EQUIVALENT_PLANS["bare args"])))
    assert (drawn.edges(), drawn.get_node("C").attr["args"]) == ([("A", "C"), ("B", "C")], JSON)


INVALID_PLANS = [
    ("", None, "no graph"),
    ("digraph G {}", None, "no steps"),
    (CLEAN.replace("B -> C", "B -> ;"), 5, "not valid DOT, near `;`"),
    (commented(f"\n\n{CLEAN}".replace("B -> C", "B => C")), 7, "`>` is outside quotes"),
    (CLEAN.replace("B -> C", "B -- C"), 5, "near `--`"),
    (CLEAN.replace("digraph", "graph").replace("->", "--"), 1, "Write `digraph`"),
    (CLEAN.replace("B -> C", "B -> node"), 5, "keyword"),
    (CLEAN[:150], 4, "cut short"),
    (f"[START_GRAPH]\n{CLEAN.rstrip()[:-1]}[END_GRAPH]", 7, "not closed"),
    (f"{CLEAN}\n{DRAFT}", 8, "second graph"),
    (CLEAN.replace(r'"fetch_rates\noutput: rates"', "\u201cfetch_rates\u201d"), 3, "Typographic"),
    (CLEAN.replace(r"\"rows\"", "\u201crows\u201d"), 4, "Typographic"),
    (CLEAN.encode("utf-16-le").decode(), 1, "UTF-16"),
    (CLEAN.replace("B -> C", "b -> C"), 5, "step b: It has no label"),
    (CLEAN.replace("A -> C;", "A [label=echo]"), 5, "step A: Its `label` is given twice"),
    (CLEAN.replace("output: rates", r"output: rates\nlimit: 5"), 3, "`limit: 5` is neither"),
    (graph(step("A", "echo", output="a, b")), 2, "one output"),
    (graph(step("A", "echo", "the sales")), 2, "`the sales` is not a name"),
    (graph(step("A", "echo", args="[1]")), 2, "does not name its parameters"),
    (graph(step("A", "echo", args='{"a": 1, "a": 2}')), 2, "`a` twice"),
    (graph(step("A", "echo", args='{"a": NaN}')), 2, "not a JSON object"),
    (graph(step("A", "echo", args='{"a":' + "[" * 70 + "]" * 70 + "}")), 2, "limit of 64 levels"),
    (graph(step("A", "echo", args='{"a":' + "[" * 50_000)), 2, "limit of 64 levels"),
    (graph("{" * 100 + "A" + "}" * 100), 2, "limit of 64 levels"),
    (graph("{}" * 5000), 2, "5,000 subgraphs"),
    (graph("A [" + "a=b " * 65 + "]"), 2, "64 attributes"),
    ('digraph "\\" { " }', 1, "closes nothing"),
    (graph("A [label=echo]", " -> ".join("A" * 20_000)), 3, "chain of arrows is too long"),
    (graph(" -> ".join(["{" + " ".join(f"s{n}" for n in range(1000)) + "}"] * 2)), 2, "250,000 arrows"),
    (graph(" -> ".join([", ".join(f"s{n}" for n in range(1000))] * 2)), 2, "250,000 arrows"),
    (graph(*(step(f"s{n}", "echo") for n in range(2001))), None, "limit of 2,000 steps"),
    (graph(*(f"s{n}" for n in range(2001))), None, "limit of 2,000 steps"),
    (CLEAN + "é" * 600_000, None, "limit of 1 MB"),
    (graph(f'node [label="{"x" * 600_000}"] A B'), None, "limit of 1 MB"),
    (CLEAN.encode(), None, "not bytes"),
]


@pytest.mark.parametrize(("text", "line", "words"), INVALID_PLANS, ids=[words for *_, words in INVALID_PLANS])
def test_bad_input_names_its_line_and_cause(text, line, words, capfd):
    assert [each.line for each in problems(text, None) if words in str(each)] == [line]
    assert capfd.readouterr().err == ""
    assert read_plan(CLEAN).steps[2].after == ("A", "B")


def test_a_drawing_leaves_no_default_label_behind():
    pygraphviz.AGraph(string="digraph { A }").draw(format="svg", prog="dot")
    assert "no label" in problems(graph("A [label=echo]; A -> B"))[0].message


def test_threads_each_get_their_own_answer():
    def error_line(blank_lines):
        with pytest.raises(PlanError) as raised:
            read_plan(graph("\n" * blank_lines + "A -> ;"))
        return raised.value.problems[0].line

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(error_line, range(200))) == list(range(2, 202))


def test_reading_needs_no_graphviz(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert read_plan(CLEAN).steps[2].after == ("A", "B")


def test_node_defaults_apply_to_later_nodes_in_their_own_subgraph():
    text = graph("A; subgraph s { node [label=x]; A; B } C; node [label=y]; subgraph s { D } E")
    assert [each.operation for each in read_plan(text).steps] == ["", "x", "", "x", "y"]
