"""Requests that a node makes with a provider's own SDK, against the mock provider."""

import asyncio
import json

import pytest
from langgraph.graph import START, StateGraph

from governor import Governor, GovernorError, RunStopped
from governor.replay.saved_run import SavedRun
from tests.conformance.clients.cases import CASES, Case, each
from tests.core.replay.parts import FULL, Value, one_node
from tests.support.providers.clients import is_async
from tests.support.providers.reply import Reply

pytestmark = pytest.mark.slow  # The first use of a client imports its library.

# Between them, these use every HTTP library and every kind of body.
NAMES = ("Anthropic SDK", "OpenAI SDK, Responses", "OpenAI SDK, embeddings", "ollama", "requests", "aiohttp")
DIRECT = [case for case in CASES if case.name in NAMES or case.name.startswith("boto3")]
CHAT = Case("OpenAI SDK, chat completions", "invoke")
SECRET = "sk-" + "aB3dE5fG7h" * 4


def graph_of(case, provider, prompts=(), **options):
    def node(state):
        return {"value": getattr(case.connect(provider, **options), case.mode)(*prompts).text}

    async def async_node(state):
        client = case.connect(provider, **options)
        try:
            return {"value": (await getattr(client, case.mode)(*prompts)).text}
        finally:
            await client.aclose()

    return one_node(async_node if is_async(case.mode) else node)


def run(case, graph):
    return asyncio.run(graph.ainvoke({})) if is_async(case.mode) else graph.invoke({})


def exported(gov, path):
    path.write_text(SavedRun.from_store(gov._flushed_store(), gov.report("last")).to_json(""))
    return path


@each(DIRECT)
def test_a_request_is_answered_from_the_file_and_not_sent(case, provider, gov, tmp_path):
    provider.default = Reply(
        text="Il fait beau à Nîmes.\nAnd warm.",
        gzip=not case.name.startswith("boto3"),
    )
    graph = gov.wrap(graph_of(case, provider))
    original = run(case, graph)

    replay = gov.replay(exported(gov, tmp_path / "run.json"), graph)

    assert (replay.stopped, replay.error, replay.output, replay.changes) == (None, None, original, ())
    assert (len(provider.requests), replay.unused) == (1, ())


@pytest.mark.parametrize("name", [CHAT.name, "boto3, Converse", "aiohttp", "requests"])
def test_an_error_status_is_raised_as_the_clients_own_error(name, provider, gov):
    case, provider.default = Case(name, "ainvoke" if name == "aiohttp" else "invoke"), Reply(status=400)
    graph = gov.wrap(graph_of(case, provider))
    with pytest.raises(Exception) as raised:
        run(case, graph)

    replay = gov.replay("last", graph)

    assert (replay.error.partition(":")[0], len(provider.requests)) == (raised.type.__name__, 1)


def test_a_long_body_reaches_an_aiohttp_client_whole(provider, gov):
    case, provider.default = Case("aiohttp", "ainvoke"), Reply(text="warm", extra={"note": "x" * 400_000})
    graph = gov.wrap(graph_of(case, provider))
    original = run(case, graph)

    assert gov.replay("last", graph).output == original


def test_a_stream_is_replayed_without_the_usage_that_a_budget_asked_for(provider):
    gov, case = Governor({**FULL, "budget": {"total": 1}}, store="memory://"), Case(CHAT.name, "stream")
    graph = gov.wrap(one_node(lambda state: {"value": case.connect(provider).stream().data}))
    original = graph.invoke({})

    assert all(chunk["choices"] for chunk in original["value"])
    assert gov.replay("last", graph).output == original


def test_a_request_that_a_cap_refused_is_refused_again(provider):
    gov = Governor({**FULL, "budget": {"total": 1e-9}}, store="memory://")
    graph = gov.wrap(graph_of(CHAT, provider))
    with pytest.raises(RunStopped) as stopped:
        graph.invoke({})

    assert (gov.replay("last", graph).error, provider.requests) == (f"RunStopped: {stopped.value}", [])


def test_a_changed_request_stops_the_replay_unless_models_are_live(provider, gov):
    gov.wrap(graph_of(CHAT, provider, ["Will it rain?"])).invoke({})
    changed = gov.wrap(graph_of(CHAT, provider, ["Will it snow?"]))
    streamed = gov.wrap(graph_of(Case(CHAT.name, "stream"), provider, ["Will it rain?"]))

    assert "snow" in gov.replay("last", changed).stopped
    assert "`stream` is new" in gov.replay("last", streamed).stopped
    assert len(provider.requests) == 1
    assert (gov.replay("last", changed, live="models").live, len(provider.requests)) == (("gpt-4o#1",), 2)
    with pytest.raises(GovernorError, match="Set its node"):
        gov.replay("last", changed, set={"gpt-4o#1": "No."})


@each([CHAT, Case(CHAT.name, "stream"), Case("boto3, InvokeModel", "stream")])
def test_a_secret_in_a_reply_is_not_kept_even_in_pieces(case, provider, gov, tmp_path):
    provider.default = Reply(text=f"Use {SECRET} now.")
    graph = gov.wrap(graph_of(case, provider))
    graph.invoke({})

    replay = gov.replay(path := exported(gov, tmp_path / "run.json"), graph)

    assert SECRET[3:13] not in path.read_text()
    if case.mode == "stream":
        assert not any("response" in entry for entry in json.loads(path.read_text())["calls"].values())
        assert "its result was not kept" in replay.stopped
    else:
        assert (replay.output, replay.changes, replay.redacted) == (
            {"value": "Use [redacted] now."},
            (),
            True,
        )


def test_a_request_outside_any_governed_step_is_not_sent(provider, gov):
    def ask(state):
        return {"value": CHAT.connect(provider).invoke().text}

    builder = StateGraph(Value).add_sequence([("first", gov.node(lambda state: {})), ask])
    graph = builder.add_edge(START, "first").compile()
    graph.invoke({})

    assert "outside any governed step" in gov.replay("last", graph).stopped
    assert len(provider.requests) == 1
