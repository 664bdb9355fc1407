"""What holds in every run, whatever the protocol, the model, the tools and the people do."""

import asyncio
import itertools
import os
from collections import Counter

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from governor import GovernorError
from governor.testing import ScriptedModel, call
from tests.conftest import AsyncDriver, SyncDriver
from tests.core.engine.rules.support import (
    ALL_WAYS,
    APPROVE,
    DOWN,
    REJECT,
    Agent,
    assert_valid,
    edit,
    respond,
)

EXAMPLES = int(os.environ.get("GOVERNOR_TEST_EXAMPLES", "100"))
CODES = ("NETWORK_ERROR", "TIMEOUT", "EXECUTION_ERROR")
TOOLS = ("look", "pay")


def some(**optional):
    """Each key is there about half the time."""
    drawn = st.fixed_dictionaries({key: st.none() | values for key, values in optional.items()})
    return drawn.map(lambda entry: {key: value for key, value in entry.items() if value is not None})


def actions(key, *names):
    """No action here lets a person lift a limit or repeat a call, which they are free to do."""
    more = {
        "call_tool": {"target": "escalate", "args": {"reason": "failure.code"}},
        "use_tool": {"target": "backup", "args": {"key": "'spare'"}},
        "use_value": {"target": "nothing"},
    }
    common = ("retry_or_degrade", "continue_with_log", "stop_and_report", "finish", "call_tool", "use_value")
    return st.sampled_from([{key: name, **more.get(name, {})} for name in (*common, *names)])


def handling(code, action, retry):
    return {"code": code, **action, **({"retry_policy": {"max_attempts": 2}} if retry else {})}


FOR_TOOLS = ("use_tool", "use_cached_if_available", "pause_and_continue", "mark_unreachable_and_continue")
COUNT = st.integers(1, 4)
CONSTRAINTS = some(
    max_calls=COUNT,
    max_repeats=COUNT,
    approval=st.just(True),
    ensures=st.sampled_from(["text != 'bad'", "true"]),
    after=st.sampled_from([[], [], ["look"]]),
)
# Under a glob, so that only an idempotent tool may be retried. Every fault has an entry, so none is raised.
ON_FAILURE = st.tuples(
    *(
        st.builds(handling, st.just(code), actions("fallback_action", *FOR_TOOLS), st.booleans())
        for code in CODES
    )
)
DEFINITIONS = st.lists(
    st.builds(
        handling,
        st.sampled_from(["TOOL_CALL_INVALID", "OUTPUT_INVALID", "APPROVAL_DENIED", "BUDGET_EXCEEDED_TOOL"]),
        actions("action"),
        st.just(False),
    ),
    unique_by=lambda definition: definition["code"],
)


@st.composite
def protocols(draw):
    tools = {name: {"constraints": draw(CONSTRAINTS)} for name in TOOLS}
    tools["look"]["idempotent"] = True
    tools["*"] = {"on_failure": list(draw(ON_FAILURE))}
    tools["escalate"] = draw(some(enters=st.just("OVER"), constraints=some(approval=st.just(True))))
    tools["backup"] = {"constraints": draw(some(approval=st.just(True)))}
    costs = {"tool": {"*": {"cost_per_call": 1}}}
    budget = draw(some(total=st.integers(2, 8), max_tokens=st.integers(900, 1500)))
    return {
        "execution": draw(some(max_steps=COUNT, max_refusals=COUNT)),
        "budget": {**budget, "allocations": costs, "prices": {"scripted": {"input": 1, "output": 1}}},
        "llm": {"on_failure": [handling(CODES[0], draw(actions("fallback_action")), draw(st.booleans()))]},
        "tools": tools,
        "failure_states": {
            "definitions": draw(DEFINITIONS),
            "transitions": [{"on": draw(st.sampled_from(CODES)), "to": "DEGRADED"}],
            "states": {"DEGRADED": draw(some(allow_tools=st.just(["look"]))), "OVER": {"final": True}},
        },
    }


KINDS = st.sampled_from(["pay", "pay", "pay", "look", "look", "bad arguments", "unknown tool"])
TURNS = st.lists(
    st.lists(KINDS, min_size=1, max_size=4) | st.lists(KINDS, min_size=1, max_size=2) | st.just(DOWN),
    min_size=1,
    max_size=5,
)
OUTCOMES = st.lists(st.sampled_from(["good", "good", "bad", DOWN, TimeoutError(), ValueError()]), min_size=1)
DECISIONS = st.lists(st.sampled_from(["approve", "approve", "edit", "reject", "respond"]), min_size=1)


def script(turns, reuse_ids):
    """Each payment has an amount of its own, so that one made twice shows."""
    amounts = itertools.count()
    made = {
        "pay": lambda: call("pay", amount=next(amounts)),
        "look": lambda: call("look", key="a"),
        "bad arguments": lambda: call("pay", amount="some"),
        "unknown tool": lambda: call("guess"),
    }
    for turn in turns:
        if turn is DOWN:
            yield turn
        else:
            yield [made[kind]() | {"id": f"call_{at}" if reuse_ids else None} for at, kind in enumerate(turn)]


def person(decisions, permitted):
    kinds, amounts = itertools.cycle(decisions), itertools.count(1000)

    def decide(asked):
        kind, name, args = next(kinds), asked["name"], asked["args"]
        if kind == "edit" and name == "pay":
            args = {"amount": next(amounts)}
        if kind in ("approve", "edit") and name == "pay":
            permitted.add(args["amount"])
        return {"approve": APPROVE, "edit": edit(name, **args), "reject": REJECT, "respond": respond("ok")}[
            kind
        ]

    return decide


def converse(it, decide):
    try:
        it.say().decide_all(decide)
    except (GovernorError, ConnectionError) as error:
        assert error is DOWN or hasattr(error, "failure"), error


# Shrinking takes minutes, since every example runs an agent.
@settings(
    phases=[Phase.generate],
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.sampled_from(ALL_WAYS), st.booleans(), protocols(), TURNS, st.booleans(), OUTCOMES, OUTCOMES, DECISIONS
)
def test_every_run_keeps_the_promises(way, is_async, protocol, turns, reuse_ids, look, pay, decisions):
    replies, permitted = list(script(turns, reuse_ids)), set()
    model = ScriptedModel(lambda messages: replies.pop(0) if replies else "done", max_tokens=50)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        it = Agent(
            AsyncDriver(runner) if is_async else SyncDriver(), way, protocol, model, look=look, pay=pay
        )
        converse(it, person(decisions, permitted))
        (report,) = it.gov.runs()
        assert report.status in ("completed", "stopped", "failed")

        calls, budget = Counter(name for name, _ in it.ran), protocol["budget"]
        assert len(model.requests) <= protocol["execution"].get("max_steps", 99)
        assert report.spent.tokens <= budget.get("max_tokens", 10**6)
        assert len(it.ran) == int(report.spent.usd)
        assert report.spent.usd <= budget.get("total", 99)
        for name in TOOLS:
            assert calls[name] <= protocol["tools"][name]["constraints"].get("max_calls", 99)
        paid = [amount for name, amount in it.ran if name == "pay"]
        assert len(paid) == len(set(paid))
        assert set(paid) <= permitted or "approval" not in protocol["tools"]["pay"]["constraints"]

        # Only a wrapped graph can answer, on the thread itself, a call that was waiting when the run stopped.
        can_close = way not in ("middleware", "parts") or all(s.status != "interrupted" for s in report.steps)
        assert_valid(it.messages if can_close else [])
        replies.clear()
        converse(it, person(decisions, permitted))
        assert_valid(it.messages if can_close else [])
        assert [run.status for run in it.gov.runs()] in (
            ["completed", report.status],
            ["stopped", report.status],
        )
    for request in model.requests:
        assert_valid(request.messages)
    it.gov.close()
