import json
import re
import sys
from pathlib import Path

import pytest

from tests.core.cli.conftest import cli  # noqa: F401
from tests.core.planning.running import ORDER, dot

RUN = ("plan", "run", "order.dot", "--operations", "shop_tools:operations", "--input", "item=pen")


@pytest.fixture
def shop(monkeypatch):
    Path("order.dot").write_text(dot(*ORDER, ("D: book", {"what": "van"}), arrows="D -> A"))
    Path("shop_tools.py").write_text(
        "from tests.core.planning.running import Shop\nshop = Shop()\noperations = shop.operations\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    yield __import__("shop_tools").shop
    del sys.modules["shop_tools"]


@pytest.fixture
def governor(request):
    return request.getfixturevalue("cli")


def test_a_run_prints_its_outputs_and_can_be_looked_at(governor, shop):
    Path("protocol.yaml").write_text("telemetry: {capture: full}")
    done = governor(*RUN, "--protocol", "protocol.yaml")
    assert done.code == 0
    assert re.search(r'parcel +"shipped for 3"\nRun \w{16}: completed, 4 steps', done.out)
    assert "ship#1" in governor("show", "last").out
    assert governor("why", "last").code == 0
    drawn = governor("export", "last", "--format", "dot", "-o", "-").out
    assert re.findall(r"s\d -> .*", drawn) == ["s1 -> s2 [style=dashed]", "s2 -> s3", "s3 -> s4"]
    replay = ("replay", "last", "--app", "shop_tools:operations")
    assert "4 calls came from the recording, 0 were made" in governor(*replay).out
    assert "need its protocol" in governor(*replay, "--live").err


def test_a_failure_is_a_finding_and_says_how_to_go_on(governor, shop):
    shop.broken.add("ship")
    failed = governor(*RUN)
    assert (failed.code, "step C: EXECUTION_ERROR at ship#1" in failed.out) == (1, True)
    run_id = re.search(r"--resume (\w+)", failed.out)[1]
    again = governor(*RUN, "--resume", "last", "--json").json
    assert (again["run"], again["status"], again["step"]) == (run_id, "failed", "C")
    assert "no run" in governor(*RUN, "--resume", "nothing").err
    shop.broken.clear()
    done = governor(*RUN, "--resume", run_id[:6], "--json")
    assert (done.code, done.json["run"], done.json["outputs"]["parcel"]) == (0, run_id, "shipped for 3")
    assert shop.calls == ["book van", "price pen", "pay 3", "ship", "ship", "ship"]


def test_a_plan_can_be_given_up(governor, shop):
    shop.broken.add("ship")
    governor(*RUN)
    undone = governor("plan", "abandon", "last", "--operations", "shop_tools:operations")
    assert (undone.code, shop.calls[-1]) == (0, "cancel van-1")
    assert re.search(r"undo_book#1\n.*cancelled", undone.out)


def test_an_approval(governor, shop):
    Path("protocol.yaml").write_text("tools: {pay: {constraints: {approval: true}}}")
    run = (*RUN, "--protocol", "protocol.yaml")
    waiting = governor(*run)
    id = re.search(r'^(\w{32}) pay \{"amount": 3\}', waiting.out, re.M)[1]
    assert waiting.code == 1
    assert re.search(rf"gov.execute\(.*answer=.*{id}", governor("approvals").out)
    assert "No question `0` is pending" in governor(*run, "--resume", "last", "--approve", "0").err
    for forgetful in ((*RUN, "--resume", "last", "--reject", id), ("plan", "abandon", "last", *RUN[3:5])):
        assert "Give the protocol again" in governor(*forgetful).err
    assert shop.calls == ["book van", "price pen"]
    assert governor(*run, "--resume", "last", "--approve", id).code == 0
    assert shop.calls[-2:] == ["pay 3", "ship"]


def test_a_plan_that_the_protocol_ends_early_is_a_finding(governor, shop):
    Path("protocol.yaml").write_text(
        "failure_states: {definitions: [{code: EXECUTION_ERROR, action: finish}]}"
    )
    shop.broken.add("ship")
    ended = governor(*RUN, "--protocol", "protocol.yaml", "--json")
    assert (ended.code, ended.json["status"]) == (1, "stopped")


def test_a_stopped_plan_says_how_to_undo_it(governor, shop):
    Path("protocol.yaml").write_text(
        "failure_states: {definitions: [{code: EXECUTION_ERROR, action: stop_and_report}]}"
    )
    shop.broken.add("ship")
    told = governor(*RUN, "--protocol", "protocol.yaml").out
    assert ("governor plan abandon" in told, "--resume" in told) == (True, False)


def test_what_a_tool_prints_stays_out_of_the_json(governor, shop):
    shop.note = lambda call, result: print(call) or result
    done = governor(*RUN, "--json")
    assert (done.json["status"], "pay 3" in done.err) == ("completed", True)


def test_a_bad_plan_runs_nothing(governor, shop):
    refused = governor(*RUN[:-2], "--json")
    assert (refused.code, refused.json["problems"][0]["step"], shop.calls) == (1, "A", [])
    assert "Nothing gives `{item}`" in json.dumps(refused.json)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (RUN[:3], "--operations"),
        ((*RUN, "--rerun", "A"), "--resume"),
        ((*RUN, "--resume", "last", "--store", "sqlite:///other.db"), "no store"),
        (("plan", "abandon", "last", *RUN[3:5], "--store", "sqlite:///other.db"), "no store"),
        (("plan", "run", "missing.dot", *RUN[3:]), "missing.dot"),
    ],
)
def test_bad_use_is_named(governor, shop, args, message):
    result = governor(*args)
    assert (result.code, message in result.err, shop.calls) == (2, True, [])
