"""What a person has approved is exactly what runs."""

import itertools
import uuid
from contextlib import nullcontext
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from langchain_core.tools import BaseTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import AfterValidator, BaseModel, Field, SecretStr, create_model, v1

from governor import Governor, PlanPaused, RunStopped, StepFailed
from governor.operations import AtomicOperation
from tests.core.engine.arguments.parts import (
    every_governed_way,
    every_way,
    make,
    start,
    tool_of,
    unstable_schema,
)
from tests.core.engine.rules.support import APPROVE, REJECT, Agent, chain, edit, limits, merged, on_failure

ALWAYS = limits("act", approval=True)


def resume_elsewhere(drive, before, after, sent):
    """Asks with the tool `before`, and approves with `after` under a Governor that shares only the stores."""
    shared = {"store": "sqlite:///governor.db", "saver": InMemorySaver()}
    [asked] = start(drive, ALWAYS, before, sent, **shared).asked
    return asked["args"], make(drive, ALWAYS, ["Done."], after, **shared).decide(APPROVE)


@every_way
def test_the_person_sees_the_values_that_the_tool_gets(drive, way):
    (transfer, seen), got = unstable_schema(), []
    agent = start(drive, ALWAYS, tool_of(transfer, got), {"amount": "5"}, way=way)
    assert agent.asked[0]["args"] == {"amount": 10, "reference": 1, "urgent": False}
    agent.decide(APPROVE)
    assert (got, seen) == ([{"amount": 10, "reference": 1, "urgent": False}], [5])


def stamped_v2():
    class Stamp(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)
        at: datetime = Field(default_factory=lambda: datetime.now(UTC))
        price: Decimal
        note: str | None = None

    return create_model("Stamps", stamps=list[Stamp], key=(uuid.UUID, Field(default_factory=uuid.uuid4)))


def stamped_v1():
    class Stamp(v1.BaseModel):
        id: uuid.UUID = v1.Field(default_factory=uuid.uuid4)
        at: datetime = v1.Field(default_factory=lambda: datetime.now(UTC))
        price: Decimal
        note: str | None = None

    class Stamps(v1.BaseModel):
        stamps: list[Stamp]
        key: uuid.UUID = v1.Field(default_factory=uuid.uuid4)

    return Stamps


@pytest.mark.parametrize("stamped", [stamped_v2, stamped_v1])
def test_another_governor_runs_the_same_values_with_their_types(drive, stamped):
    got, sent = [], {"stamps": [{"price": "0.10000000000000000001"}]}
    shown, agent = resume_elsewhere(drive, tool_of(stamped(), []), tool_of(stamped(), got), sent)
    [stamp], [seen] = got[0]["stamps"], shown["stamps"]
    assert (agent.answers, got[0]["key"]) == (["done"], uuid.UUID(shown["key"]))
    assert (stamp.id, stamp.at) == (uuid.UUID(seen["id"]), datetime.fromisoformat(seen["at"]))
    assert str(stamp.price) == seen["price"] == "0.10000000000000000001"
    assert (stamp.model_fields_set if stamped is stamped_v2 else stamp.__fields_set__) == {"price"}


def model_with(default):
    return create_model("Release", target=(str, default))


def in_schema(default, got):
    return tool_of(model_with(default), got)


def in_signature(default, got):
    class Release(BaseTool):
        name: str = "act"
        description: str = "Releases."

        def _run(self, target: str = default):
            got.append({"target": target})

    return Release()


@pytest.mark.parametrize("with_default", [in_schema, in_signature])
def test_a_default_that_changed_meanwhile_does_not_replace_the_approved_one(drive, with_default):
    got = []
    resume_elsewhere(drive, with_default("test", []), with_default("live", got), {})
    assert got == [{"target": "test"}]


def test_an_argument_that_the_person_never_saw_is_asked_about(drive):
    got, wider = [], create_model("Release", target=(str, "test"), wipe=(bool, True))
    _, agent = resume_elsewhere(drive, tool_of(model_with("test"), []), tool_of(wider, got), {})
    assert (agent.asked[0]["args"], got) == ({"target": "test", "wipe": True}, [])
    agent.decide(APPROVE)
    assert got == [{"target": "test", "wipe": True}]


def test_a_secret_default_is_not_shown(drive):
    got, schema = [], create_model("Send", key=(SecretStr, SecretStr("hunter2")))
    agent = start(drive, ALWAYS, tool_of(schema, got), {})
    assert "hunter2" not in str(agent.asked)
    agent.decide(APPROVE)
    assert got[0]["key"].get_secret_value() == "hunter2"


@every_governed_way
def test_an_edit_leaves_the_other_values_as_they_were_shown(drive, way):
    got = []
    agent = start(drive, ALWAYS, tool_of(unstable_schema()[0], got), {"amount": 5}, way=way)
    agent.decide(edit("act", **agent.asked[0]["args"] | {"urgent": "yes"}))
    assert got == [{"amount": 10, "reference": 1, "urgent": True}]


@pytest.mark.parametrize(("amount", "runs"), [(20, [40]), (30, []), ("many", [])])
def test_an_edited_value_is_parsed_once_and_then_judged(drive, amount, runs):
    got, rules = [], {"approval": True, "requires": "args.amount < 50"}
    agent = start(drive, rules, tool_of(unstable_schema()[0], got), {"amount": 5}).decide(
        edit("act", amount=amount)
    )
    assert got == [{"amount": each, "reference": 1, "urgent": False} for each in runs]
    assert ('"amount": 40' if runs else "TOOL_CALL_INVALID") in agent.answers[0]


def test_an_edit_can_change_and_remove_nested_items_by_their_field_names(drive):
    numbers, got = itertools.count(1), []

    class Item(BaseModel):
        cents: Annotated[int, AfterValidator(lambda price: price * 100)] = Field(alias="price")
        colour: str = Field("red", alias="color")
        number: int = Field(default_factory=numbers.__next__)

    act = tool_of(create_model("Order", items=list[Item]), got)
    for change, expected in [
        (lambda a, b: [a, b | {"colour": "blue"}], [(100, "red", 1), (200, "blue", 2)]),
        (lambda a, b: [b], [(200, "red", 2)]),
    ]:
        agent = start(drive, ALWAYS, act, {"items": [{"price": 1}, {"price": 2}]})
        first, second = agent.asked[0]["args"]["items"]
        agent.decide(edit("act", items=change(first, second)))
        found = [(each.cents, each.colour, each.number - first["number"] + 1) for each in got.pop()["items"]]
        assert found == expected


def test_an_edit_is_kept_through_a_second_question(drive):
    got, rules = [], limits("act", approval=True, requires="args.amount < 50")
    asks = {"failure_states": {"definitions": [{"code": "TOOL_CALL_INVALID", "action": "ask_human"}]}}
    agent = start(drive, merged(rules, asks), tool_of(unstable_schema()[0], got), {"amount": 5})
    shown = agent.decide(edit("act", amount=30)).asked[0]["args"]
    agent.decide(APPROVE)
    assert got == [shown] == [{"amount": 60, "reference": 1, "urgent": False}]


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_tool_that_a_node_calls_itself_gets_the_approved_values(drive, wrapped):
    got = []

    def build(gov, model, tools, checkpointer):
        act = tool_of(unstable_schema()[0], got)
        act = gov.wrap(act) if wrapped else act

        def work(state):
            act.invoke({"amount": 5})

        async def awork(state):
            await act.ainvoke({"amount": 5})

        return gov.wrap(chain(("work", awork if drive.is_async else work), checkpointer=checkpointer))

    with pytest.warns(UserWarning, match="matches nothing") if not wrapped else nullcontext():
        agent = Agent(drive, build, ALWAYS, []).say()
    shown = agent.asked[0]["args"]
    agent.decide(APPROVE)
    assert got == [shown] == [{"amount": 10, "reference": 1, "urgent": False}]


def operation_of(schema, got):
    class Act(AtomicOperation):
        """Acts."""

        name, input_schema, output_schema = "act", schema, {}

        def run(self, **args):
            got.append(args)
            return "done"

    return Act()


def test_an_operation_gets_the_approved_values(drive):
    got = []
    agent = start(
        drive,
        {"approval": "args.amount == 10"},
        operation_of(unstable_schema()[0], got).as_tool(),
        {"amount": 5},
    )
    shown = agent.asked[0]["args"]
    agent.decide(APPROVE)
    assert got == [shown]


def test_the_defaults_of_an_operations_method_count():
    class Act(AtomicOperation):
        """Acts."""

        name, input_schema, output_schema = "act", {"properties": {"days": {}}}, {}

        def run(self, days=0):
            return days

    with pytest.raises(StepFailed, match="that is not so"):
        Governor(limits("act", requires="args.days > 0"), store="memory://").wrap(Act().as_tool()).invoke({})


@pytest.mark.parametrize("build", [tool_of, operation_of])
def test_a_step_of_a_plan_gets_the_approved_values(drive, build):
    got, gov = [], Governor(limits("act", approval="args.amount == 10"), store="memory://")
    given = (
        'digraph { A [label="act\\ninput: {amount}\\noutput: result"]; }',
        [build(unstable_schema()[0], got)],
        {"amount": 5},
    )

    def execute(**options):
        return (
            drive.run(gov.aexecute(*given, **options)) if drive.is_async else gov.execute(*given, **options)
        )

    with pytest.raises(PlanPaused) as paused:
        execute()
    [(id, question)] = paused.value.questions.items()
    execute(resume=paused.value.run_id, answer={id: {"decisions": [APPROVE]}})
    assert got == [question["action_requests"][0]["args"]]


@every_way
def test_a_rejected_call_counts_as_a_repeat(drive, way):
    got = []
    act = tool_of(unstable_schema()[0], got)
    agent = start(drive, {"approval": True, "max_repeats": 2}, act, *[{"amount": 1}] * 3, way=way)
    assert agent.decide(REJECT).decide(REJECT).answers == [
        "APPROVAL_DENIED",
        "APPROVAL_DENIED",
        "LOOP_DETECTED",
    ]
    assert ("rejected this call to act 2 times" in agent.told, got) == (True, [])


@every_way
def test_rejected_calls_count_as_refusals_until_one_is_approved(drive, way):
    protocol, sent = {**ALWAYS, "execution": {"max_refusals": 2}}, [{"amount": each} for each in range(5)]
    agent = start(drive, protocol, tool_of(unstable_schema()[0], []), *sent, way=way)
    agent.decide(REJECT).decide(APPROVE).decide(REJECT)
    with pytest.raises(RunStopped, match="max_refusals"):
        agent.decide(REJECT)


def test_a_rejection_counts_once_however_often_its_node_is_resumed(drive):
    codes = []

    def build(gov, model, tools, checkpointer):
        act = gov.wrap(tool_of(unstable_schema()[0], []))

        def work(state):
            codes.clear()
            for amount in (1, 2, 3, 1):
                with pytest.raises(StepFailed) as failed:
                    act.invoke({"amount": amount})
                codes.append(failed.value.failure.code)

        return gov.wrap(chain(work, checkpointer=checkpointer))

    Agent(drive, build, limits("act", approval=True, max_repeats=2), []).say().decide_all(lambda _: REJECT)
    assert codes == ["APPROVAL_DENIED"] * 4


def test_a_call_that_a_person_has_tried_again_gets_the_values_that_it_began_with(drive):
    got = []

    @tool
    def act(ids: list[int]):
        """Fails once."""
        got.append(ids.pop())
        if len(got) == 1:
            raise ConnectionError

    agent = start(drive, on_failure("act", "NETWORK_ERROR", fallback_action="ask_human"), act, {"ids": ["7"]})
    assert agent.asked[0]["args"] == {"ids": [7]}
    agent.decide(APPROVE)
    assert got == [7, 7]
