"""protocols/airline.yaml: each of its rules, what it finds in the tau-bench conversations, and the same live."""

import json

import pytest
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver

from governor import Governor
from governor.protocol import load, warnings_for
from governor.testing import ScriptedModel, call
from governor.tuning.audit.auditor import audit
from governor.tuning.history.sources import LabelFilter, from_files
from tests.core.tuning.chats import chat, runs_of, summarise
from tests.support.paths import ROOT

AIRLINE = load(ROOT / "protocols/airline.yaml")
PERSON = {"first_name": "A", "last_name": "B", "dob": "1990-01-01"}
LEG, OTHER_LEG = ({"flight_number": number, "date": "2024-05-20"} for number in ("F1", "F2"))
CARDS = [
    "credit_card_1",
    "credit_card_2",
    "certificate_1",
    "certificate_2",
    *(f"gift_card_{n}" for n in range(4)),
]
TRIP = {
    "reservation_id": "R1",
    "user_id": "u1",
    "cabin": "economy",
    "flights": [LEG],
    "passengers": [PERSON] * 2,
    "created_at": "2024-05-01T09:00:00",
    "total_baggages": 2,
    "insurance": "no",
}
ARGS = {
    "book_reservation": {
        "user_id": "u1",
        "cabin": "economy",
        "flights": [LEG],
        "passengers": [PERSON] * 2,
        "payment_methods": [],
        "total_baggages": 3,
        "nonfree_baggages": 1,
    },
    "update_reservation_flights": {"cabin": "business", "flights": [OTHER_LEG], "payment_id": "gift_card_1"},
    "update_reservation_baggages": {"total_baggages": 3, "payment_id": "gift_card_1"},
    "update_reservation_passengers": {"passengers": [PERSON] * 2},
    "cancel_reservation": {},
    "send_certificate": {"user_id": "u1", "amount": 100},
}


def paid(*ids):
    return {"payment_methods": [{"payment_id": each, "amount": 1} for each in ids]}


def test_it_loads_without_warning():
    assert warnings_for(AIRLINE) == []


@pytest.mark.parametrize(
    ("tool", "args", "facts", "rule"),
    [
        ("book_reservation", paid("credit_card_1", "certificate_1", *CARDS[4:7]), {}, None),
        ("book_reservation", paid(*CARDS[:2]), {}, "input"),
        ("book_reservation", paid(*CARDS[2:4]), {}, "input"),
        ("book_reservation", paid(*CARDS[4:]), {}, "input"),
        ("book_reservation", paid("credit_card_9"), {}, "requires"),
        ("book_reservation", {"passengers": [PERSON] * 6}, {}, "input"),
        ("book_reservation", {"flights": [LEG | {"flight_number": "F9"}]}, {}, "grounded"),
        ("book_reservation", {"nonfree_baggages": 0}, {}, "requires"),
        ("book_reservation", {"nonfree_baggages": 0}, {"membership": "silver"}, None),
        ("book_reservation", {}, {"membership": "gold"}, "requires"),
        ("update_reservation_flights", {}, {}, None),
        ("update_reservation_flights", {}, {"cabin": "basic_economy"}, "requires"),
        ("update_reservation_flights", {"flights": [LEG]}, {"cabin": "basic_economy"}, None),
        ("update_reservation_flights", {"payment_id": "certificate_1"}, {}, "input"),
        ("update_reservation_baggages", {}, {}, None),
        ("update_reservation_baggages", {"total_baggages": 1}, {}, "requires"),
        ("update_reservation_passengers", {}, {}, None),
        ("update_reservation_passengers", {"passengers": [PERSON]}, {}, "requires"),
        ("cancel_reservation", {}, {}, "requires"),
        ("cancel_reservation", {}, {"insurance": "yes"}, None),
        ("cancel_reservation", {}, {"cabin": "business"}, None),
        ("cancel_reservation", {}, {"created_at": "2024-05-14T15:30:00"}, None),
        (
            "cancel_reservation",
            {},
            {"cabin": "business", "flights": [LEG | {"date": "2024-05-14"}]},
            "requires",
        ),
        ("cancel_reservation", {"reservation_id": "R3"}, {"cabin": "business"}, "requires"),
        ("send_certificate", {}, {}, "requires"),
        ("send_certificate", {}, {"membership": "silver"}, None),
        ("send_certificate", {"amount": 200.0}, {"insurance": "yes"}, None),
        ("send_certificate", {"amount": 150}, {"insurance": "yes"}, "requires"),
    ],
)
def test_each_rule_of_the_policy(tool, args, facts, rule):
    user = {"membership": facts.get("membership", "regular"), "payment_methods": {card: {} for card in CARDS}}
    messages = chat(
        ("get_user_details", {"user_id": "u1"}, user),
        ("get_reservation_details", {"reservation_id": "R1"}, TRIP | facts),
        ("get_reservation_details", {"reservation_id": "R2"}, TRIP | {"reservation_id": "R2"}),
        (tool, {"reservation_id": "R1"} | ARGS[tool] | args, TRIP),
        said="I am u1, with R1 and R2, and F2 would suit me.",
    )
    (run,) = audit(AIRLINE, runs_of([messages]))
    assert [(each.name, each.rule.rpartition(".")[2]) for each in run.findings] == (
        [(tool, rule)] if rule else []
    )


def test_a_trip_must_have_been_read_or_just_booked():
    look = ("get_user_details", {"user_id": "u1"}, {"membership": "regular", "payment_methods": {}})
    book = ("book_reservation", ARGS["book_reservation"], TRIP | {"created_at": "2024-05-15T15:00:00"})
    cancel = ("cancel_reservation", {"reservation_id": "R1"}, TRIP)
    unread, booked = audit(
        AIRLINE, runs_of([chat(look, cancel, said="u1"), chat(look, book, cancel, said="u1 F1")])
    )
    assert ([each.name for each in unread.findings], booked.findings) == (["cancel_reservation"], ())


@pytest.fixture(scope="module")
def conversations(shared_data):
    return shared_data / "tau-bench/gpt-4o-airline.json"


@pytest.mark.parametrize(("reward", "figures"), [(0, (69, 15, 35)), (1, (31, 3, 6))])
def test_the_figures_in_the_docs(conversations, reward, figures):
    summary = summarise(AIRLINE, from_files([conversations], "traj", where=[LabelFilter(f"reward={reward}")]))
    assert (summary.runs, summary.runs_with_findings, summary.saved.tool_calls) == figures


@pytest.mark.timeout(300)
def test_enforced_live_it_refuses_first_what_the_audit_names(conversations):
    """On every conversation with a finding, and on a few of the others."""
    definitions = json.loads(conversations.with_name("airline-tools.json").read_bytes())
    records = json.loads(conversations.read_bytes())
    for number, (record, run) in enumerate(
        zip(records, audit(AIRLINE, from_files([conversations], "traj")), strict=True)
    ):
        if run.findings or number % 25 == 0:
            expected = next(((each.step, each.message) for each in run.findings), None)
            assert first_refusal_live(record["traj"], definitions) == expected, run.run


def first_refusal_live(messages, definitions):
    def reply(history):
        message = messages[len(history)] if len(history) < len(messages) else {"content": "Goodbye."}
        asked = (each["function"] for each in message.get("tool_calls") or ())
        return [call(each["name"], **json.loads(each["arguments"])) for each in asked] or message["content"]

    model = ScriptedModel(reply)
    tools = [
        StructuredTool(
            name=each["function"]["name"],
            args_schema=each["function"]["parameters"],
            func=lambda **args: messages[len(model.requests[-1].messages) + 1]["content"],
        )
        for each in definitions
    ]
    gov = Governor(AIRLINE, store="memory://")
    agent = gov.wrap(
        create_agent(model, tools, system_prompt=messages[0]["content"], checkpointer=InMemorySaver())
    )
    with gov.run() as run:
        for message in messages[:-1]:
            if message["role"] == "user":
                agent.invoke({"messages": [message]}, {"configurable": {"thread_id": "t"}})
    refused = (step for step in run.report.steps if step.status == "refused")
    return next(((step.id, step.failures[0].message) for step in refused), None)
