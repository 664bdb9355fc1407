import re
import socket

import pytest

from governor import Governor
from governor.testing import call
from governor_langchain.demo import shop, support
from tests.support.openai_server import Reply, _Handler

ENDLESS = call("get_forecast", city="Oslo", days=7)


@pytest.fixture(autouse=True)
def _no_provider(monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE":
        monkeypatch.delenv(name, raising=False)


def test_the_demo_prints_what_its_runs_did_and_what_to_type_next(cli, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the demo used the network"))
    code, out, err = cli("demo")
    assert (code, err) == (0, "") and "scripted" in out

    sales, (forecasts,) = (Governor().runs(100, task=task) for task in ("demo_sales", "demo_forecasts"))
    assert [(failure.code, failure.action) for failure in forecasts.failures] == [
        ("TOOL_CALL_INVALID", "retry_or_degrade"),
        ("NETWORK_ERROR", "retry"),
        ("BUDGET_EXCEEDED_LLM", "stop_and_report"),
    ]
    assert all(failure.message in out for failure in forecasts.failures)
    assert len(sales) > 20 and all(run.status == "completed" and not run.failures for run in sales)
    assert re.search(r"names query_orders#1:\n.*3 rows", out)

    commands = re.findall(r"^  governor (.+?)  ", out, re.M)
    commands.remove("ui --open")  # It serves until it is interrupted.
    why, show, *others = [cli(*command.split()) for command in commands]
    assert "query_orders#1" in why.out and "3 rows" in why.out
    assert "BUDGET_EXCEEDED_LLM" in show.out
    assert [each.code for each in others] == [0, 0]


def test_the_support_desk_leaves_something_for_every_page_even_when_run_again(cli):
    for _ in range(2):
        reports = support.run(None)
        assert {run.status for run in reports} == {"completed", "stopped", "waiting"}
    assert len({run.labels["tenant"] for run in reports}) == 4
    assert len({run.started_at.date() for run in reports if run.spent.usd}) >= support.DAYS
    assert all(run.started_at <= step.started_at <= run.ended_at for run in reports[:5] for step in run.steps)

    with Governor(shop.PROTOCOL) as gov:
        assert gov.runs(suspect=True, failure="NETWORK_ERROR")
        assert all(balance.spent for balance in gov.balances(tenant="globex", plan="business"))
        (good,), (bad,) = (gov.runs(1, feedback=verdict, tool="refund") for verdict in ("good", "bad"))
        assert gov.why(bad.id, against=good.id).suspects[0].step.id == "refund#1"
    assert "refund" in cli("approvals").out
    assert "search_help" in cli("protocol", "amendments").out
    assert re.search(r"search_help.*breaking", tools := cli("tools").out) and "degraded" in tools


@pytest.mark.parametrize(("model", "cap"), [("smol:1.7b", "2,400 tokens"), ("gpt-4o", "$0.009")])
def test_a_real_model_is_stopped_by_a_budget_that_suits_it(cli, openai_server, model, cap):
    server = openai_server(lambda body: ENDLESS)
    code, out, _ = cli("demo", "--model", model, "--base-url", server.url)
    assert code == 0 and f"of its {cap}." in out and "scripted" not in out
    (report,) = Governor().runs()
    assert report.stopped_by.code == "BUDGET_EXCEEDED_LLM"
    assert report.spent.tokens == server.billed.total
    assert 3 <= len(server.requests) <= 15 and server.requests[0]["model"] == model


@pytest.mark.parametrize(("args", "sent"), [([], "none"), (["--key-env", "MY_KEY"], "mine")])
def test_a_server_gets_only_the_key_that_is_named_for_it(cli, openai_server, monkeypatch, args, sent):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai-only")
    monkeypatch.setenv("MY_KEY", "mine")
    keys, answer = [], _Handler.do_POST
    monkeypatch.setattr(
        _Handler, "do_POST", lambda self: (keys.append(self.headers["Authorization"]), answer(self))
    )
    assert (
        cli("demo", "--model", "smol", "--base-url", openai_server(lambda body: "Cairo.").url, *args).code
        == 0
    )
    assert set(keys) == {f"Bearer {sent}"}


def test_a_server_that_refuses_gets_a_message(cli, openai_server):
    server = openai_server([Reply("A key is needed.", status=401)])
    code, _, err = cli("demo", "--model", "smol", "--base-url", server.url)
    assert code == 2 and "A key is needed." in err and "--key-env" in err


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--base-url", "http://127.0.0.1/v1"], "--model"),
        (["--model", "smol", "--base-url", "127.0.0.1/v1"], "http://"),
        (["--model", "smol"], "provider:name"),
        (["--model", ""], "provider:name"),
        (["--model", "openai:gpt-4o"], "OPENAI_API_KEY"),
        (["--model", "smol", "--key-env", "NO_SUCH_VARIABLE"], "not set"),
    ],
)
def test_wrong_usage_is_refused_before_any_run(cli, args, cause):
    code, out, err = cli("demo", *args)
    assert (code, out) == (2, "") and cause in err
