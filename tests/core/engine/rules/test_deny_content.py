"""`deny_content` refuses a call, says where the data came from, and keeps it out of every record."""

import json
import logging
from pathlib import Path

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import SecretStr

from governor import StepFailed
from governor.engine.approvals import pending_approvals
from governor.protocol import load
from governor.stores import open_store
from governor.testing import call
from governor.tuning.audit.auditor import audit
from governor.tuning.history.sources import from_store
from tests.core.engine.pipeline.builders import HELLO, Body, agent, answers, govern, line, thread, told
from tests.core.telemetry.tracing import Traced
from tests.core.tuning.chats import chat, runs_of

CARD = "5555555555554444"
STORE = "sqlite:///runs.db"
SAMPLES = {
    "payment_cards": CARD,
    "ibans": "NL91ABNA0417164300",
    "us_ssns": "536-90-4399",
    "emails": "ann@shop.example",
    "secrets": "ghp_" + "a1B2" * 9,
    r"PRJ-\d+": "PRJ-7731",
}


def denying(*content, entry=None, **more):
    return {"tools": {"post": {"constraints": {"deny_content": list(content)}, **(entry or {})}}, **more}


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_call_with_denied_content_is_refused_and_others_run(drive, kind):
    post, value = Body(), SAMPLES[kind]
    others = [each for each in SAMPLES.values() if each != value]
    calls = [
        call("post", rows=[{"note": f"see {value}."}]),
        call("post", table={value: 1}),
        call("post", body=json.dumps({"inner": json.dumps([f"a\n{value}"])})),
        call("post", text=others, order=5555555555554445),
    ]
    state = drive.invoke(agent(govern(denying(kind)), calls, [post.tool("post")]), HELLO)
    assert told(state) == ["TOOL_CALL_INVALID"] * 3 + ["ok"]
    assert len(post.calls) == 1
    assert value not in str(answers(state))


def test_a_pattern_has_two_spellings_and_can_be_a_kinds_name():
    assert load(denying(r"a\d")).hash == load(denying({"pattern": r"a\d"})).hash
    calls = [call("post", text="two emails"), call("post", text=SAMPLES["emails"])]
    governed = agent(govern(denying({"pattern": "emails"})), calls, [Body().tool("post")])
    assert told(governed.invoke(HELLO)) == ["TOOL_CALL_INVALID", "ok"]


def test_a_default_and_a_value_that_parsing_hides_are_both_seen():
    @tool
    def post(key: SecretStr, card: int = int(CARD)) -> str:
        """Post."""
        return "ok"

    calls = [call("post", key="a"), call("post", key=CARD, card=1), call("post", key="a", card=1)]
    state = agent(govern(denying("payment_cards")), calls, [post]).invoke(HELLO)
    assert told(state) == ["TOOL_CALL_INVALID", "TOOL_CALL_INVALID", "ok"]


def test_a_nodes_state(drive):
    gov = govern({"nodes": {"send": {"constraints": {"deny_content": "payment_cards"}}}})
    with pytest.raises(StepFailed, match="a payment card number"):
        drive.invoke(gov.wrap(line(send=Body({}))), {"n": int(CARD)})


@pytest.mark.parametrize(
    ("said", "found", "source"),
    [
        ("Hello", "5555 5555 5555 4444", " from find#2,"),
        (f"Mine is {CARD}", CARD, " from the user's message,"),
        ("Hello", "nothing", ","),
    ],
)
def test_the_refusal_says_where_the_data_came_from(drive, said, found, source):
    tools = [Body("nothing", found).tool("find"), Body().tool("post")]
    calls = [call("find"), call("find"), call("post", text=CARD)]
    state = drive.invoke(
        agent(govern(denying("payment_cards")), calls, tools), {"messages": [("user", said)]}
    )
    assert f"a payment card number{source} which" in answers(state)[-1]["error_message"]


def test_a_source_in_an_earlier_turn():
    tools, script = (
        [Body(CARD).tool("find"), Body().tool("post")],
        [call("find"), "Ok", call("post", text=CARD)],
    )
    governed = agent(govern(denying("payment_cards")), script, tools, checkpointer=InMemorySaver())
    governed.invoke(HELLO, thread("1"))
    assert (
        "from an earlier result of find" in answers(governed.invoke(HELLO, thread("1")))[-1]["error_message"]
    )


def everything_kept(traced, caplog):
    report, spans = traced.finish()
    stored = "".join(path.read_bytes().decode("latin-1") for path in Path().glob("runs.db*"))
    logged = "".join(f"{record.getMessage()} {vars(record)}" for record in caplog.records)
    return report, stored + logged + report.model_dump_json() + "".join(
        each.to_json() for each in spans.values()
    )


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize(
    ("mode", "capture"), [("enforce", "preview"), ("enforce", "full"), ("shadow", "full")]
)
def test_no_record_holds_it(drive, caplog, kind, mode, capture):
    caplog.set_level(logging.DEBUG, "governor")
    value, telemetry = SAMPLES[kind], {"capture": capture, "span_content": True}
    definitions = {"definitions": [{"code": "EXECUTION_ERROR"}]}
    traced = Traced(denying(kind, mode=mode, telemetry=telemetry, failure_states=definitions), store=STORE)
    post, failing = Body(f"posted {value}"), Body(ValueError(f"no {value}") if mode == "enforce" else "ok")
    tools = [Body({"found": value}).tool("find"), post.tool("post"), failing.tool("check")]
    script = [call("find"), call("post", text=value), call("check"), f"It was {value}"]
    drive.invoke(agent(traced.gov, script, tools), {"messages": [("user", f"Is it {value}?")]})
    report, kept = everything_kept(traced, caplog)
    assert (report.failures[0].code, report.failures[0].shadow) == ("TOOL_CALL_INVALID", mode == "shadow")
    assert len(post.calls) == (mode == "shadow")
    assert "[redacted]" in kept and value not in kept


def test_a_secret_that_only_its_name_gave_away_is_masked_from_then_on(drive, caplog):
    traced = Traced(
        denying("secrets", mode="shadow", telemetry={"redact": [], "capture": "full"}), store=STORE
    )
    script = [call("post", password="plum-tree"), "I tried plum-tree"]
    drive.invoke(agent(traced.gov, script, [Body("plum-tree is wrong").tool("post")]), HELLO)
    assert "plum-tree" not in everything_kept(traced, caplog)[1]


def test_a_person_can_allow_the_call_without_seeing_the_data(drive):
    asking = {"on_failure": [{"code": "TOOL_CALL_INVALID", "fallback_action": "ask_human"}]}
    gov, post = govern(denying("payment_cards", entry=asking), store=STORE), Body()
    governed = agent(
        gov, [call("post", text=f"card {CARD}")], [post.tool("post")], checkpointer=InMemorySaver()
    )
    (question,) = drive.invoke(governed, HELLO, thread("1"))["__interrupt__"]
    (listed,) = pending_approvals(open_store(STORE))
    assert question.value["action_requests"][0]["args"] == listed["args"] == {"text": "card [redacted]"}
    drive.invoke(governed, Command(resume={"decisions": [{"type": "approve"}]}), thread("1"))
    assert post.calls == [{"text": f"card {CARD}"}]


def test_the_approver_of_another_tool_sees_its_arguments_but_the_listing_does_not():
    protocol = denying("payment_cards")
    protocol["tools"]["pay"] = {"constraints": {"approval": True}}
    tools = [Body().tool("post"), Body().tool("pay")]
    governed = agent(
        govern(protocol, store=STORE), [call("pay", card=CARD)], tools, checkpointer=InMemorySaver()
    )
    (question,) = governed.invoke(HELLO, thread("1"))["__interrupt__"]
    assert question.value["action_requests"][0]["args"] == {"card": CARD}
    assert pending_approvals(open_store(STORE))[0]["args"] == {"card": "[redacted]"}


def test_an_audit_of_conversations():
    chats = [chat(("find", {}, {"card": CARD}), ("post", {"text": text}, "ok")) for text in (CARD, "none")]
    first, second = audit(load(denying("payment_cards")), runs_of(chats))
    (finding,) = first.findings
    assert (finding.rule, finding.effect) == ("tools.post.constraints.deny_content", "refused")
    assert "from find#1" in finding.message and CARD not in str(first)
    assert second.findings == ()


@pytest.mark.parametrize(
    ("kind", "recorded_with", "padding", "decided"),
    [
        ("payment_cards", {}, 0, True),
        ("payment_cards", {}, 500, True),
        ("payment_cards", denying("payment_cards", mode="shadow"), 0, True),
        (r"5{12}\d+", denying(r"5{12}\d+", mode="shadow"), 0, True),
        (r"4{12}\d+", denying(r"5{12}\d+", mode="shadow"), 0, False),
    ],
)
def test_an_audit_of_stored_runs(kind, recorded_with, padding, decided):
    with govern(recorded_with, store=STORE) as gov:
        agent(gov, [call("post", text=f"{CARD} {'.' * padding}")], [Body().tool("post")]).invoke(HELLO)
    (result,) = audit(load(denying(kind)), from_store(open_store(STORE)))
    rule = "tools.post.constraints.deny_content"
    assert [each.rule for each in result.findings] == [rule] * decided
    assert (rule in [each.rule for each in result.undecided]) != decided
