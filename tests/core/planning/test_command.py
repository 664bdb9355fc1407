import io
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.core.cli.conftest import cli  # noqa: F401
from tests.core.planning.samples import CALLS, CLEAN, graph, step

OPERATIONS = "--operations", "tests.core.planning.samples:OPERATIONS"


@pytest.fixture
def command(cli, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(name, text, *args):
        Path("sales.dot").write_text(text, encoding="utf-8")
        return cli("plan", name, "sales.dot", *args)

    return command


def texts(file):
    return [each.text for each in ElementTree.parse(file).iter("{http://www.w3.org/2000/svg}text")]


def test_check_without_operations_reports_what_it_skipped(command):
    result = command("check", CLEAN)
    assert result.code == 0
    assert "Only its syntax and structure" in result.out and "It needs: user_id" in result.out


def test_check_with_everything_runs_nothing(command):
    CALLS.clear()
    Path("p.yaml").write_text("budget: {allocations: {tool: {convert: {cost_per_call: 0.25}}}}")
    found = command(
        "check", CLEAN, *OPERATIONS, "--input", "user_id=7", "--protocol", "p.yaml", "--json"
    ).json
    assert (found["ok"], found["unchecked"], found["usd"], CALLS.total()) == (True, [], "0.25", 0)
    assert found["steps"][2] == {"id": "C", "operation": "convert", "output": "report", "needs": ["A", "B"]}


def test_check_lists_the_problems(command):
    wrong = CLEAN.replace("fetch_rates", "fetch\x1b[2J")
    result = command("check", wrong, *OPERATIONS, "--input", "user_id=x")
    assert result.code == 1 and "\x1b" not in result.out
    assert "sales.dot: line 3, step B: There is no operation" in result.out and "2 errors" in result.out
    found = command("check", "digraph { A -> }", "--json")
    assert (found.code, found.json["problems"][0]["line"]) == (1, 1)


def test_check_reads_standard_input(cli, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode("utf-16"))))
    assert "valid, 3 steps" in cli("plan", "check", "-").out


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["absent.dot"], "Cannot read absent.dot"),
        (["sales.dot", "--operations", "nowhere:x"], "Cannot load --operations"),
        (["sales.dot", "--operations", "tests.core.planning.samples:CLEAN"], "as a list"),
        (["sales.dot", "--input", "user_id"], "needs a value"),
    ],
)
def test_usage_errors(command, cli, args, words):  # noqa: F811
    command("check", CLEAN)
    result = cli("plan", "check", *args)
    assert result.code == 2 and words in result.err


def test_draw_shows_steps_missing_arrows_and_errors(command):
    assert command("draw", CLEAN).code == 0
    assert {"A: fetch_sales", "input: {user_id}", 'rate = "$rates.usd"'} <= set(texts("sales.svg"))
    drawn = command("draw", CLEAN.replace("A -> C", "C -> A"), "-f", "dot").out
    assert "s1 -> s3 [style=dashed]" in drawn and "s2 -> s3\n" in drawn and "in the cycle" in drawn


def test_text_stays_text_and_no_attribute_reaches_the_renderer(command):
    attributes = 'image="own.png", URL="own.html", fontpath=own, stylesheet="own.css", shapefile="own.png"'
    text = graph(f"graph [{attributes}]", rf'"<a>" [label="<b>&amp;\"\G</b>", {attributes}]')
    assert command("draw", text).code == 0
    assert texts("sales.svg") == ['<a>: <b>&amp;"\\G</b>']
    assert "own" not in Path("sales.svg").read_text()


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.gv", b"digraph")]
)
def test_a_drawing_replaces_only_a_drawing(command, name, start):
    assert [command("draw", CLEAN, "-o", name).code for _ in range(2)] == [0, 0]
    assert Path(name).read_bytes().startswith(start)
    assert command("draw", CLEAN, "-o", "sales.dot").code == 2 and Path("sales.dot").read_text() == CLEAN


def test_without_graphviz_only_a_picture_fails_and_says_what_to_install(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert 'pip install "pygraphviz' in command("draw", CLEAN).err
    assert "s1 -> s3" in command("draw", CLEAN, "--format", "dot").out


def test_a_plan_too_large_for_a_picture(command):
    text = graph(*(step(f"s{n}", "echo") for n in range(401)))
    assert "--format dot" in command("draw", text).err
    assert command("draw", text, "--format", "dot").out.count("echo") == 401
