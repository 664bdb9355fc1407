"""What `suggest` concludes from conversations, and what it leaves out."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.suggest_held_out import held_out, successful
from governor.contracts import Contract
from governor.protocol import parse
from governor.tuning.audit.auditor import audit
from governor.tuning.suggest.margins import ACCEPTED_RISK, Distribution, safety_factor
from governor.tuning.suggest.suggester import suggest
from tests.core.cli.conftest import cli  # noqa: F401
from tests.core.tuning.chats import chat, exchange, order, prose, refund, runs_of, saved, suggested, summarise

SHOP = [chat(*(order(10 * n + each) for each in range(1 + n % 3)), refund(10 * n)) for n in range(10)]


def broken_rules(protocol, *chats, per_turn=False):
    runs = runs_of(chats, per_turn=per_turn)
    return {finding.code for run in audit(protocol, runs) for finding in run.findings}


def contract_for(*results):
    _, protocol = suggested([chat(("look", {"n": n}, result)) for n, result in enumerate(results)])
    return protocol.entry("tool", "look").spec.output


def test_limits_have_headroom_and_their_evidence():
    text, protocol = suggested(SHOP)
    assert "  # Model calls in 10 runs: median 4, max 5.\n  max_steps: 12\n" in text
    limits = {name: protocol.entry("tool", name).constraints for name in ("get_order", "refund", "unseen")}
    assert {name: each.max_calls_per_task for name, each in limits.items()} == {
        "get_order": 7,
        "refund": 3,
        "unseen": 7,
    }
    assert all(each.evidence for each in suggest(runs_of(SHOP)).values if each.path != ("version",))
    assert broken_rules(protocol, *SHOP) == set()
    assert broken_rules(protocol, chat(*[order(1)] * 4)) == {"LOOP_DETECTED"}
    assert broken_rules(protocol, chat(*map(refund, range(5)))) == {"TOOL_CALL_INVALID"}
    assert broken_rules(protocol, chat(("get_order", {}, {"id": "A1"}))) == {"OUTPUT_INVALID"}


def test_too_few_runs_give_no_rule_and_say_so():
    text, protocol = suggested(SHOP[:4])
    assert protocol.hash == parse("", name="empty").hash
    assert "they need 5 completed runs" in text


def test_a_seldom_used_tool_gets_no_rules_of_its_own():
    text, protocol = suggested([*SHOP, chat(("rare", {}, {"a": 1}))])
    assert "rare" not in protocol.tools
    assert "results in fewer than 3 runs: rare." in prose(text)
    assert "budget: fewer than 5 runs say how many tokens" in prose(text)


def test_a_seldom_used_tool_borrows_evidence_from_other_tools():
    chats = [
        *(each + chat(("read", {"n": n}, f"page {n}")) for n, each in enumerate(SHOP)),
        chat(("rare", {}, [1])),
    ]
    _, protocol = suggested(chats)
    assert protocol.entry("tool", "rare").spec.output == {"type": "array"}
    fine = ["", "null", "Sent", "{'a': 1}", '{"a": 1}\n{"a": 2}', "[1] A source", {"html": "<html>"}]
    assert (
        broken_rules(protocol, *(chat(("new", {}, each)) for each in fine), chat(("read", {}, "<html>")))
        == set()
    )
    for debris in ('[{"id": "A', "<!DOCTYPE html><title>Sign in</title>"):
        assert broken_rules(protocol, chat(("new", {}, debris))) == {"OUTPUT_INVALID"}

    _, protocol = suggested([*chats, chat(("get_order", {}, "<html>Not found</html>"))])
    assert protocol.entry("tool", "rare").spec.output is None


@pytest.mark.parametrize("runs", [5, 10, 20])
def test_the_safety_factor_meets_its_risk_on_an_exponential_tail(runs):
    rng, trials = random.Random(runs), 20_000
    passed = sum(
        rng.expovariate(1) > safety_factor(runs) * max(rng.expovariate(1) for _ in range(runs))
        for _ in range(trials)
    )
    assert 0.6 * ACCEPTED_RISK < passed / trials < 1.2 * ACCEPTED_RISK


def test_a_rare_outlier_among_many_runs_is_ignored():
    spread = Distribution()
    for value in [*[2, 3, 4] * 100, 9, 500]:
        spread.add(value)
    assert (spread.maximum, spread.outliers, spread.count_limit) == (9, 1, 14)


def test_a_tool_that_polls_may_repeat_and_others_may_not():
    waiting = ("status", {}, "pending")
    _, protocol = suggested([chat(order(n), *[waiting] * (2 + n % 4)) for n in range(10)])
    assert broken_rules(protocol, chat(*[waiting] * 8)) == set()
    assert broken_rules(protocol, chat(*[order(1)] * 4)) == {"LOOP_DETECTED"}


def test_an_order_is_commented_out_and_loads_when_turned_on():
    text, protocol = suggested(SHOP)
    assert broken_rules(protocol, chat(refund(1))) == set()
    assert text.count("# after:") == 1
    turned_on = parse(text.replace("# after:", "after:"), name="edited")
    assert turned_on.entry("tool", "refund").constraints.after == ("get_order",)
    assert broken_rules(turned_on, chat(refund(1))) == {"TOOL_CALL_INVALID"}


@pytest.mark.parametrize(
    "exception",
    [chat(refund(1)), exchange(order(1), refund(1)), chat(("get_order", {}, "Error: no"), refund(1))],
)
def test_an_order_with_one_exception_is_not_printed(exception):
    assert "after:" not in suggested([*SHOP, exception])[0]


def test_an_order_across_turns_holds_on_the_thread():
    chats = [chat(order(n)) + chat(refund(n)) for n in range(6)]
    assert "# after: [get_order]" in suggest(runs_of(chats, per_turn=True)).text()


def test_limits_from_whole_conversations_are_safe_for_each_turn():
    chats = [first + second for first, second in zip(SHOP, SHOP[::-1], strict=True)]
    assert broken_rules(suggested(chats)[1], *chats, per_turn=True) == set()


def test_a_contract_grows_with_the_evidence():
    rows = [{"id": n, "name": f"n{n}"} for n in range(30)]
    assert contract_for(*rows[:3], "Error: no", "Error: no") == {"type": "object"}
    assert contract_for(*[rows[0]] * 30) == {"type": "object"}
    assert contract_for(*rows[:5])["properties"]["id"] == {"type": ["number", "null"]}
    assert contract_for(*rows) == {
        "type": "object",
        "required": ["id", "name"],
        "properties": {"id": {"type": "number"}, "name": {"type": "string"}},
    }


def test_a_contract_requires_nothing_that_varies():
    rows = [{"id": n, "mixed": n % 2 or "none", f"A-{n}77": 1, "by_id": {"X123": n}} for n in range(30)]
    assert contract_for(*rows[:28], {**rows[28], "note": ""}) == {"type": "object"}
    schema = contract_for(*rows)
    assert schema["required"] == ["by_id", "id", "mixed"]
    assert schema["properties"] == {"by_id": {"type": "object"}, "id": {"type": "number"}}
    assert contract_for(*rows, "Nothing was found") == {"minLength": 1}
    assert Contract(contract_for(*([row] for row in rows))).violation([]) is None


@pytest.mark.parametrize("error", ["Error: no such order", "Failed to connect", {"error": "no such order"}])
def test_errors_that_come_as_results_are_no_broken_contracts(error):
    text, protocol = suggested([*SHOP, chat(("get_order", {"id": "?"}, error))])
    assert "Errors came as results: 1 of this tool's 20." in text
    assert protocol.entry("tool", "get_order").spec.output["required"] == ["id", "total"]
    assert broken_rules(protocol, chat(("refund", {}, error), order(1, error=None))) == set()


def test_text_that_only_mentions_errors_is_not_an_error():
    _, protocol = suggested([chat(("search", {"n": n}, f"Error handling, part {n}")) for n in range(10)])
    assert protocol.entry("tool", "search").error_when is None


NAMES = [
    "*",
    "a[0]?",
    "no",
    "1e3",
    "<<",
    "a: b # c",
    "x\ny: 1",
    " a, b ",
    "\u201cé\u201d",
    "\x1b[2J\u2028",
    "'\"",
]


@pytest.mark.parametrize("name", NAMES)
def test_names_and_keys_stay_text(name):
    keys = ["null", "on", "naïve key", name]
    chats = [chat(order(n), (name, {}, dict.fromkeys(keys, n)), *map(order, range(3))) for n in range(10)]
    text, protocol = suggested([*chats, chat((f"{name}2", {}, "once"))])
    assert all(line.isprintable() for line in text.split("\n"))
    assert {"null", "on", "naïve key"} <= set(protocol.entry("tool", name).spec.output["required"])
    assert protocol.entry("tool", "other").spec.output is None
    assert len(protocol.tools) == 3
    parse(text.replace("# after:", "after:"), name="edited")


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", "error"]), inner),
    max_leaves=6,
)
CALLS = st.tuples(st.sampled_from("abc"), st.sampled_from([{}, {"n": 1}]), JSON | st.just("Error: no"))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(CALLS, max_size=5), min_size=5, max_size=9), st.sampled_from([1, 6]))
def test_a_suggestion_refuses_none_of_the_runs_that_it_came_from(runs, times):
    chats = [chat(*calls) for calls in runs]
    assert broken_rules(suggested(chats * times)[1], *chats) == set()


def researcher(rng):
    """Its counts have a long tail, its results optional fields, and its tools seldom errors and empty lists."""
    calls = []
    while not calls or rng.random() < 0.6:
        number = rng.randrange(10**6)
        hits = [{"url": f"u{number}", "score": rng.choice([1, 0.5])} for _ in range(rng.choice([0, 2, 3, 5]))]
        calls.append(("search", {"q": number}, "Error: busy" if rng.random() < 0.05 else hits))
        while hits and rng.random() < 0.5:
            page = {"text": f"t{rng.random()}", "date": rng.choice([None, "2024-05-01", "2024-06-01"])}
            calls.append(
                ("fetch", {"url": rng.random()}, page | ({"author": "a"} if rng.random() < 0.7 else {}))
            )
    return chat(*calls)


def builder(rng):
    """It polls, and edits until its tests pass."""
    calls = []
    while not calls or rng.random() < 0.5:
        job = rng.randrange(10**6)
        calls += [("edit", {"patch": job}, "ok"), ("start", {}, {"job": job, "queue": "ci"})]
        calls += [("poll", {"job": job}, {"state": "running"})] * rng.randrange(5)
        calls += [("poll", {"job": job}, {"state": "done", "failed": rng.randrange(3)})]
    return chat(*calls)


@pytest.mark.parametrize("agent", [researcher, builder])
@pytest.mark.parametrize("learned_from", [10, 100])
@pytest.mark.slow
def test_new_runs_of_the_same_agent_are_seldom_refused(agent, learned_from):
    rng, refused = random.Random(learned_from), 0
    for _ in range(10):
        _, protocol = suggested([agent(rng) for _ in range(learned_from)])
        refused += summarise(protocol, runs_of(agent(rng) for _ in range(20))).runs_with_findings
    assert refused / 200 <= 0.05


def test_the_held_out_airline_conversations(shared_data):
    learned_from, tried_on = successful(shared_data, range(13)), successful(shared_data, range(13, 25))
    _, refused, caught, made = held_out(learned_from, tried_on)
    assert len(tried_on) == 21
    assert refused <= 1
    assert caught.total() >= 0.9 * made.total()


def test_the_command_prints_the_protocol_or_json(cli):  # noqa: F811
    records = [{"traj": each, "reward": 1} for each in SHOP] + [{"traj": chat(*[order(1)] * 9), "reward": 0}]
    args = "suggest", saved(records), "--messages-key", "traj", "--where", "reward=1", "--task", "shop"
    code, out, _ = cli(*args)
    assert (code, re.sub("task: shop\n", "", out)) == (0, suggested(SHOP)[0])
    data = json.loads(cli(*args, "--json").out)
    assert (data["runs"], data["yaml"], data["values"][2]["path"]) == (10, out, ["execution", "max_steps"])
