import subprocess
import sys
import time

import pytest

from governor import Governor
from tests.conftest import SyncDriver
from tests.core.health.builders import Service, code


@pytest.fixture
def tools(cli, url):
    return lambda *args: cli("tools", "--store", url, *args)


def drifted(url, task, name="search"):
    gov = Governor({"task": task}, store=url)
    for parameter in ("query", "q"):
        gov.check_tools([Service().tool(parameter, name=name)])
    return gov


def test_every_tool_has_figures_even_with_no_protocol(tools, url):
    service = Service()
    search = Governor(store=url).wrap(service.tool())
    service.during = lambda: time.sleep(0.02)
    for service.error in (None, None, None, OSError()):
        code(SyncDriver(), search)
    found = tools("--json")
    (row,) = found.json
    assert (found.code, row["health"], row["drift"]) == (0, "ok", "unpinned")
    assert (row["calls"], row["failure_rate"]) == (4, 0.25)
    assert row["p95_ms"] >= 20
    assert "25.0%" in tools().out


def test_an_open_breaker_is_a_finding_and_refused_calls_are_not_counted(tools, url):
    gov = Governor({"tools": {"search": {"circuit_breaker": {"failures": 1}}}}, store=url)
    for _ in range(3):
        code(SyncDriver(), gov.wrap(Service(OSError()).tool()))
    found = tools("--json")
    assert (found.code, found.json[0]["health"], found.json[0]["calls"]) == (1, "down", 1)
    assert "circuit breaker is open" in tools().out


def test_a_breaking_change_is_a_finding_until_it_is_accepted(tools, url):
    gov = drifted(url, "shop")
    shown = tools()
    assert shown.code == 1
    assert "`query` is gone" in shown.out
    assert "governor tools --task shop --accept search" in shown.out
    assert tools("--accept", "search", "--json").json["accepted"] == [
        "`query` is gone",
        "`q` is newly required",
    ]
    assert (tools().code, gov.check_tools([Service().tool("q")])["search"].verdict) == (0, "ok")
    assert "no change to accept" in tools("--accept", "search").out


def test_a_forgotten_tool_is_new_again(tools, url):
    gov = drifted(url, "shop")
    assert tools("--forget", "search").code == 0
    assert "No tool has been called or checked" in tools().out
    assert gov.check_tools([Service().tool("q")])["search"].verdict == "new"


def test_a_name_that_is_unknown_or_in_several_tasks_changes_nothing(tools, url):
    drifted(url, "shop"), drifted(url, "bank")
    for args, message in (
        (["--accept", "search"], "bank, shop. Name one with --task"),
        (["--accept", "serch"], "Did you mean"),
        (["--accept", "search", "--forget", "search"], "not both"),
    ):
        refused = tools(*args)
        assert (refused.code, message in refused.err) == (2, True)
    tools("--accept", "search", "--task", "shop")
    assert [tools("--task", task).code for task in ("shop", "bank")] == [0, 1]


def test_a_servers_text_stays_text(tools, url):
    drifted(url, "my shop", name="[red]a\x1b[2J; b")
    assert "--task 'my shop' --accept '[red]a\\x1b[2J; b'" in tools().out


def test_the_command_does_not_import_langchain():
    script = "import sys, governor.cli.tools; sys.exit(any(name.startswith('lang') for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
