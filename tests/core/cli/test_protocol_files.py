from pathlib import Path

import pytest

from tests.support.paths import ROOT

STARTER = ROOT / "protocols/starter.yaml"
TWO_ERRORS = "budget:\n  totl: 2\nexecution:\n  max_steps: many\n"
A_WARNING = "llm: {on_failure: [{code: TIMEOUT, retry_policy: {max_attempts: 1}}]}"


def test_init_writes_a_starter_that_check_passes(cli):
    code, out, _ = cli("init")
    assert code == 0
    assert "Governor('protocol.yaml').wrap(agent)" in out
    assert Path("protocol.yaml").read_bytes() == STARTER.read_bytes()
    assert cli("check", "--strict") == (0, "protocol.yaml: valid\n", "")


def test_init_writes_into_a_folder(cli):
    Path("my agent").mkdir()
    assert "governor check 'my agent/protocol.yaml'" in cli("init", "my agent").out
    assert Path("my agent/protocol.yaml").exists()


def test_init_never_overwrites(cli):
    Path("protocol.yaml").write_text("task: mine")
    code, _, err = cli("init")
    assert code == 2 and "exists already" in err
    assert Path("protocol.yaml").read_text() == "task: mine"


@pytest.mark.parametrize("name", ["nowhere/protocol.yaml", "x" * 300], ids=["no folder", "too long"])
def test_init_says_why_it_cannot_write(cli, name):
    code, _, err = cli("init", name)
    assert code == 2 and err.startswith(f"Cannot write {name}: ")


def test_check_lists_every_error_of_every_file(cli):
    Path("a.yaml").write_text(TWO_ERRORS)
    Path("b.yaml").write_text("mode: loud")
    code, out, _ = cli("check", "a.yaml", STARTER, "b.yaml")
    assert code == 1
    for part in (
        "a.yaml:2: ",
        "`total`",
        "a.yaml:4: ",
        "a.yaml: 2 errors",
        f"{STARTER}: valid",
        "b.yaml:1: ",
    ):
        assert part in out


def test_a_warning_fails_only_a_strict_check(cli):
    Path("protocol.yaml").write_text(A_WARNING)
    code, out, _ = cli("check")
    assert code == 0 and "never retries" in out
    assert cli("check", "--strict").code == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("none.yaml", "No such file"),
        (".", "folder"),
        ("x" * 300, "Cannot read"),
        ("\udcff.yaml", "No such file"),
    ],
    ids=["missing", "folder", "too long", "not UTF-8"],
)
def test_a_file_that_cannot_be_read_is_wrong_usage(cli, name, cause):
    result = cli("check", name, STARTER, "--json")
    assert result.code == 2
    assert cause in result.json[0]["errors"][0] and result.json[1]["ok"]


def test_check_prints_json(cli):
    Path("a.yaml").write_text(TWO_ERRORS)
    Path("b.yaml").write_text(A_WARNING)
    found = cli("check", "a.yaml", "b.yaml", "--json").json
    assert [(each["file"], each["ok"], len(each["errors"]), len(each["warnings"])) for each in found] == [
        ("a.yaml", False, 2, 0),
        ("b.yaml", True, 0, 1),
    ]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("tools: {pay: {constraints: {approval: has(vars.risky)}}}", "Nothing sets"),
        ("task: shop # in dollars budget: total: 2", "line breaks"),
    ],
)
def test_a_rule_that_never_applies_fails_a_strict_check(cli, tmp_path, text, told):
    (path := tmp_path / "p.yaml").write_text(text)
    lenient, strict = cli("check", path), cli("check", path, "--strict", "--json")
    assert (lenient.code, strict.code) == (0, 1)
    assert told in strict.json[0]["warnings"][0]
