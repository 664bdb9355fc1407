import gc
import hashlib
import weakref
from typing import Any, TypedDict

import numpy
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, convert_to_openai_messages
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from governor import Governor
from governor.budget import estimates
from governor.testing import ScriptedModel, call
from governor.util import history_cache, text_index
from governor.util.hashing import HashChain, HashChains
from governor.util.large_texts import LARGE_CHARACTERS
from governor.util.serialization import map_children, to_payload
from governor.util.sized_cache import SizedCache
from governor.util.text_index import MAX_SCANS, TextIndex
from governor_langchain.messages import as_data

LONG = 'a "long"\nline é ' * (LARGE_CHARACTERS // 10)
MESSAGES = [
    *({"content": text} for text in (LONG, LONG + "b", LONG + "\ud800", "c")),
    {"content": [{"text": LONG}, float("inf")]},
]


@pytest.fixture(autouse=True)
def empty_caches():
    history_cache._segments.clear()
    text_index._numbers_by_text.clear()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abc"), max_size=5), max_size=12))
def test_a_conversations_hash_does_not_depend_on_what_was_seen_before(conversations):
    chains = HashChains(watch_edits=True)
    for messages in conversations:
        chain = chains.update(messages, lambda message: message)
        assert (chain.payload.hash, chain.payload.size) == (
            to_payload(messages).hash,
            to_payload(messages).size,
        )


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.lists(st.sampled_from(MESSAGES), max_size=4)), max_size=8))
def test_nor_on_what_other_runs_have_seen(turns):
    exact, usual = HashChains(exact=True), HashChains()
    for is_new_run, messages in turns:
        exact, usual = (HashChains(exact=True), HashChains()) if is_new_run else (exact, usual)
        found, whole = exact.update(messages, dict).payload, to_payload(messages)
        assert (found.hash, found.size) == (whole.hash, whole.size)
        found = usual.update(messages, dict).payload
        assert (found.hash, found.size) == (to_payload(with_hashed_texts(messages)).hash, whole.size)


def with_hashed_texts(value):
    if isinstance(value, str):
        return to_payload(value).hash if len(value) >= LARGE_CHARACTERS else value
    return map_children(value, with_hashed_texts)


def history():
    return [
        kind(f"{n} {kind.__name__} " + "word " * 100) for n in range(40) for kind in (HumanMessage, AIMessage)
    ]


@pytest.fixture
def counted(monkeypatch):
    """The size of each text whose tokens are counted."""
    sizes, count = [], estimates.conservative_tokens
    monkeypatch.setattr(estimates, "conservative_tokens", lambda text: sizes.append(len(text)) or count(text))
    return sizes


@pytest.mark.parametrize("passed_as", ["objects", "dicts", "checkpoint"])
def test_a_history_that_is_passed_again_is_read_only_for_what_is_new(passed_as, counted):
    gov, model = Governor(store="memory://"), ScriptedModel(["Yes."], repeat=True)
    saver = InMemorySaver() if passed_as == "checkpoint" else None
    agent, config = (
        gov.wrap(create_agent(model, [], checkpointer=saver)),
        {"configurable": {"thread_id": "t"}},
    )
    messages = agent.invoke({"messages": [*history(), "First?"]}, config)["messages"]
    assert sum(counted) > 40_000
    counted.clear()

    again = {"objects": messages, "dicts": convert_to_openai_messages(messages), "checkpoint": []}[passed_as]
    agent.invoke({"messages": [*again, "Second?"]}, config)

    assert 0 < sum(counted) < 200
    (step,) = (each for each in gov.report("last").steps if each.kind == "model")
    assert step.input_hash == to_payload(list(map(as_data, model.requests[-1].messages))).hash


@pytest.mark.parametrize("edit", ["content", "argument"])
def test_an_edit_in_place_between_runs_is_noticed(edit):
    gov, model, messages = Governor(store="memory://"), ScriptedModel(["Yes."], repeat=True), history()
    messages[41].tool_calls.append({"name": "f", "args": {"n": 1}, "id": "c"})
    gov.wrap(model).invoke(messages)
    (before,) = gov.report("last").steps
    if edit == "content":
        messages[41].content = messages[41].content.upper()
    else:
        messages[41].tool_calls[0]["args"]["n"] = True  # which equals 1
    gov.wrap(model).invoke(messages)

    (after,) = gov.report("last").steps
    assert before.input_hash != after.input_hash == to_payload(list(map(as_data, messages))).hash


@pytest.mark.parametrize(
    "result", ["line\n" * 20_000, {"rows": [[n, None, 0.5] for n in range(9000)]}], ids=type
)
def test_a_large_result_is_serialised_once(result, monkeypatch):
    written, dumps = [], orjson.dumps

    def count(value):
        if isinstance(value, list | dict):
            items = value.values() if isinstance(value, dict) else value
            return len(value) > 5000 or sum(map(count, items))
        return isinstance(value, str) and len(value) > 50_000

    def counting(value, default=None, flags=None, option=None):
        if flags is not None:  # The analysis, on its own thread, passes a keyword.
            written.append(count(value))
        return dumps(value, default, flags or option)

    monkeypatch.setattr(orjson, "dumps", counting)
    gov, fetch = Governor(store="memory://"), tool("fetch", description="Fetch.")(lambda: result)
    other = tool("other", description="Do.")(lambda: "short")
    model = ScriptedModel([call("fetch"), *[call("other")] * 3, "Done."])
    gov.wrap(create_agent(model, [fetch, other])).invoke({"messages": ["Go."]})

    # LangChain turns data into a text, which is a second value.
    assert sum(written) == (1 if isinstance(result, str) else 2)


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("result", [LONG, {"text": LONG}, [{"type": "text", "text": LONG}]], ids=type)
def test_the_records_around_a_large_result_have_the_sizes_and_previews_of_a_full_capture(result, system):
    def records(capture):
        gov = Governor({"telemetry": {"capture": capture}}, store="memory://")
        fetch = tool("fetch", description="Fetch.")(lambda: result)
        model = ScriptedModel([call("fetch"), call("fetch"), call("fetch"), "Done."])
        gov.wrap(create_agent(model, [fetch], system_prompt=system)).invoke({"messages": ["Go."]})
        return gov.report("last").steps, model.requests[-1].messages

    (usual, prompt), (full, _) = records("preview"), records("full")

    def facts(step):
        sizes = step.input_size, step.output_size, step.metered.get("bound")
        return step.id, sizes, step.input[:200], step.output[:200]

    assert list(map(facts, usual)) == list(map(facts, full))
    assert len(full[-1].input) > len(LONG)
    sent = list(map(as_data, prompt))
    assert to_payload(with_hashed_texts(sent)).hash in {step.input_hash for step in usual}
    assert to_payload(sent).hash in {step.input_hash for step in full}
    assert [s.output_hash for s in usual if s.kind != "node"] == [
        s.output_hash for s in full if s.kind != "node"
    ]


def test_a_large_text_is_hashed_once(monkeypatch):
    sizes, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda data=b"": sizes.append(len(data)) or sha256(data))
    gov, fetch = Governor(store="memory://"), tool("fetch", description="Fetch.")(lambda: LONG)
    agent = create_agent(ScriptedModel([call("fetch"), "Done."]), [fetch], system_prompt="Be brief.")
    gov.wrap(agent).invoke({"messages": ["Go."]})

    assert gov.report("last").steps[-1].input_size > len(LONG)
    assert sum(size > LARGE_CHARACTERS for size in sizes) == 1
    assert history_cache._segments.size == 0  # A conversation that had the text itself would be there.


def test_a_cache_key_covers_a_large_text_as_the_first_release_did():
    rule = {"on_failure": [{"code": "EXECUTION_ERROR", "fallback_action": "use_cached_if_available"}]}
    gov = Governor({"nodes": {"model": rule}}, store="memory://")
    gov.wrap(create_agent(ScriptedModel(["Done."]))).invoke({"messages": [LONG]})

    whole = to_payload([{"role": "human", "content": LONG}]).hash
    assert gov.report("last").steps[0].input_hash == to_payload({"messages": whole}).hash


def test_a_system_prompt_beside_no_messages_leaves_the_hash_as_it_is(monkeypatch):
    monkeypatch.setattr(HashChain, "payload", to_payload([]))  # One whose hash nobody has read yet.
    options = {"provider": "", "model": "m", "extras": None, "transient_bytes": 0}
    prompt = estimates.PromptEstimator().measure([], dict, lambda message: ((), 0), **options)
    prompt.record_system_prompt("Be brief.")
    assert b"Be brief." in prompt.payload.data and prompt.payload.hash == to_payload([]).hash


def test_a_run_that_has_ended_keeps_no_message_alive():
    gov, messages = Governor(store="memory://"), history()
    model = ScriptedModel(["Yes."])
    with gov.run() as run:
        gov.wrap(model).invoke(messages)
    first = weakref.ref(messages[0])
    messages.clear(), model.requests.clear(), gov.report(run.id), gc.collect()
    assert first() is None


def test_a_cache_keeps_the_latest_that_fit():
    cache = SizedCache(10)
    cache.put("a", 1, 4), cache.put("b", 2, 4), cache.get("a"), cache.put("c", 3, 4), cache.put("huge", 4, 11)
    assert ([cache.get(key) for key in ("a", "b", "c", "huge")], cache.size) == ([1, None, 3, None], 8)


@pytest.mark.parametrize("value", [0, 7, 1234, 1234.5, 10**40 + 123, 99, "ab", "A-1", "b c", "zz"])
def test_scanning_finds_what_the_index_does(value):
    index = TextIndex()
    for source, text in enumerate(
        ["abc 1,234.50", "ab a-12 007", "\u0669\u0669 b c", f"a-1 1234 {10**40 + 123}"]
    ):
        index.add(str(source), text)
    assert len({index.find(value) for _ in range(MAX_SCANS + 2)}) == 1


def record_of(value, protocol=None):
    class State(TypedDict):
        v: Any

    gov = Governor(protocol, store="memory://")
    graph = StateGraph(State).add_node("n", lambda state: {}).add_edge(START, "n")
    gov.wrap(graph.compile()).invoke({"v": value})
    return gov.report("last").steps[0]


class Frame:
    shape = 3, 2

    def __array__(self):
        raise AssertionError("it was read")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (numpy.zeros((300, 200), "uint8"), '"<ndarray 300x200>"'),
        ([{"image": bytes(60_000)}], '[{"image":"<bytes 60000>"}]'),
        (Frame(), '"<Frame 3x2>"'),
    ],
    ids=["array", "bytes", "frame"],
)
def test_bulk_data_is_recorded_by_type_and_size(value, text):
    step = record_of(value)
    assert (step.input, step.marks) == (f'{{"v":{text}}}', ("opaque_input",))
    assert isinstance(value, Frame) or step.input_size > 60_000


def test_a_cycle_is_found_before_anything_is_written(monkeypatch):
    value = {"rows": [{"n": n} for n in range(10)]}
    value["self"] = value
    monkeypatch.setattr(orjson, "dumps", lambda *args, **kwargs: pytest.exit("it was written"))
    assert to_payload(value, exact=False).data is None


def test_one_nan_in_a_large_table_is_not_recorded_as_null():
    rows = [{"n": float("nan") if n == 4321 else n} for n in range(50_000)]
    assert b"null" not in to_payload(rows, exact=False).data


def test_a_shared_value_is_no_cycle():
    row = {"a": [0.5]}
    assert to_payload([row, [row, row]], exact=False).data == b'[{"a":[0.5]},[{"a":[0.5]},{"a":[0.5]}]]'


@pytest.mark.parametrize(
    "make", [lambda n: numpy.full(5000, n), lambda n: bytes([n]) * 5000], ids=["array", "bytes"]
)
def test_a_rule_tells_apart_values_of_one_type_and_size(make):
    fallback = {"code": "EXECUTION_ERROR", "fallback_action": "use_cached_if_available"}
    gov = Governor(
        {"tools": {"first": {"on_failure": [fallback], "cache": {"scope": "task"}}}}, store="memory://"
    )
    answers = ["one"]

    @gov.tool
    def first(data: Any) -> str:
        """Read it."""
        return answers.pop()

    assert first.invoke({"data": make(1)}) == "one"
    assert "one" in str(first.invoke({"data": make(1)}))
    with pytest.raises(Exception, match="pop from empty"):
        first.invoke({"data": make(2)})
