import json
import subprocess
import sys
from pathlib import Path

import pytest
from langchain.agents import create_agent

from governor import Governor
from governor.testing import ScriptedModel, call
from tests.core.cli.conftest import cli  # noqa: F401
from tests.core.tuning import test_audit_stored as shop
from tests.core.tuning.chats import chat, order, refund, saved

pytestmark = pytest.mark.usefixtures("protocol")
RULE = "tools.refund.constraints.after"


@pytest.fixture
def protocol():
    Path("p.yaml").write_text(
        "task: shop\ntools:\n  refund: {constraints: {after: get_order, max_calls: 2}}\n"
    )


@pytest.fixture
def run(cli):  # noqa: F811
    return lambda *args: cli("audit", "p.yaml", *args)


def test_a_finding_is_shown_with_its_file_and_position_and_exits_with_1(run):
    result = run(
        saved([{"log": chat(order(1), refund(1))}, {"log": chat(refund(1))}]), "--messages-key", "log"
    )
    assert (result.code, result.err) == (1, "")
    assert "1 of 2 runs" in result.out
    assert f"chats.jsonl, line 2\n  refund#1 (message 2) refused by {RULE}" in result.out


def test_undecided_rules_are_named_even_where_all_is_fine(run):
    Path("p.yaml").write_text("budget: {total: 1}")
    result = run(saved([{"messages": chat()}]))
    assert result.code == 0
    assert (
        "nothing in 1 run, by the rules that could be decided" in result.out and "budget.total" in result.out
    )
    assert [each["rule"] for each in run("chats.jsonl", "--json").json["summary"]["undecided"]] == [
        "budget.total"
    ]


@pytest.mark.parametrize("bad", [0, 1, 12])
def test_json_has_every_run_with_a_finding(run, bad):
    result = run(saved([{"messages": chat(order(1))}] + [{"messages": chat(refund(1))}] * bad), "--json")
    assert (result.code, result.json["summary"]["runs"]) == (min(bad, 1), bad + 1)
    assert [each["findings"][0]["rule"] for each in result.json["runs"]] == [RULE] * bad


def test_a_long_report_is_cut_unless_all_is_asked_for(run):
    path = saved([{"messages": chat(refund(1))}] * 12)
    short, whole = run(path).out, run(path, "--all").out
    assert (short.count("refused by"), whole.count("refused by")) == (10, 12)
    assert "2 more runs" in short and "more runs" not in whole


def test_a_limit_on_a_whole_conversation_points_to_per_turn(run):
    path = saved([{"messages": chat(order(1)) + chat(refund(1)) * 3}])
    assert "add --per-turn" in run(path).out
    assert run(path, "--per-turn").code == 0


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_a_bad_record_gives_its_position_and_no_half_report(run, flags):
    Path("chats.jsonl").write_text(json.dumps({"messages": chat(refund(1))}) + "\n{oops\n")
    result = run("chats.jsonl", *flags)
    assert (result.code, result.out) == (2, "")
    assert "chats.jsonl" in result.err and "line 2" in result.err


def test_names_from_a_file_cannot_steer_the_terminal(run):
    Path("p.yaml").write_text("unlisted_tools: deny")
    path = saved([{"messages": chat(("[red]a\x1b[2J{b}\ud83d", {}, "ok"))}])
    assert "[red]a\\x1b[2J{b}" in run(path).out and "\x1b" not in run(path).out + run(path, "--json").out


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_the_store_is_read_for_the_protocols_task(run, kind, request):
    store = request.getfixturevalue("redis_url") if kind == "redis" else "sqlite:///runs.db"
    for task, replies in (("shop", [call("refund", amount=1), "Done."]), ("other", ["Done."])):
        gov = Governor({"task": task}, store=store)
        gov.wrap(create_agent(ScriptedModel(replies), [shop.refund])).invoke({"messages": [("user", "Go.")]})
        gov.close()
    result = run("--store", store, "--json")
    assert (result.code, result.json["summary"]["runs"]) == (1, 1)
    assert gov.report(result.json["runs"][0]["run"]).task == "shop"
    assert run("--store", store, "--task", "other").code == 0


def test_an_audit_imports_no_langchain():
    code = (
        "import atexit, sys, governor.cli as cli;"
        "atexit.register(lambda: print([name for name in sys.modules if 'lang' in name.split('.')[0]]));"
        "cli.main()"
    )
    path = saved([{"messages": chat(refund(1))}])
    done = subprocess.run(
        [sys.executable, "-c", code, "audit", "p.yaml", path], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "[]")
