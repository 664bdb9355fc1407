"""`governor protocol push | show | history | rollback`"""

from pathlib import Path

import pytest

from governor import Governor
from governor.protocol import load
from governor.testing import FakeClock
from tests.core.live_protocol.parts import hash_of, push, rules
from tests.integration.fleet.support import FORK, workers

FILE = Path("protocol.yaml")


@pytest.fixture
def pushed(cli):
    def run(text, *args):
        FILE.write_text(text, encoding="utf-8")
        return cli("protocol", "push", *args)

    return run


def test_a_version_keeps_its_text_and_note(cli, pushed, url):
    text = "# Zo\u00eb's limits\n" + rules(1)
    said = pushed(text, "--note", "first \x1b[2J", "--store", url).out
    assert said.startswith(f"Pushed version 1 of shop to {url}")
    pushed(rules(2), "--store", url)
    assert cli("protocol", "show", "--store", url).out == rules(2)
    assert cli("protocol", "show", "shop", "--version", 1, "--store", url).out == text
    history = cli("protocol", "history", "--json", "--store", url).json
    assert [(each["number"], each["hash"]) for each in history] == [
        (2, hash_of(rules(2))),
        (1, hash_of(text)),
    ]
    assert cli("protocol", "history", "--store", url).out.endswith("first \\x1b[2J\n")


def test_an_identical_push_changes_nothing_but_a_new_comment_is_stored(cli, pushed):
    assert pushed(rules(1), "--json").json["changed"]
    assert not pushed("\ufeff" + rules(1).replace("\n", "\r\n"), "--json").json["changed"]
    commented = pushed(rules(1) + "# why\n", "--json").json
    assert (commented["number"], commented["hash"]) == (2, hash_of(rules(1)))


@pytest.mark.parametrize(("text", "told"), [(rules("lots"), "protocol.yaml:4"), ("", "no keys")])
def test_a_broken_file_is_not_pushed(pushed, text, told):
    result = pushed(text)
    assert (result.code, told in result.err, Path(".governor").exists()) == (2, True, False)


def test_each_rollback_is_a_new_version_and_goes_further_back(cli, pushed):
    def back(*args):
        version = cli("protocol", "rollback", "--json", *args).json
        assert cli("protocol", "show").out == rules(version["restores"])
        return version["number"], version["restores"]

    for calls in (1, 2, 3):
        pushed(rules(calls))
    assert [back(), back()] == [(4, 2), (5, 1)]
    assert "give --to" in cli("protocol", "rollback").err
    assert back("--to", 3) == (6, 3)
    assert "has no version 9" in cli("protocol", "rollback", "--to", 9).err


def test_the_task_is_needed_only_among_several(cli, pushed):
    Governor().runs()
    assert "Run `governor protocol push FILE`" in cli("protocol", "history").err
    pushed(rules(1))
    pushed("task: bank\n")
    assert "Name one of: bank, shop" in cli("protocol", "rollback").err
    assert cli("protocol", "show", "bank").out == "task: bank\n"


def test_a_store_in_memory_is_refused(pushed):
    assert pushed(rules(1), "--store", "memory://").code == 2


def test_concurrent_pushes_lose_no_version(cli, url):
    start = FORK.Barrier(4)

    def pusher(first):
        return lambda: (start.wait(), [push(rules(first + more), url) for more in range(10)])

    with workers(*map(pusher, range(0, 40, 10))):
        pass
    history = cli("protocol", "history", "--json", "--store", url).json
    assert [each["number"] for each in history] == list(range(40, 0, -1))
    assert {each["hash"] for each in history} == {hash_of(rules(calls)) for calls in range(40)}


def test_versions_outlast_retention(follow):
    push(text := rules(1) + "telemetry: {retention: 1 minute}\n")
    (clock := FakeClock()).sleep(10**9)
    assert follow(clock=clock)._engine.policies.current.hash == hash_of(text)


def test_a_plan_file_is_stored_with_its_version(cli, follow):
    Path("rules").mkdir()
    file, plan = Path("rules", FILE), Path("rules/fallback.dot")
    file.write_text(rules(1) + "planning: {macros: [{match: pay, plan: fallback.dot}]}\n")
    for operation in ("pay", "refund"):
        plan.write_text(f"digraph {{ a [label={operation}] }}")
        assert cli("protocol", "push", file, "--json").json["changed"]
    expected = load(file).hash
    plan.unlink()
    protocol = follow()._engine.policies.current.config
    assert (protocol.hash, "refund" in protocol.planning.macros[0].plan) == (expected, True)
