"""Rule state lives as long as its thread. Where it is lost all the same, the rules that read it fail closed."""

import pytest
from langchain.agents import create_agent
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from governor import Governor, PlanPaused, RunStopped, StepFailed
from governor.testing import FakeClock, ScriptedModel, call
from tests.conftest import SyncDriver
from tests.core.engine.rules.support import (
    APPROVE,
    THREAD,
    WAYS,
    Agent,
    build,
    chain,
    limits,
    make_tools,
    merged,
)
from tests.core.planning.running import dot
from tests.support.faulty_store import WRITES, Faults
from tests.support.redis import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*matches nothing:UserWarning")

YEAR = 365 * 86400
CALLS = {"look": call("look", key="a"), "pay": call("pay", amount=5), "backup": call("backup", key="a")}
SETS = {"tools": {"look": {"sets": {"seen": "true"}, "idempotent": True}}}
ASKS = merged(SETS, limits("pay", approval="has(vars.seen)"))
REQUIRES = merged(SETS, limits("pay", requires="!has(vars.seen)"))


def obedient():
    """Calls the tool that the user names."""
    return ScriptedModel(lambda seen: CALLS.get(seen[-1].text, "ok") if seen[-1].type == "human" else "ok")


def evict(it):
    store = it.gov._engine.store
    (space,) = store.spaces('["thread"')
    store.drop(space)
    return it


def on_an_empty_store(it, way, protocol):
    """The same thread, as after a flush and a restart."""
    return Agent(it.drive, way, protocol, obedient(), saver=it.graph.checkpointer)


def lose(it, way, protocol, how):
    return evict(it) if how == "evicted" else on_an_empty_store(it, way, protocol)


# How long it lives


@pytest.mark.parametrize(
    "rule",
    [{"requires": "vars.seen"}, {"requires": "results.look == 'look a'"}, {"after": ["look"]}],
    ids=str,
)
def test_it_outlives_the_telemetry(agent, rule):
    it = agent(merged(SETS, limits("pay", **rule)), obedient()).say("look")
    it.clock.advance(10 * YEAR)
    assert it.gov.runs() == []
    assert it.say("pay").answers[-1] == "pay 5"


def test_a_waiting_run_outlives_the_telemetry(agent):
    protocol = merged(limits("pay", approval=True), limits("look", max_calls=1))
    it = agent(protocol, [CALLS["look"], CALLS["pay"], CALLS["look"], "done"]).say()
    it.clock.advance(10 * YEAR)
    assert it.decide(APPROVE).answers == ["look a", "pay 5", "TOOL_CALL_INVALID"]


def test_a_waiting_plan_outlives_the_telemetry():
    clock, ran = FakeClock(), []
    gov, tools = Governor(limits("pay", approval=True), store="memory://", clock=clock), make_tools(ran)
    plan = dot(("A: look()", {"key": "a"}), ("B: pay()", {"amount": 5}), arrows="A -> B")
    with pytest.raises(PlanPaused) as paused:
        gov.execute(plan, tools)
    clock.advance(10 * YEAR)
    gov.execute(plan, tools, resume=paused.value.run_id, answer={"decisions": [APPROVE]})
    assert ran == [("look", "a"), ("pay", 5)]


def test_on_redis_it_has_no_expiry(drive, redis_server, redis_url):
    Agent(drive, "wrap", ASKS, obedient(), store=redis_url).say("look").say("pay")
    for kind in "thread", "run", "open", "waiting":
        (key,) = redis_server.admin.keys(f"governor:{{space:%5B%22{kind}%22*}}")
        assert redis_server.admin.ttl(key) == -1


def test_state_retention_counts_from_the_last_turn_and_then_fails_closed(agent):
    it = agent(merged(ASKS, {"execution": {"state_retention": "10 days"}}), obedient()).say("look")
    for _ in range(3):
        it.clock.advance(9 * 86400)
        it.say("hello")
    assert "because has(vars.seen)" in it.say("pay").asked[0]["description"]
    it.clock.advance(11 * 86400)
    assert it.gov._engine.store.spaces('["thread"') == it.gov._engine.store.spaces('["run"') == []
    assert "has lost" in it.decide(APPROVE).asked[0]["description"]
    assert it.ran == [("look", "a")]


# Lost state


@pytest.mark.parametrize("how", ["evicted", "flushed"])
@pytest.mark.parametrize("way", [*WAYS, "parts"])
def test_an_approval_is_asked_for_in_every_later_turn(drive, way, how, store_url):
    it = lose(Agent(drive, way, ASKS, obedient(), store=store_url).say("look"), way, ASKS, how).say("hello")
    for _ in range(2):
        assert "has lost" in it.say("pay").asked[0]["description"]
        assert it.decide(APPROVE).answers[-1] == "pay 5"


@pytest.mark.parametrize("how", ["evicted", "flushed"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("condition", ["!has(vars.seen)", "!has(results.look)", "size(vars) == 0"])
def test_a_precondition_refuses(drive, way, how, condition):
    protocol = merged(SETS, limits("pay", requires=condition))
    it = lose(Agent(drive, way, protocol, obedient()).say("look"), way, protocol, how).say("pay")
    assert (it.answers[-1], "has lost" in it.told) == ("TOOL_CALL_INVALID", True)


def test_what_is_set_again_is_known_again_unless_it_builds_on_what_was_lost(agent):
    counts = {"tools": {"look": {"sets": {"looks": "has(vars.looks) ? vars.looks + 1 : 1"}}}}
    protocol = merged(
        SETS, counts, limits("pay", requires="vars.seen"), limits("backup", requires="vars.looks < 2")
    )
    it = evict(agent(protocol, obedient()).say("look"))
    assert it.say("look").say("pay").say("backup").answers[1:] == ["look a", "pay 5", "TOOL_CALL_INVALID"]


def test_a_rule_that_reads_no_state_is_not_affected(agent):
    it = evict(agent(merged(SETS, limits("pay", approval="args.amount > 10")), obedient()).say("look"))
    assert it.say("pay").answers[-1] == "pay 5"


def test_it_is_noticed_in_a_history_that_was_trimmed(wrapped):
    it = wrapped(ASKS, obedient()).say("look")
    it.graph.update_state(THREAD, {"messages": [RemoveMessage(id=each.id) for each in it.messages[:-1]]})
    assert evict(it).say("pay").questions


def test_a_thread_that_may_have_been_tainted_asks(wrapped):
    it = wrapped(
        merged({"tools": {"look": {"untrusted": True}}}, limits("pay", approval="tainted")), obedient()
    )
    it.say("look").graph.update_state(
        THREAD, {"messages": [RemoveMessage(id=each.id) for each in it.messages[:-1]]}
    )
    assert "has lost" in evict(it).say("pay").asked[0]["description"]


def hand_written(gov, model, tools, saver):
    by_name = {each.name: gov.wrap(each) for each in tools}

    def work(state):
        wanted = CALLS.get(state["say"])
        return {"result": wanted and by_name[wanted["name"]].invoke(wanted["args"])}

    return gov.wrap(chain(work, state=dict, checkpointer=saver))


@pytest.mark.parametrize("how", ["evicted", "flushed"])
def test_it_is_noticed_in_a_graph_with_no_messages(drive, how):
    it = Agent(drive, hand_written, REQUIRES, []).send({"say": "look"})
    with pytest.raises(StepFailed, match="has lost"):
        lose(it, hand_written, REQUIRES, how).send({"say": "pay"})


def test_shadow_mode_only_records_it(wrapped):
    it = evict(wrapped(merged(REQUIRES, {"mode": "shadow"}), obedient()).say("look")).say("pay")
    assert (it.answers[-1], [each.shadow for each in it.report.failures]) == ("pay 5", [True])


# Threads that never had a state


def test_a_new_thread_of_the_same_name_starts_afresh(agent):
    it = evict(agent(ASKS, obedient()).say("look")).say("pay")
    it.graph.checkpointer.delete_thread("1")
    assert it.say("pay").answers == ["pay 5"]


def test_a_thread_on_which_nothing_was_set_goes_on(any_agent):
    assert any_agent(ASKS, obedient()).say("hello").say("backup").say("pay").answers[-1] == "pay 5"


def test_a_thread_that_was_seeded_goes_on(agent):
    it = agent(ASKS, obedient())
    it.graph.update_state(THREAD, {"messages": [("user", "hi"), ("ai", "hello")]}, as_node="tools")
    assert it.say("pay").answers == ["pay 5"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["look", "lo*", "[kl]oo?"])
def test_a_conversation_from_before_governor_goes_on(drive, way, name):
    rules = {"tools": {name: {"sets": {"seen": "true"}, "untrusted": True}}}
    protocol = merged(rules, limits("pay", approval="tainted || has(vars.seen)"))
    saver = InMemorySaver()
    bare = build(Governor(store="memory://"), way, obedient(), make_tools([]), saver)
    bare.invoke({"messages": [("user", "backup")]}, THREAD)
    assert Agent(drive, way, protocol, obedient(), saver=saver).say("pay").answers[-1] == "pay 5"


def test_a_thread_from_before_its_store_kept_every_state_goes_on(drive, tmp_path):
    """As the released version leaves one on which nothing was set: its runs are stored, and no state is."""
    url, saver = f"sqlite:///{tmp_path}/g.db", InMemorySaver()
    store = (
        Agent(drive, hand_written, REQUIRES, [], store=url, saver=saver)
        .send({"say": "backup"})
        .gov._engine.store
    )
    for space in '["thread","default","1"]', "task rules":
        assert store.get_all(space)
        store.drop(space)
    it = Agent(drive, hand_written, REQUIRES, [], store=url, saver=saver)
    assert it.send({"say": "pay"}).output["result"] == "pay 5"


def test_a_thread_that_paused_before_its_first_governed_step_goes_on(drive):
    def way(gov, model, tools, saver):
        pay = gov.wrap(tools[2])
        nodes = ("prepare", lambda state: {}), ("ask", lambda state: {"answer": interrupt("sure?")})
        work = "work", lambda state: {"result": pay.invoke({"amount": 5})}
        return chain(*nodes, work, state=dict, checkpointer=saver)

    it = Agent(drive, way, REQUIRES, []).send({}).send(Command(resume="yes"))
    assert it.output["result"] == "pay 5"


# Rules that are newer than their thread

TAINTS = merged({"tools": {"look": {"untrusted": True}}}, limits("pay", approval="tainted"))
READS = limits("pay", approval="has(results.look)")
OTHER_STATE = {"tools": {"backup": {"sets": {"saved": "true"}}}}
NEW_RULES = pytest.mark.parametrize("new", [ASKS, TAINTS, READS], ids=["sets", "untrusted", "results"])
OLD_RULES = pytest.mark.parametrize("old", [{}, OTHER_STATE], ids=["no state", "other state"])


@pytest.fixture
def deploy(drive, tmp_path):
    """Starts an agent on the store and the checkpointer that the last one had."""
    shared = {"store": f"sqlite:///{tmp_path}/g.db", "saver": InMemorySaver()}
    return lambda way, protocol, **behaviours: Agent(drive, way, protocol, obedient(), **shared, **behaviours)


def trim(it):
    it.graph.update_state(THREAD, {"messages": [RemoveMessage(id=each.id) for each in it.messages[:-1]]})
    return it.say("hello")


@NEW_RULES
@OLD_RULES
@pytest.mark.parametrize("way", ["wrap", "middleware", "nested"])
def test_a_new_rule_holds_for_a_step_of_an_earlier_turn(deploy, way, old, new):
    trim(deploy(way, old).say("look"))
    it = deploy(way, merged(old, new)).say("hello")
    for _ in range(2):
        reason = "an earlier result of look" if new is TAINTS else "no rule recorded"
        assert reason in it.say("pay").asked[0]["description"]
        it.decide(APPROVE)


@NEW_RULES
@OLD_RULES
@pytest.mark.parametrize("way", ["wrap", "middleware"])
def test_it_leaves_a_thread_that_never_took_that_step(deploy, way, old, new):
    deploy(way, old).say("backup")
    assert deploy(way, merged(old, new)).say("pay").answers[-1] == "pay 5"


@OLD_RULES
@pytest.mark.parametrize("condition", ["!tainted", "!has(vars.seen)", "!has(results.look)"])
def test_it_fails_closed_where_the_history_cannot_show_the_step(deploy, old, condition):
    deploy(hand_written, old).send({"say": "look"})
    new = merged(old, SETS, {"tools": {"look": {"untrusted": True}}}, limits("pay", requires=condition))
    with pytest.raises(StepFailed, match="no rule recorded"):
        deploy(hand_written, new).send({"say": "pay"})


def test_it_finds_the_step_in_a_subagents_own_messages(tmp_path):
    def way(gov, model, tools, saver):
        inner = create_agent(model, tools)

        def delegate(state):
            return {
                "messages": [("ai", inner.invoke({"messages": state["messages"][-1:]})["messages"][-1].text)]
            }

        return gov.wrap(chain(delegate, checkpointer=saver))

    with SqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as saver:
        shared = {"store": f"sqlite:///{tmp_path}/g.db", "saver": saver}
        Agent(SyncDriver(), way, {}, obedient(), **shared).say("look")
        it = Agent(SyncDriver(), way, TAINTS, obedient(), **shared).say("pay")
    assert "an earlier result of look" in it.asked[0]["description"]


def test_an_error_of_a_tool_that_is_untrusted_since_taints(deploy):
    trim(deploy("wrap", limits("look", ensures="text == 'never'")).say("look"))
    assert deploy("wrap", TAINTS).say("pay").questions


def test_a_call_that_was_refused_does_not(deploy):
    trim(deploy("wrap", limits("look", requires="false")).say("look"))
    assert not deploy("wrap", TAINTS).say("pay").questions


def test_it_holds_when_an_exception_to_a_glob_is_removed(deploy):
    new = merged({"tools": {"*": {"untrusted": True}}}, limits("pay", approval="tainted"))
    trim(deploy("wrap", merged(new, {"tools": {"look": {"untrusted": False}}})).say("look"))
    assert deploy("wrap", new).say("pay").questions


def test_it_holds_for_a_run_that_was_waiting_when_the_rule_came(deploy):
    def way(gov, model, tools, saver):
        look, _, pay, _ = gov.wrap(tools)
        nodes = ("read", lambda state: {"page": look.invoke({"key": "a"})}), ("ask", lambda _: interrupt("?"))
        return chain(*nodes, ("work", lambda _: pay.invoke({"amount": 5})), state=dict, checkpointer=saver)

    deploy(way, {}).send({})
    assert deploy(way, TAINTS).send(Command(resume={"go": True})).questions


def test_what_was_recorded_stays_known_and_the_rest_is_known_once_it_is_set(deploy):
    deploy("wrap", OTHER_STATE).say("look").say("backup")
    rules = limits("pay", requires="vars.seen"), limits("backup", requires="vars.saved && !has(vars.other)")
    it = deploy("wrap", merged(OTHER_STATE, SETS, *rules)).say("backup").say("pay").say("look").say("pay")
    assert it.answers[2:] == ["backup a", "TOOL_CALL_INVALID", "look a", "pay 5"]


def test_a_variable_is_unknown_if_a_step_that_now_sets_it_has_run(deploy):
    old = merged({"tools": {"backup": {"sets": {"seen": "false"}}}}, limits("pay", approval="vars.seen"))
    deploy("wrap", old).say("backup").say("look")
    assert deploy("wrap", merged(old, SETS)).say("pay").questions


def test_it_fails_closed_on_a_thread_with_no_checkpointer(deploy):
    def way(gov, model, tools, saver):
        return build(gov, "wrap", model, tools, None)

    deploy(way, OTHER_STATE).say("look")
    assert deploy(way, merged(OTHER_STATE, REQUIRES)).say("pay").ran == []


# A store that refuses writes


def test_a_step_whose_state_could_not_be_kept_is_refused(agent):
    it = agent(ASKS, obedient())
    with Faults(it.gov).refusing(WRITES), pytest.raises(RunStopped, match="STORE_UNAVAILABLE"):
        it.say("look")
    assert it.ran == []


@pytest.mark.parametrize("worker", ["same", "other"])
def test_state_that_the_store_refused_is_stored_when_it_recovers(drive, worker, tmp_path):
    url, saver = f"sqlite:///{tmp_path}/g.db", InMemorySaver()
    it = Agent(drive, "wrap", ASKS, obedient(), store=url, saver=saver, look=lambda _: faults.refuse(WRITES))
    faults = Faults(it.gov)
    it.say("look")
    faults.recover()
    if worker == "other":
        wait_until(lambda: '["var","seen"]' in faults.store.get_all('["thread","default","1"]'), "the state")
        it = Agent(drive, "wrap", ASKS, obedient(), store=url, saver=saver)
    assert "because has(vars.seen)" in it.say("pay").asked[0]["description"]
