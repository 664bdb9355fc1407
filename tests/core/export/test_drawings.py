import json
import re
import subprocess

from governor.export import printable
from tests.core.viewer import runs
from tests.support.store_fixtures import require


def graphviz(source):
    """What real Graphviz draws: each box and frame by its number, with the lines of its label."""
    require("dot")
    done = subprocess.run(["dot", "-Tjson"], input=source, capture_output=True, encoding="utf-8", check=True)
    assert not done.stderr
    drawn = json.loads(done.stdout)
    for each in (drawn, *drawn["objects"]):
        each["lines"] = [part["text"] for part in each.get("_ldraw_", ()) if part["op"] == "T"]
    return drawn, {each["_gvid"]: each for each in drawn["objects"]}


def test_dot_has_every_edge_and_frame(cli, store):
    report = runs.agent(store)
    drawn, objects = graphviz(cli("export", "-f", "dot").out)
    ids = {number: each["lines"][0] for number, each in objects.items() if each["lines"]}
    edges = {(ids[each["tail"]], ids[each["head"]], each.get("style") == "dashed") for each in drawn["edges"]}
    assert edges == {(a, b.id, a in b.control) for b in report.steps for a in b.upstream}
    frames = {frozenset(map(ids.get, each["nodes"])) for each in objects.values() if "nodes" in each}
    assert frames == {frozenset((step.id, step.parent)) for step in report.steps if step.parent}


def test_the_suspect_and_its_path_are_marked(cli, store):
    runs.three_rows(store)
    drawn, objects = graphviz(cli("export", "-f", "dot", "--step", "answer").out)
    path = {
        tuple(objects[each[end]]["lines"][0] for end in ("tail", "head"))
        for each in drawn["edges"]
        if "penwidth" in each
    }
    assert path == {("query#1", "total#1"), ("total#1", "answer#1")}
    [suspect] = [each["lines"] for each in objects.values() if "first suspect" in each["lines"][-1]]
    assert suspect[0] == "query#1"
    assert "3 rows" in suspect[1]

    mermaid = cli("export", "-f", "mermaid", "--step", "answer").out
    names = dict(re.findall(r'(s\d+)\["(\w+)', mermaid))
    links = [(names[a], names[b]) for a, b in re.findall(r"(s\d+) -\.?-> (s\d+)", mermaid)]
    marked = {links[int(number)] for number in re.findall(r"linkStyle (\d+)", mermaid)}
    assert marked == {("query", "total"), ("total", "answer")}
    assert re.findall(r'\["(\w+).*:::suspect', mermaid) == ["query"]


def test_markup_is_escaped_in_dot(cli, store):
    report = runs.full_of_markup(store)
    drawn, objects = graphviz(cli("export", "-f", "dot").out)
    assert {each["lines"][0] for each in objects.values() if each["lines"]} == {
        printable(step.id) for step in report.steps
    }
    assert drawn["lines"] == [report.task, printable(report.id)]


def test_markup_is_escaped_in_mermaid(cli, store):
    report = runs.full_of_markup(store)
    source = cli("export", "-f", "mermaid").out
    labels = [label.split("<br>") for label in re.findall(r'^ *s\d+\W+"(.*)"\W+\w+$', source, re.MULTILINE)]
    assert all(re.fullmatch(r"(#\d+;|[\w ,.])+", line) for label in labels for line in label)
    assert "direction LR" not in source
    shown = {re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label[0]) for label in labels}
    assert shown == {printable(step.id) for step in report.steps}
