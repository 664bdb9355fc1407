import subprocess
import sys
from pathlib import Path

import pytest

from governor.export.otlp import write
from governor.records import Diagnosis
from tests.core.attribution.parts import Shop, sales, step_of


@pytest.fixture
def shop():
    return Shop(store=None).warm(10)


def test_a_suspect_gives_exit_code_1(shop, cli):
    healthy, bad = shop.run(), shop.run(sales(3))
    result = cli("why", "last")
    assert result.code == 1
    assert "1. query#1 (tool in fetch#1)\n   3 rows; usually" in result.out
    assert "Path: query#1 -> fetch#1 -> tally#1" in result.out
    assert Diagnosis.model_validate(cli("why", bad.id, "--json").json) == shop.gov.why(bad.id)
    assert cli("why", step_of(bad, "fetch#1").span_id, "--json").json["path"] == ["query#1", "fetch#1"]

    result = cli("why", healthy.id)
    assert (result.code, "No suspect" in result.out, "20 are needed" in result.out) == (0, True, True)


def test_a_file_of_spans_is_enough(shop, cli):
    healthy, bad = shop.run(), shop.run(sales(3))
    Path("spans.json").write_text(write(healthy) + "\n" + write(bad))
    absent = ("--store", "sqlite:///absent.db")
    assert cli("why", "spans.json", *absent).out.splitlines()[:4] == cli("why", bad.id).out.splitlines()[:4]
    assert cli("why", "spans.json", "--run", healthy.id[:8], *absent).code == 0
    assert cli("why", "spans.json", "--run", step_of(bad, "query#1").span_id, "--json").json["path"] == [
        "query#1"
    ]
    assert bad.id in cli("why", "spans.json", "--run", "other").err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--step", "querry"], "query#1"),
        (["nothing"], "no run"),
        (["absent.json"], "absent.json"),
        (["--run", "x"], "file"),
    ],
)
def test_bad_input_is_explained(args, message, cli):
    Shop(store=None).run()
    result = cli("why", *args)
    assert (result.code, message in result.err) == (2, True)


def test_a_tool_error_is_printed_as_plain_text(cli):
    def broken():
        raise ValueError("\x1b[2J[red]gone")

    with pytest.raises(ValueError, match="gone"):
        Shop(store=None).run(broken)
    assert "\\x1b[2J[red]gone" in cli("why").out


def test_the_command_does_not_import_langchain():
    Shop(store=None).run()
    command = [sys.executable, "-X", "importtime", "-c", "from governor.cli import main; main(['why'])"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "governor.attribution.diagnosis" in imported and "langchain" not in imported
