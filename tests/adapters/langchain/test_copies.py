"""What is wrapped can be copied and pickled wherever the original can, and the copy is still governed."""

import copy
import io
import os
import pickle
import pkgutil
import subprocess
import sys
import textwrap
import threading
import warnings
from decimal import Decimal
from pathlib import Path

import cloudpickle
import pytest
from langchain.agents import create_agent
from langchain_classic.agents import AgentExecutor, create_tool_calling_agent
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel

from governor import Governor, RunStopped, StepFailed
from governor.testing import FakeClock, ScriptedModel, call
from tests.adapters.langchain.search_tool import Search
from tests.support.paths import ROOT
from tests.support.redis import RedisServer
from tests.support.warned import user_warnings

pytestmark = pytest.mark.filterwarnings("ignore:.*matches nothing")
HELLO = {"messages": [("user", "Hello")]}
PRICES = {"tool": {"search": {"cost_per_call": 0.01}, "Docs": {"cost_per_call": 0.01}}}
FREE = {"scripted": {"input": 0, "output": 0}}
SHARED = {"budget": {"allocations": PRICES, "prices": FREE, "shared": [{"total": 0.025}]}}
SENTINELS = {
    id(value): (f"{name}:{key}", value)
    for name, module in list(sys.modules.items())
    if name.startswith("langgraph.")
    for key, value in vars(module).items()
    if type(value) is object
}
"""A copy of a bare graph does not run unless these keep their identity."""


class GraphPickler(cloudpickle.Pickler):
    def reducer_override(self, thing):
        if id(thing) in SENTINELS:
            return pkgutil.resolve_name, SENTINELS[id(thing)][:1]
        return super().reducer_override(thing)


def dumps(thing):
    GraphPickler(file := io.BytesIO()).dump(thing)
    return file.getvalue()


CLONES = {
    "copy": copy.copy,
    "deepcopy": lambda thing: copy.deepcopy(thing, {key: each[1] for key, each in SENTINELS.items()}),
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "cloudpickle": lambda thing: pickle.loads(dumps(thing)),
}


class SelfCopying(Search):
    def __deepcopy__(self, memo=None):
        return SelfCopying()

    def __reduce__(self):
        return SelfCopying, ()


class Docs(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return []


class Answer(BaseModel):
    text: str


def model():
    return ScriptedModel([call("search"), "Done."], repeat=True)


def executor():
    prompt = ChatPromptTemplate([("user", "{input}"), ("placeholder", "{agent_scratchpad}")])
    return AgentExecutor(agent=create_tool_calling_agent(model(), [Search()], prompt), tools=[Search()])


def graph_of(node):
    return StateGraph(dict).add_node("work", node).add_edge(START, "work").compile()


THINGS = {
    "model": (lambda: FakeListChatModel(responses=["a"]), "hi"),
    "chain": (lambda: ChatPromptTemplate(["{x}"]) | ScriptedModel(["a"]) | StrOutputParser(), {"x": 1}),
    "bound model": (lambda: model().bind_tools([Search()]).with_retry(), "hi"),
    "structured": (lambda: ScriptedModel([call("Answer", text="a")]).with_structured_output(Answer), "hi"),
    "tool": (Search, {}),
    "function tool": (lambda: StructuredTool.from_function(lambda: "a", name="search", description="."), {}),
    "tool that copies itself": (SelfCopying, {}),
    "tool node": (lambda: graph_of(ToolNode([Search()])), {"messages": [model().invoke("hi")]}),
    "retriever": (Docs, "hi"),
    "agent": (lambda: create_agent(model(), [Search()]), HELLO),
    "executor": (executor, {"input": "hi"}),
}


def steps_of(gov, runnable, input):
    with gov.run() as run:
        runnable.invoke(input)
    return [(step.id, step.kind, step.upstream, step.cost.usd) for step in run.report.steps]


@pytest.mark.parametrize("how", CLONES)
@pytest.mark.parametrize("name", THINGS)
def test_a_copy_takes_the_same_steps(name, how):
    (make, input), clone = THINGS[name], CLONES[how]
    gov = Governor({"budget": {"allocations": PRICES}}, store="memory://")
    try:
        clone(make())
    except (pickle.PicklingError, AttributeError, TypeError):
        assert how == "pickle"
        return
    copied = clone(clone(wrapped := gov.wrap(make())))
    assert type(copied) is type(wrapped)
    assert steps_of(gov, copied, input) == steps_of(gov, gov.wrap(make()), input) != []


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_has_its_own_state_and_the_same_contracts(how):
    gov = Governor(store="memory://")
    original = gov.wrap(FakeListChatModel(responses=["a", "b"]))
    CLONES[how](original).invoke("hi")
    assert original.invoke("hi").text == "a"
    tool = gov.tool(Search(), input={"type": "object"}, output=int)
    first, second = CLONES[how](tool), CLONES[how](tool)
    assert type(first) is type(second)
    with pytest.raises(StepFailed, match="output contract"):
        first.invoke({})


def test_a_callback_that_cannot_be_pickled_is_named():
    lock = threading.Lock()
    for name in ("labels", "approver"):
        gov = Governor(store="memory://", **{name: lambda _: lock})
        with pytest.raises(pickle.PicklingError, match=rf"Governor\({name}=.*top level of a module"):
            pickle.dumps(gov.wrap(Search()))
        assert copy.deepcopy(gov) is gov
    gov = Governor(store="memory://", clock=FakeClock())
    gov.on("threshold", lambda _: lock)
    gov.check_tools([Search()], probes={"search": lambda: True})
    with pytest.warns(UserWarning) as caught:
        pickle.dumps(gov.wrap(Search()))
    for part, warning in zip(
        ["gov.on callback", "its clock", "check_tools"], user_warnings(caught), strict=True
    ):
        assert part in str(warning.message)


# In another process


def elsewhere(thing, code, **env):
    """Runs `code` with `load()`, which unpickles `thing`. Returns its lines, and its warnings and errors."""
    Path("thing.pickle").write_bytes(dumps(thing))
    Path("worker").mkdir(exist_ok=True)
    start = (
        "import pickle, pathlib\nload = lambda: pickle.loads(pathlib.Path('../thing.pickle').read_bytes())\n"
    )
    path = os.pathsep.join([str(ROOT), str(ROOT / "adapters"), str(Path.cwd())])
    done = subprocess.run(
        [sys.executable, "-c", start + textwrap.dedent(code)],
        cwd="worker",
        env={**os.environ, "PYTHONPATH": path, **env},
        capture_output=True,
        text=True,
    )
    return done.stdout.splitlines(), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("store", ["default", "redis"])
def test_another_process_draws_on_the_same_shared_cap(store, request):
    url = request.getfixturevalue("redis_url") if store == "redis" else None
    gov = Governor(SHARED, store=url, labels=lambda config: {"team": "a"})
    agent = gov.wrap(create_agent(model(), [Search()]))
    gov.on("run_stopped", lambda event: print("stopped", len(gov.runs(labels={"team": "a"})) > 1))
    agent.invoke(HELLO)
    lines, errors = elsewhere(
        agent, f"print(load().invoke({HELLO})['messages'][-1].text); load().invoke({HELLO})"
    )
    assert lines == ["Done.", "stopped True"]
    assert "RunStopped" in errors
    assert "Warning" not in errors
    assert (gov.balances()[0].spent, len(gov.runs(labels={"team": "a"}))) == (Decimal("0.02"), 3)
    with pytest.raises(RunStopped):
        agent.invoke(HELLO)


@pytest.mark.slow
def test_decorators_middleware_approvers_and_fallbacks_are_carried_over():
    def falls_back(action, target):
        return {"on_failure": [{"code": "EXECUTION_ERROR", "fallback_action": action, "target": target}]}

    tools = {"flaky": falls_back("use_tool", "search"), "pay": {"constraints": {"approval": True}}}
    gov = Governor({"tools": tools, "llm": falls_back("use_model", "spare")}, approver=lambda request: True)
    gov.wrap([Search()])
    gov.wrap(ScriptedModel(["from the spare"], model="spare"))

    @gov.tool
    def flaky() -> str:
        raise ValueError

    @gov.function
    def pay(amount: int) -> str:
        return "paid"

    @gov.node
    def work(state):
        return {"all": [flaky.invoke({}), pay(1), broken.invoke("hi").text]}

    broken = gov.wrap(ScriptedModel([ValueError()]))
    parts = graph_of(work), create_agent(model(), [Search()], middleware=[gov.middleware()])
    lines, errors = elsewhere(
        parts, f"graph, agent = load(); print(graph.invoke({{}})); agent.invoke({HELLO})"
    )
    assert (lines, errors) == (["{'all': ['found', 'paid', 'from the spare']}"], "")
    assert [step.kind for step in gov.report("last").steps] == ["model", "tool", "model"]


@pytest.mark.slow
def test_many_copies_share_one_governor():
    gov = Governor({"budget": {"allocations": PRICES, "shared": [{"total": 9}]}})
    code = """
        import gc, psutil, threading
        def usage():
            gov, tool = load()
            tool.invoke({})
            names = [thread.name for thread in threading.enumerate()]
            return len(names) - len(set(names)), psutil.Process().num_fds(), len(gov._runtime.adapter_cache), id(gov)
        seen = [(usage(), gc.collect(0))[0] for _ in range(100)]
        print(max(each[0] for each in seen) <= 1, seen[-1][1] - seen[5][1] <= 4, len({each[2:] for each in seen}))
    """
    assert elsewhere((gov, gov.tool(Search(), output={"type": "string"})), code) == (["True True 1"], "")
    assert gov.balances()[0].spent == 1


@pytest.mark.slow
def test_so_do_copies_of_equal_governors():
    def labelled(team):
        return Governor(SHARED, labels=lambda config: {"team": team})

    govs = [*(Governor(SHARED) for _ in range(3)), Governor({}), labelled("a"), labelled("b")]
    assert elsewhere(govs, "govs = load(); print([govs.index(gov) for gov in govs])") == (
        ["[0, 0, 0, 3, 4, 5]"],
        "",
    )


@pytest.mark.slow
def test_a_module_that_makes_its_governor_again_does_not_pay_twice(monkeypatch, tmp_path):
    source = f"""
        from governor import Governor
        from {Search.__module__} import Search
        gov = Governor({SHARED}, store="sqlite:///{tmp_path}/shared.db")
        search = gov.wrap(Search())
        def work(query):
            return search.invoke(query)
    """
    Path("shop_app.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    app = __import__("shop_app")
    assert elsewhere(app.gov.wrap(RunnableLambda(app.work)), "print(load().invoke({}))") == (["found"], "")
    assert app.gov.balances()[0].spent == Decimal("0.01")
    del sys.modules["shop_app"]


@pytest.mark.slow
def test_a_store_that_is_out_of_reach_is_reported():
    tools = [
        Governor(SHARED, store="memory://").wrap(Search()),
        Governor({}, store="memory://").wrap(Search()),
        Governor(SHARED, store="sqlite:///gone.db").wrap(Search()),
    ]
    pickles = list(map(pickle.dumps, tools))
    Path("gone.db").unlink()
    code = """
        import os, warnings
        def attempt(data):
            try:
                with warnings.catch_warnings(record=True) as caught:
                    pickle.loads(data).invoke({})
                print("warning:", caught[0].message)
            except pickle.UnpicklingError as error:
                print("error:", error)
        for data in load():
            attempt(data)
        os.environ["GOVERNOR_STORE"] = "sqlite:///../other.db"
        attempt(load()[2])
    """
    expected = [
        ("error", "another process's memory, so the copy could not share"),
        ("warning", "a store of its own"),
        ("error", "gone.db, does not exist here"),
        ("warning", "the one in GOVERNOR_STORE"),
    ]
    for line, (kind, text) in zip(elsewhere(pickles, code)[0], expected, strict=True):
        assert line.startswith(kind)
        assert text in line
    assert Governor(SHARED, store="sqlite:///other.db").balances()[0].spent == Decimal("0.01")


@pytest.mark.slow
@pytest.mark.usefixtures("redis_server")
def test_a_pickle_holds_no_password_and_no_client(monkeypatch):
    with RedisServer() as server:
        server.admin.config_set("requirepass", "s3cret")
        url = server.url.replace("//", "//:s3cret@")
        stores = [url, f"{server.url}?password=s3cret", server.client(password="s3cret")]
        govs = [
            Governor({"budget": {"allocations": PRICES, "shared": [{"total": 1}]}}, store=s) for s in stores
        ]
        with pytest.warns(UserWarning, match="password or client.*GOVERNOR_STORE"):
            pickles = [pickle.dumps(gov.wrap(Search())) for gov in govs]
        assert not any(b"s3cret" in each for each in pickles)
        code = f"""
            import os
            try:
                pickle.loads(load()[0])
            except pickle.UnpicklingError as error:
                print("set GOVERNOR_STORE" in str(error))
            os.environ["GOVERNOR_STORE"] = {url.removesuffix("/0")!r}
            print([pickle.loads(data).invoke({{}}) for data in load()])
        """
        assert elsewhere(pickles, code) == (["True", str(["found"] * 3)], "")
        assert govs[0].balances()[0].spent == Decimal("0.03")
        monkeypatch.setenv("GOVERNOR_STORE", url)
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert b"s3cret" not in pickle.dumps(Governor().wrap(Search()))
        for gov in govs:
            gov.close()


@pytest.mark.slow
def test_a_watched_protocol_is_read_again_or_else_kept():
    def watching(name):
        Path(name).write_text("tools: {search: {constraints: {requires: 'false'}}}")
        with Governor(name, watch=True) as gov:
            return pickle.dumps(gov.wrap(Search()))

    pickles = [watching("changed.yaml"), watching("removed.yaml")]
    Path("changed.yaml").write_text("mode: enforce")
    Path("removed.yaml").unlink()
    lines, errors = elsewhere(pickles, "for data in load(): print(pickle.loads(data).invoke({}))")
    assert lines == ["found"]
    assert "removed.yaml, which does not exist here" in errors
    assert "requires `false`" in errors
