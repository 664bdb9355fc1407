import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from governor import Governor
from governor.cli import COMMANDS
from tests.compat.surface import describe_commands
from tests.core.cli.agents import ask
from tests.support.paths import ROOT

READING = [["runs"], ["show"], ["why", "last"], ["budget"], ["approvals"], ["stop", "last"]]


def governor(*args, **options):
    options = options or {"capture_output": True}
    return subprocess.run([sys.executable, "-m", "governor", *args], text=True, **options)


def test_version_is_that_of_the_installed_package(cli):
    assert cli("--version") == (0, f"governor {metadata.version('langgraph-governor')}\n", "")


def test_help_and_the_manual_list_every_command(cli):
    manual = (ROOT / "docs/cli.md").read_text()
    code, out, _ = cli("--help")
    assert code == 0
    for name in COMMANDS:
        assert f" {name} " in out
        assert f"`governor {name}" in manual


@pytest.mark.parametrize("path", describe_commands())
def test_help_shows_no_type_for_a_flag(cli, path):
    code, out, _ = cli(*path.split()[1:], "--help")
    assert code == 0
    assert re.search(r"--help +Show this", out)
    assert "<bool>" not in out and "BOOL" not in out


@pytest.mark.parametrize(
    "args", [["rnus"], ["runs", "--limit", "0"], ["runs", "--limit", "9" * 30], ["show", "--nope"]]
)
def test_wrong_usage_exits_with_2(cli, args):
    code, out, err = cli(*args)
    assert (code, out) == (2, "")
    assert "Usage" in err


@pytest.mark.parametrize("args", READING, ids=" ".join)
def test_a_missing_store_is_named_and_not_created(cli, args):
    code, out, err = cli(*args)
    assert (code, out) == (2, "")
    assert "There is no store at" in err and "--store" in err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("url", "cause"), [("sqlite:///notes.txt", "not a Governor store"), ("notes.txt", "must be a URL")]
)
def test_a_wrong_store_prints_a_one_line_error(cli, url, cause):
    Path("notes.txt").write_text("These are notes, and no database.")
    code, _, err = cli("runs", "--store", url)
    assert code == 2
    assert cause in err and err.count("\n") == 1


def test_reading_commands_do_not_import_langchain():
    ask(Governor())
    program = f"""
import sys
from governor.cli import main
for args in {[*READING, ["init"], ["check"], ["--help"]]}:
    try:
        main(args)
    except SystemExit as ended:
        assert ended.code in (0, 1), args
sys.exit(", ".join(name for name in sys.modules if name.startswith(("langchain", "langgraph"))) or 0)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("args", [["show"], ["show", "--json"]], ids=" ".join)
def test_a_closed_pipe_is_quiet(args):
    ask(Governor())
    reader, writer = os.pipe()
    os.close(reader)
    done = governor(*args, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == ""


def test_a_terminal_that_lacks_a_character_gets_its_escape(monkeypatch):
    ask(Governor({"task": "天気"}))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    done = governor("show")
    assert (done.returncode, done.stderr) == (0, "")
    assert r"\u5929\u6c17" in done.stdout
