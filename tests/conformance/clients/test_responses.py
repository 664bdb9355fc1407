"""Responses other than a plain, whole reply."""

from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool

from governor import RunStopped
from tests.conformance.clients.cases import CASES, bill, charges, each, governor, model_steps, sent_steps
from tests.support.providers.clients import CLIENTS
from tests.support.providers.generation import filler
from tests.support.providers.models import MODELS
from tests.support.providers.reply import Reply

pytestmark = pytest.mark.slow  # The first use of a client imports its library.

# Between them, these use every HTTP library and every wire format.
LIBRARIES = ("Anthropic SDK", "Gemini SDK", "OpenAI SDK, Responses", "ollama", "httpx", "requests", "aiohttp")
DIRECT = [case for case in CASES if case.name in LIBRARIES or case.name.startswith("boto3")]


@each(DIRECT)
def test_cached_and_reasoning_tokens_in_a_compressed_response_are_billed(case, provider):
    rates = MODELS[case.client.model]
    cached = {
        kind: 300 for kind in ("cache_read", "cache_write", "cache_write_1h") if getattr(rates, kind) != "0"
    }
    provider.default = Reply(
        reasoning=30, gzip=not case.name.startswith("boto3"), **cached
    )  # boto3 asks for none.

    with governor(total=100) as gov:
        [result] = case.run_graph(case.connect(provider), gov)

        assert result.text == filler(20)
        assert charges(model_steps(gov.report("last"))) == bill(provider.requests)


@each(DIRECT)
def test_a_cut_connection_raises_the_clients_own_error_and_is_charged(case, provider):
    provider.default = Reply(tokens=600, cut=True)
    with pytest.raises(Exception) as bare:
        case.run_graph(case.connect(provider, max_tokens=1000))
    provider.requests.clear()

    with governor(total=100) as gov:
        with pytest.raises(Exception) as governed:
            case.run_graph(case.connect(provider, max_tokens=1000), gov)
        report = gov.report("last")

    assert governed.type is bare.type
    assert [step.status for step in model_steps(report)] == ["failed"] * len(provider.requests)
    assert report.spent.usd >= provider.usd > 0


@pytest.mark.parametrize("name", [name for name, client in CLIENTS.items() if client.wrappable])
class TestLangChainModels:
    def test_a_cap_that_buys_more_than_the_model_can_write_does_not_break_the_call(self, provider, name):
        model = MODELS[CLIENTS[name].model]

        with governor(total=float(model.cost(output=model.max_output * 5 // 4))) as gov, gov.run() as run:
            result = CLIENTS[name](provider).invoke()

        assert result.text == filler(20)
        assert run.report.spent.usd == provider.usd

    @pytest.mark.parametrize("stream_mode", ["values", "messages"])  # The second has the model stream.
    def test_a_tool_call_that_the_clamp_cuts_off_never_runs(self, provider, name, stream_mode):
        cities = []

        @tool
        def weather(city: str = "Lisbon") -> str:
            """Gives a forecast."""
            cities.append(city)
            return "Fog"

        provider.default = Reply(tool=("weather", {"city": "Lisbon " * 9000}))
        agent = create_agent(CLIENTS[name](provider).build(), [weather])

        with governor(total=0.05) as gov:
            with suppress(RunStopped):  # Where no part of the call reaches the agent, it simply ends.
                list(gov.wrap(agent).stream({"messages": ["Weather?"]}, stream_mode=stream_mode))
            report = gov.report("last")

        assert cities == []
        assert [request.truncated for request in provider.requests] == [True]
        assert "OUTPUT_CLAMPED" in [failure.code for failure in report.failures]
        assert charges(sent_steps(report)) == bill(provider.requests)
