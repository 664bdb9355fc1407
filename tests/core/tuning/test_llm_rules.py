"""`suggest --model`, with a real ChatOpenAI and scripted answers."""

import json
from pathlib import Path

import pytest

from governor.protocol import parse
from tests.core.cli.conftest import cli  # noqa: F401
from tests.core.tuning.chats import chat, order, prose, refund, saved
from tests.support.openai_server import Reply

POLICY = "Never refund more than the order\u2019s total."
WITHIN_TOTAL = "args.amount <= results.get_order.total"


@pytest.fixture
def propose(cli, openai_server, monkeypatch):  # noqa: F811
    def run(answer, *more):
        run.server = openai_server([answer])
        monkeypatch.setenv("OPENAI_API_BASE", run.server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        Path("policy.md").write_text(POLICY, encoding="utf-8-sig")
        path = saved([*(chat(order(n), refund(n, amount=n)) for n in range(10)), *more])
        return cli("suggest", path, "--model", "openai:gpt-4o", "--policy", "policy.md")

    return run


def rules(*each):
    return json.dumps(
        [{"tool": "refund", "key": key, "value": value, "why": "Policy."} for key, value in each]
    )


def limits(out):
    return parse(out, name="suggested").entry("tool", "refund").constraints


def test_a_rule_that_passes_its_audit_is_enabled(propose):
    code, out, _ = propose(f"Here [1]:\n```json\n{rules(('requires', WITHIN_TOTAL))}\n```")
    assert (code, limits(out).requires) == (0, WITHIN_TOTAL)
    assert "Policy. Audit: it would refuse 0 of the 10 runs that call the tool." in prose(out)
    sent = propose.server.requests[0]["messages"][1]["content"]
    assert sent.endswith(f"\n{POLICY}")
    assert (
        '"get_order": {"arguments": {"id": "string"}, "result": {"id": "string", "total": "number"}}' in sent
    )
    assert "A1" not in sent


def test_a_rule_that_refuses_good_runs_is_commented_out(propose):
    _, out, _ = propose(rules(("requires", "args.amount < 7"), ("approval", "args.amount > 8")))
    assert (limits(out).requires, limits(out).approval) == (None, None)
    assert "refuse 3 of the 10 runs that call the tool, first at refund#1 of chats.jsonl, line 8" in prose(
        out
    )
    assert "ask a person in 1 of the 10 runs that call the tool, first at chats.jsonl, line 10." in prose(out)
    assert limits(out.replace("# requires:", "requires:")).requires == "args.amount < 7"


def test_a_rule_is_audited_with_the_errors_that_the_suggestion_knows(propose):
    _, out, _ = propose(rules(("after", "get_order")), chat(("get_order", {}, "Error: no"), refund(1)))
    assert (limits(out).after, "refuse 1 of the 11 runs" in prose(out)) == ((), True)


def test_a_rule_that_cannot_be_decided_is_commented_out(propose):
    _, out, _ = propose(rules(("requires", "spent.usd < 1.0")))
    assert (limits(out).requires, "cannot be decided in 10" in prose(out)) == (None, True)


def test_rules_for_one_key_are_merged(propose):
    conditions = [("requires", each) for each in (WITHIN_TOTAL, "args.amount < 7", "args.amount >= 0")]
    _, out, _ = propose(rules(*conditions, ("max_calls", 1), ("after", "get_order")))
    joined = f"({WITHIN_TOTAL}) && (args.amount >= 0)"
    assert (limits(out).requires, limits(out).max_calls_per_task, limits(out).after) == (
        joined,
        1,
        ("get_order",),
    )
    assert f'# requires: "({joined}) && (args.amount < 7)"' in out
    assert "# after:" not in out


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"key": "requires", "value": "args.amount <"}, "tools.refund.constraints.requires"),
        ({"key": "requires", "value": "amount < 5"}, "amount"),
        ({"key": "max_calls", "value": "many"}, "is not a number"),
        ({"key": "timeout_seconds", "value": 1}, "Its key is not one of"),
        ({"key": "after", "value": ["lookup"]}, "No run calls lookup"),
        ({"key": "max_calls", "value": 0, "tool": "*"}, "No run calls *"),
        ({"key": "requires"}, "It needs a `tool`, a `key` and a `value`"),
        ({"key": "x\nmode: shadow\n\x1b[2J", "value": 1}, "Its key is not one of"),
    ],
)
def test_an_invalid_rule_is_listed_as_left_out(propose, rule, words):
    plain = parse(propose("[]").out, name="suggested")
    code, out, _ = propose(json.dumps([{"tool": "refund", **rule}]))
    assert (code, parse(out, name="suggested").hash) == (0, plain.hash)
    assert words in prose(out.partition("# Left out:")[2])


def test_a_models_reason_cannot_escape_its_comment(propose):
    rule = {
        "tool": "refund",
        "key": "grounded",
        "value": ["id"],
        "why": "x\nmode: shadow\u2028task: y\x1b[2J",
    }
    _, out, _ = propose(json.dumps([rule]))
    assert (parse(out, name="suggested").mode, limits(out).grounded) == ("enforce", ("id",))
    assert all(line.isprintable() for line in out.split("\n"))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("I cannot.", "not a whole JSON array"),
        ('[{"tool": ', "not a whole"),
        (Reply("No", status=401), "be asked"),
    ],
)
def test_no_usable_answer_is_an_error(propose, answer, words):
    code, out, err = propose(answer)
    assert (code, out, words in err) == (2, "", True)


@pytest.mark.parametrize(
    ("policy", "words"),
    [(None, "Give both"), (b" ", "is empty"), (b"%PDF\xe2\xe3", "not UTF-8"), (b"x" * (2**20 + 1), "1 MB")],
    ids=range(4),
)
def test_a_bad_policy_is_refused_before_the_runs_are_read(cli, policy, words):  # noqa: F811
    Path("policy.md").write_bytes(policy or b"")
    code, _, err = cli("suggest", "--model", "openai:gpt-4o", *(["--policy", "policy.md"] if policy else []))
    assert (code, words in err) == (2, True)
