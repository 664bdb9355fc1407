import subprocess
import sys
from pathlib import Path

import pytest

from tests.core.viewer import runs

STARTS = {"html": "<!doctype html>", "dot": "digraph", "mermaid": "flowchart", "otlp": '{"resourceSpans"'}


@pytest.mark.parametrize(
    ("name", "form"), [("a.HTML", "html"), ("a.gv", "dot"), ("a.mmd", "mermaid"), ("a.json", "otlp")]
)
def test_the_extension_sets_the_format_and_only_an_export_is_replaced(cli, store, name, form):
    runs.agent(store)
    Path(name).write_text("my notes")
    refused = cli("export", "-o", name)
    assert (refused.code, "is not an export" in refused.err) == (2, True)
    assert Path(name).read_text() == "my notes"
    assert cli("export", "-o", name, "--force").code == 0
    assert cli("export", "-o", name).code == 0
    assert Path(name).read_text() == cli("export", "--format", form, "-o", "-").out
    assert Path(name).read_text().startswith(STARTS[form])


def test_html_goes_to_a_file_in_this_folder_whatever_the_id(cli, store, tmp_path):
    runs.agent(store, id="../a b")
    assert "run-___a_b.html" in cli("export").out
    assert (tmp_path / "run-___a_b.html").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-o", "run.png"], "Cannot infer the format"),
        (["-o", "nowhere/run.dot"], "Cannot write nowhere/run.dot: No such file or directory"),
        (["-o", ".", "-f", "dot"], "Cannot write .: Is a directory"),
        (["gone"], "There is no run or span 'gone'"),
        (["--step", "ad"], "The nearest: add#3"),
    ],
)
def test_wrong_usage_is_named(cli, store, args, message):
    runs.agent(store)
    result = cli("export", *args)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize("form", STARTS)
def test_nothing_printed_contains_control_characters(cli, store, form):
    runs.full_of_markup(store)
    for args in (["-o", "-"], ["-o", "out"]):
        printed = cli("export", "--format", form, *args).out
        assert "pwned" in printed
        assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("form", STARTS)
def test_content_can_be_left_out(cli, store, form):
    runs.stopped(store)
    assert "breaks its output contract" in cli("export", "-f", form, "-o", "-").out
    private = cli("export", "-f", form, "-o", "-", "--no-content").out
    assert "OUTPUT" in private
    assert not [text for text in ("breaks its output contract", "Go on") if text in private]


def test_it_needs_neither_the_server_nor_langchain(store):
    runs.agent(store, id="r")
    missing = dict.fromkeys(["langchain_core", "langgraph", "jinja2", "starlette", "uvicorn"])
    program = f"import sys; sys.modules.update({missing}); from governor.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, "export"], check=True, capture_output=True)
    assert "scripted#3" in Path("run-r.html").read_text()
