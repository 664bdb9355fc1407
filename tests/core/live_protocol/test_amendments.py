"""An agent asks, a person decides."""

import json
from pathlib import Path

import pytest
from langchain.agents import create_agent

from governor import Governor, GovernorError, RunStopped
from governor.live_protocol.amendments import requests
from governor.live_protocol.amendments.review import Review
from governor.testing import ScriptedModel, call
from tests.core.live_protocol.parts import arrived, hash_of, parts, payer, payments, push, rules
from tests.integration.fleet.support import FORK, HELLO, workers

KEY = "tools.pay.constraints.max_calls_per_task"
FILE = Path("protocol.yaml")


def asking(key=KEY, value=3, reason="Three bills are due."):
    return call("request_protocol_change", key=key, value=value, reason=reason)


def agent_of(gov, *replies):
    return gov.wrap(create_agent(ScriptedModel([*replies, "done"]), [*parts()[1], gov.amendment_tool()]))


def answers(gov, *replies):
    return [each for each in agent_of(gov, *replies).invoke(HELLO)["messages"] if each.type == "tool"]


def asked(gov, **request):
    """The id of a new request."""
    (answer,) = answers(gov, asking(**request))
    assert answer.status == "success", answer.text
    return answer.text.split()[2]


def test_from_the_refusal_to_the_new_version(cli, follow, url, drive):
    push(text := "# Ours\n" + rules(1).replace("}", "}  # tight"), url)
    gov, store = follow(url), ("--store", url)
    drive.invoke(
        agent_of(gov, call("pay", number=1), call("pay", number=2), asking(), call("pay", number=2)), HELLO
    )
    run = gov.report("last")
    assert [step.status for step in run.steps if step.name == "pay"] == ["ok", "refused", "refused"]
    (request,) = cli("protocol", "amendments", "--json", *store).json
    wanted = {
        "key": KEY,
        "value": 3,
        "was": "1",
        "reason": "Three bills are due.",
        "run": run.id,
        "base": hash_of(text),
    }
    assert request.items() >= wanted.items()

    review = cli("protocol", "review", request["id"], *store).out
    assert "\n+    constraints: {max_calls: 3}  # tight\n" in review
    assert "in 1 now, and would in 0" in review
    assert f"{run.id}  pay#2 ({KEY}) and 1 more" in review
    assert cli("protocol", "show", *store).out == text

    assert "version 2" in cli("protocol", "accept", request["id"], "--yes", *store).out
    assert cli("protocol", "show", *store).out == text.replace("1", "3")
    arrived(gov, rules(3))
    assert payments(payer(gov)) == 3
    cli("protocol", "rollback", *store)
    assert "already been accepted" in cli("protocol", "accept", request["id"], "--yes", *store).err


@pytest.mark.parametrize(
    "key", ["pay", "pay.max_calls", "tools.pay.max_calls_per_task", "tools.pay.constraints.max_calls"]
)
def test_the_words_of_a_refusal_make_a_key(cli, key):
    asked(Governor({"tools": {"*": {"constraints": {"max_calls": 1}}}}), key=key, value="3")
    assert cli("protocol", "amendments", "--json").json[0]["key"] == KEY


def test_a_name_that_fits_several_limits_is_not_guessed_at():
    (answer,) = answers(
        Governor({"tools": {"pay": {"constraints": {"max_calls": 1, "max_repeats": 2}}}}), asking("pay")
    )
    assert f"{KEY} = 1; tools.pay.constraints.max_repeats = 2" in answer.text


def test_a_tools_limit_is_not_taken_for_the_models():
    limits = {"budget": {"allocations": {"llm": {"max_calls": 9}}}}
    gov = Governor(limits | {"tools": {"pay": {"constraints": {"max_calls": 1}}}})
    (answer,) = answers(gov, asking("max_calls"))
    assert (answer.status, f"{KEY} = 1" in answer.text) == ("error", True)


@pytest.mark.parametrize(
    ("request_", "told"),
    [
        ({"key": "max_calls"}, f"Did you mean `{KEY}`"),
        ({"key": "tools.pya.constraints.max_calls"}, f"The limits now set: {KEY} = 1."),
        ({"key": "mode", "value": "shadow"}, "not a limit that you can ask about"),
        ({"key": "tools.*.constraints.max_calls"}, "not a limit that you can ask about"),
        ({"value": "many"}, "`many` is not a number"),
        ({"value": 1}, "is 1 already"),
        ({"value": " "}, "Give the new value"),
        ({"reason": ""}, "a reason"),
        ({"reason": "x" * 1001}, "longer than 1000"),
        ({"key": "pay.requires", "value": "arg.number > 0"}, "args"),
    ],
)
def test_a_bad_request_is_taught_and_not_stored(cli, follow, request_, told):
    push(rules(1))
    (answer,) = answers(follow(), asking(**request_))
    assert (answer.status, told in answer.text) == ("error", True), answer.text
    assert cli("protocol", "amendments", "--json").json == []


def test_requests_are_bounded(cli, follow, monkeypatch):
    monkeypatch.setattr(requests, "MAX_PENDING", 4)
    push(rules(1))
    gov = follow()
    first = answers(gov, *(asking(value=value) for value in (2, 2, 3, 4, 5)))
    assert (first[0].text == first[1].text, "can make 3 requests" in first[4].text) == (True, True)
    assert "4 requests already wait" in answers(gov, asking(value=6), asking(value=7))[1].text
    assert [each["value"] for each in cli("protocol", "amendments", "--json").json] == [2, 3, 4, 6]


def test_a_request_expires_and_its_reason_is_redacted(cli):
    asked(Governor({"telemetry": {"retention": "1 ms"}}), value=2)
    asked(Governor({}), reason="It needs password=hunter2")
    (request,) = cli("protocol", "amendments", "--json").json
    assert (request["value"], "hunter2" in request["reason"]) == (3, False)


def test_a_spent_budget_can_make_the_request(cli, drive):
    args = {"key": "'budget.total'", "value": "5", "reason": "failure.message"}
    action = {
        "code": "BUDGET_EXCEEDED",
        "action": "call_tool",
        "target": "request_protocol_change",
        "args": args,
    }
    gov = Governor(
        {
            "budget": {"total": 0, "prices": {"scripted": {"input": 1, "output": 1}}},
            "failure_states": {"definitions": [action]},
        }
    )
    with pytest.raises(RunStopped):
        drive.invoke(agent_of(gov), HELLO)
    (request,) = cli("protocol", "amendments", "--json").json
    assert (request["value"], "budget.total has $0 left" in request["reason"]) == (5, True)


def test_a_protocol_that_denies_the_tool_draws_a_warning():
    with pytest.warns(UserWarning, match="Add it under tools"):
        Governor({"unlisted_tools": "deny"}).amendment_tool()


def test_the_agents_text_stays_text(cli, follow):
    push(rules(1))
    condition = 'args.number != 0 || "\u202e\U0001f600 #: }" == """\nmode: shadow\n"""'
    id = asked(follow(), key="pay.requires", value=condition, reason="\x1b[2J[red]ok\nStatus  accepted")
    for command in (["amendments"], ["review", id], ["accept", id, "--yes"], ["history"], ["show"]):
        out = cli("protocol", *command).out
        assert out.isascii()
        assert not any(text in out for text in ("\x1b", "\nStatus", "\nmode"))
    protocol = follow()._engine.policies.current.config
    assert (protocol.mode, protocol.tools["pay"].constraints.requires) == ("enforce", condition)


def test_it_is_applied_to_the_current_version_and_the_person_is_told_what_moved(cli, follow):
    day, month = {"window": "day", "max_tokens": 10**6}, {"window": "month", "max_tokens": 10**7}
    push(json.dumps({"task": "shop", "budget": {"shared": [day, month]}}))
    id = asked(follow(), key="budget.shared.task.day.max_tokens", value=3_000_000)
    push(json.dumps({"task": "shop", "budget": {"shared": [month]}}))
    assert "no longer has the shared cap" in cli("protocol", "accept", id, "--yes").err
    push(json.dumps({"task": "shop", "budget": {"shared": [month, day | {"max_tokens": 5}]}}))
    assert "was 1000000 when the agent asked, and is 5 now" in cli("protocol", "accept", id, "--yes").out
    assert json.loads(cli("protocol", "show").out)["budget"]["shared"] == [
        month,
        day | {"max_tokens": 3_000_000},
    ]


def test_the_person_is_told_that_a_denied_tool_would_be_allowed(cli, follow):
    push("task: shop\nunlisted_tools: deny\ntools: {request_protocol_change: }\n")
    assert "This also lists pay" in cli("protocol", "review", asked(follow(), value=1)).out


@pytest.mark.parametrize("in_file", [False, True])
def test_a_change_while_the_person_reads_stops_the_acceptance(cli, follow, monkeypatch, in_file):
    push(rules(1))
    FILE.write_text(rules(1))
    id = asked(follow())
    monkeypatch.setattr("typer.confirm", lambda _: push(rules(7)) and FILE.write_text(rules(7)))
    assert "meanwhile" in cli("protocol", "accept", id, *["--file", FILE] * in_file).err
    assert cli("protocol", "show").out == FILE.read_text() == rules(7)
    assert cli("protocol", "amendments", "--json").json[0]["status"] == "pending"


def test_saying_no_or_rejecting_changes_nothing(cli, follow, monkeypatch):
    push(rules(1))
    id = asked(follow())
    monkeypatch.setattr("typer.confirm", lambda _: False)
    assert cli("protocol", "accept", id).code == 1
    assert f"protocol review {id}" in cli("protocol", "amendments").out
    assert cli("protocol", "reject", id[:4], "--note", "One is enough.").code == 0
    assert "already been rejected" in cli("protocol", "accept", id, "--yes").err
    assert cli("protocol", "amendments", "--json").json == []
    listed = cli("protocol", "amendments", "--all").out
    assert "rejected: One is enough." in listed and "protocol review" not in listed
    assert cli("protocol", "show").out == rules(1)
    assert "No request has the id" in cli("protocol", "reject", "zz").err


def test_of_people_who_decide_at_once_one_does(cli, follow, url):
    push(rules(1), url)
    id, store = asked(gov := follow(url)), gov._engine.store
    start, done = FORK.Barrier(4), FORK.SimpleQueue()

    def decide(accepts):
        review = Review(store, request := requests.find(store, id), None)
        start.wait()
        try:
            review.accept("") if accepts else requests.decide(store, request, "rejected", "")
        except GovernorError:
            return
        done.put(accepts)

    with workers(*(lambda accepts=accepts: decide(accepts) for accepts in (True, False) * 2)):
        pass
    accepted = done.get()
    assert done.empty()
    assert len(cli("protocol", "history", "--json", "--store", url).json) == 1 + accepted


def test_for_a_watched_file_accepting_edits_the_file(cli, closed):
    Path("real.yaml").write_bytes(rules(1).replace("\n", "\r\n").encode())
    FILE.symlink_to("real.yaml")
    id = asked(gov := closed(Governor(FILE, watch=True)))
    assert "with --file" in cli("protocol", "accept", id, "--yes").err
    Path("other.yaml").write_text("task: bank")
    assert "is for the task `bank`" in cli("protocol", "accept", id, "--yes", "--file", "other.yaml").err
    assert cli("protocol", "accept", id, "--yes", "--file", FILE).code == 0
    assert Path("real.yaml").read_bytes() == rules(3).replace("\n", "\r\n").encode()
    arrived(gov, rules(3))
