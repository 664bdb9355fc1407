"""`llm.circuit_breaker`, with a real client and two workers on one store."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from governor import Governor, RunStopped, StepFailed
from governor.cli import main
from governor.testing import FakeClock, ScriptedModel
from tests.support.providers.clients import CLIENTS
from tests.support.providers.clients.openai_sdk import OpenAIChat
from tests.support.providers.reply import Reply
from tests.support.redis import wait_until

MAIN, SPARE = "gpt-4o", "gpt-4o-mini"
TO_SPARE = {"code": "NETWORK_ERROR", "fallback_action": "use_model", "target": f"openai:{SPARE}"}


class Fleet:
    def __init__(self, provider, store="sqlite:///fleet.db", rules=(TO_SPARE,), retries=0, **protocol):
        self.provider, self.clock, self.events, self.main = provider, FakeClock(), [], Reply(status=503)
        protocol["llm"] = {"circuit_breaker": {"failures": 2, "reset_seconds": 30}, "on_failure": list(rules)}
        self.govs = [Governor(protocol, store=store, clock=self.clock) for _ in range(2)]
        self.models = [
            gov.wrap(CLIENTS["ChatOpenAI"](provider, retries=retries).build()) for gov in self.govs
        ]
        provider.default = lambda request: self.main if request.body["model"] == MAIN else Reply(tokens=30)
        for gov in self.govs:
            gov.on("circuit_opened", self.events.append)
            gov.on("circuit_closed", self.events.append)

    def asked(self, drive, worker):
        """The models that one call sends a request to."""
        before = len(self.provider.requests)
        drive.invoke(self.models[worker], "Hi")
        return [each.body["model"] for each in self.provider.requests[before:]]

    def open_breaker(self):
        for model in self.models:
            model.invoke("Hi")


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_the_fleet_moves_to_its_fallback_and_back(drive, provider, store, request):
    fleet = Fleet(
        provider, request.getfixturevalue("redis_url") if store == "redis" else "sqlite:///fleet.db"
    )
    assert [fleet.asked(drive, at % 2) for at in range(4)] == [[MAIN, SPARE]] * 2 + [[SPARE]] * 2
    [failure] = fleet.govs[1].report("last").failures
    assert (failure.code, failure.action) == ("MODEL_UNAVAILABLE", "use_model")
    fleet.clock.advance(30)
    assert [fleet.asked(drive, at) for at in range(2)] == [[MAIN, SPARE], [SPARE]]
    fleet.clock.advance(30)
    fleet.main = Reply()
    assert [fleet.asked(drive, at) for at in range(2)] == [[MAIN], [MAIN]]
    for gov in fleet.govs:
        gov.close()
    assert sorted((each.name, each.kind, each.target) for each in fleet.events) == [
        ("circuit_closed", "model", "openai:gpt-4o"),
        ("circuit_opened", "model", "openai:gpt-4o"),
    ]


def test_one_call_tries_the_model_while_the_others_use_the_fallback(drive, provider):
    fleet = Fleet(provider)
    fleet.open_breaker()
    fleet.clock.advance(30)
    fleet.main = Reply(wait=threading.Event())
    with ThreadPoolExecutor(1) as pool:
        trial = pool.submit(fleet.models[0].invoke, "Hi")
        wait_until(lambda: len(provider.requests) == 5, "the trial")
        asked = [fleet.asked(drive, at) for at in range(2)]
        fleet.main.wait.set()
        trial.result()
    assert (asked, fleet.asked(drive, 1)) == ([[SPARE], [SPARE]], [MAIN])


def test_an_operator_sees_the_open_breaker_and_can_close_it(drive, provider, capsys):
    def tools(*options):
        with pytest.raises(SystemExit) as ended:
            main(["tools", "--store", "sqlite:///fleet.db", *options])
        return ended.value.code, capsys.readouterr().out

    fleet = Fleet(provider)
    fleet.open_breaker()
    code, shown = tools()
    assert (code, "open after 2 failures" in shown) == (1, True)
    [row] = json.loads(tools("--json")[1])
    assert (row["kind"], row["name"], row["health"]) == ("model", "openai:gpt-4o", "down")
    tools("--forget", row["name"])
    fleet.main = Reply()
    assert (tools()[0], fleet.asked(drive, 0)) == (0, [MAIN])


def test_the_fallback_streams(drive, provider):
    fleet = Fleet(provider, budget={"total": 1})
    fleet.open_breaker()
    chunks = [chunk.text for chunk in drive.stream(fleet.models[0], "Hi") if chunk.text]
    assert (len(chunks) > 1, len("".join(chunks))) == (True, 120)
    assert fleet.govs[0].report("last").spent.usd == provider.requests[-1].usd


def test_a_bad_request_or_a_refusal_is_no_outage(drive, provider):
    fleet = Fleet(provider, budget={"max_tokens": 1000})
    fleet.main = Reply(status=400)
    for _ in range(3):
        with pytest.raises(Exception, match="Bad Request"):
            fleet.asked(drive, 0)
        with pytest.raises(RunStopped):
            drive.invoke(fleet.models[0], "long " * 2000)
    fleet.main = Reply()
    assert fleet.asked(drive, 0) == [MAIN]


def test_without_a_fallback_calls_fail_at_once_and_retries_end(drive, provider):
    fleet = Fleet(provider, rules=(), retries=5)
    for worker in range(2):
        with pytest.raises(StepFailed, match=r"gpt-4o is unavailable: .* after 2 failures"):
            fleet.asked(drive, worker)
    assert len(provider.requests) == 2


def test_a_rule_for_the_open_breaker_comes_first(drive, provider):
    own = {"code": "MODEL_UNAVAILABLE", "fallback_action": "use_value", "target": "Try later."}
    fleet = Fleet(provider, rules=(TO_SPARE, own))
    fleet.open_breaker()
    assert drive.invoke(fleet.models[0], "Hi").text == "Try later."


def test_an_sdk_that_is_called_directly_is_refused_too(provider):
    fleet, client = Fleet(provider, rules=()), OpenAIChat(provider)
    for expected in ("Unavailable", "Unavailable", "circuit breaker is open"):
        with pytest.raises(Exception, match=expected), fleet.govs[0].run():
            client.invoke()
    assert len(provider.requests) == 2


def test_another_provider_can_stand_in_with_a_model_of_the_same_name(drive, provider, monkeypatch):
    azure = {
        "AZURE_OPENAI_ENDPOINT": provider.url,
        "AZURE_OPENAI_API_KEY": "key",
        "OPENAI_API_VERSION": "2024-10-21",
    }
    for name, value in azure.items():
        monkeypatch.setenv(name, value)
    fleet = Fleet(provider, rules=[TO_SPARE | {"target": f"azure_openai:{MAIN}"}])
    provider.default = lambda request: Reply(status=200 if "deployments" in request.path else 503)
    assert [len(fleet.asked(drive, 0)) for _ in range(4)] == [2, 2, 1, 1]


def test_shadow_mode_only_records(drive):
    gov = Governor({"mode": "shadow", "llm": {"circuit_breaker": {"failures": 1}}}, store="memory://")
    model = gov.wrap(ScriptedModel([ConnectionError(), "Hello"]))
    with pytest.raises(ConnectionError):
        drive.invoke(model, "Hi")
    assert drive.invoke(model, "Hi").text == "Hello"
    assert [(each.code, each.shadow) for each in gov.report("last").failures] == [("MODEL_UNAVAILABLE", True)]
