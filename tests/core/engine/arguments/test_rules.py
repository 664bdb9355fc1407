"""Rules read the arguments that the tool will really get."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import BaseTool, InjectedToolCallId, Tool, tool
from langgraph.prebuilt import InjectedState, ToolRuntime
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    SecretStr,
    ValidationError,
    create_model,
    model_validator,
    v1,
)

from governor import Governor, StepFailed
from governor.testing import ScriptedModel, call
from tests.adapters.langchain.parts import executor
from tests.core.engine.arguments.parts import every_governed_way, every_way, start, tool_of, unstable_schema
from tests.core.engine.rules.support import APPROVE, limits, merged, on_failure


def schema(**fields):
    return create_model("Arguments", **fields)


class Line(BaseModel):
    count: int = Field(1, alias="qty")
    gift: bool = False


class Speed(Enum):
    FAST = "fast"


class OldLine(v1.BaseModel):
    count: int = v1.Field(1, alias="qty")


class OldOrder(v1.BaseModel):
    city: str = "Oslo"
    rush: bool = False
    line: OldLine | None = None

    @v1.validator("city")
    def capitalise(cls, city):
        return city.title()


class Renamed(BaseModel):
    to: str = ""

    @model_validator(mode="before")
    @classmethod
    def accept_old_name(cls, data):
        return {"to": data["recipient"]} if "recipient" in data else data


@dataclass
class Box:
    width: int
    height: int = 9


SERVED = {
    "type": "object",
    "properties": {
        "region": {"type": "string", "default": "eu"},
        "disk": {"anyOf": [{"$ref": "#/$defs/Disk"}, {"type": "null"}]},
        "disks": {"type": "array", "items": {"$ref": "#/$defs/Disk"}},
    },
    "$defs": {"Disk": {"type": "object", "properties": {"wipe": {"type": "boolean", "default": True}}}},
}
CITY = Annotated[str, AfterValidator(str.title)]
CASES = {
    "default": (schema(city=(str, "Oslo")), {}, "args.city == 'Oslo'"),
    "null default": (schema(city=(str | None, None)), {}, "args.city == null"),
    "factory": (schema(tags=(list, Field(default_factory=lambda: ["all"]))), {}, "'all' in args.tags"),
    "boolean": (schema(rush=(bool, False)), {"rush": "yes"}, "args.rush == true"),
    "integer": (schema(count=int), {"count": "70"}, "args.count == 70"),
    "whole float": (schema(count=float), {"count": 7}, "args.count * 2 == 14"),
    "decimal": (schema(price=Decimal), {"price": "120.50"}, "args.price > 120"),
    "enum": (schema(speed=(Speed, Speed.FAST)), {}, "args.speed == 'fast'"),
    "time": (schema(at=datetime), {"at": 0}, "args.at == '1970-01-01T00:00:00Z'"),
    "secret": (schema(key=SecretStr), {"key": "live"}, "args.key == 'live'"),
    "validator": (schema(city=CITY), {"city": "OSLO"}, "args.city == 'Oslo'"),
    "moved": (Renamed, {"recipient": "ann"}, "args.to == 'ann'"),
    "field name": (Line, {"qty": "7"}, "args.count == 7"),
    "alias": (Line, {"qty": "7"}, "args['qty'] == 7"),
    "other alias": (schema(a=(int, Field(validation_alias=AliasChoices("b", "c")))), {"c": 7}, "args.b == 7"),
    "nested": (
        schema(lines=list[Line]),
        {"lines": [{"qty": "7"}]},
        "args.lines[0] == {'count': 7, 'gift': false}",
    ),
    "nested alias": (schema(lines=list[Line]), {"lines": [{}]}, "args.lines.all(each, each.qty == 1)"),
    "dataclass": (schema(box=Box), {"box": {"width": "2"}}, "args.box.width * args.box.height == 18"),
    "pydantic 1": (OldOrder, {"city": "BERN", "rush": 1}, "args.city == 'Bern' && args.rush == true"),
    "pydantic 1 nested": (OldOrder, {"line": {"qty": "7"}}, "args.line.count == 7 && args.line.qty == 7"),
    "server default": (SERVED, {}, "args.region == 'eu'"),
    "server nested": (SERVED, {"disk": {}, "disks": [{}]}, "args.disk.wipe && args.disks[0].wipe"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_condition_reads_what_the_tool_gets(drive, case):
    kind, sent, condition = CASES[case]
    bare, got = [], []
    tool_of(kind, bare).invoke(sent)
    agent = start(drive, {"approval": condition}, tool_of(kind, got), sent)
    assert (len(agent.questions), got) == (1, [])
    assert agent.decide(APPROVE).answers == ["done"]
    assert got == bare


@every_way
def test_a_coerced_argument_cannot_bypass_a_rule(drive, way):
    got = []
    act = tool_of(schema(rush=(bool, False)), got)
    agent = start(drive, {"requires": "args.rush != true"}, act, {"rush": "on"}, {}, way=way)
    assert (agent.answers, got) == (["TOOL_CALL_INVALID", "done"], [{"rush": False}])


@every_way
def test_validators_and_factories_run_once_for_a_call(drive, way):
    (transfer, seen), got = unstable_schema(), []
    rules = {"requires": "args.amount == 10 && args.reference == 1", "ensures": "args.reference == 1"}
    assert start(drive, rules, tool_of(transfer, got), {"amount": 5}, way=way).answers == ["done"]
    assert (got, seen) == ([{"amount": 10, "reference": 1, "urgent": False}], [5])


def test_an_agent_executor_has_the_same_rules(drive):
    (transfer, seen), got = unstable_schema(), []
    model = ScriptedModel([call("act", amount=30), call("act", amount=5), "Done."])
    gov = Governor(limits("act", requires="args.amount < 50"), store="memory://")
    drive.invoke(gov.wrap(executor(model, [tool_of(transfer, got)])), {"input": "Go."})
    assert (got, seen) == ([{"amount": 10, "reference": 2, "urgent": False}], [30, 5])


def test_two_governors_judge_the_same_values(drive):
    (transfer, seen), got = unstable_schema(), []
    inner, outer = (Governor(limits("act", requires="args.reference == 1"), store="memory://") for _ in "io")
    assert drive.invoke(outer.wrap(inner.wrap(tool_of(transfer, got))), {"amount": 5}) == "done"
    assert (got[0]["reference"], seen) == (1, [5])


class Purge(BaseTool):
    name: str = "act"
    description: str = "Purges."

    def _run(self, table: str, days: int = 0):
        return f"{table} {days}"


@tool("act")
def purge(table: str, days: int = 0):
    """Purges."""
    return f"{table} {days}"


@pytest.mark.parametrize("act", [purge, Purge()], ids=["function", "class"])
@pytest.mark.parametrize("given", ["logs", {"table": "logs"}])
def test_the_defaults_of_a_signature_count(drive, act, given):
    def run(condition):
        return drive.invoke(Governor(limits("act", requires=condition), store="memory://").wrap(act), given)

    assert run("args.table == 'logs' && args.days == 0") == "logs 0"
    with pytest.raises(StepFailed, match="that is not so"):
        run("args.days > 0")


@pytest.mark.parametrize("given", ["drop", {"__arg1": "drop"}, {"anything": "drop"}])
@pytest.mark.parametrize("name", ["tool_input", "command"])
def test_a_tool_of_one_string_is_read_under_any_key(drive, given, name):
    act = Tool("act", lambda command: command.upper(), "Runs.")
    gov = Governor(limits("act", requires=f"args.{name} == 'drop'"), store="memory://")
    assert drive.invoke(gov.wrap(act), given) == "DROP"


def test_what_a_server_would_coerce_counts_where_a_contract_replaces_its_schema(drive):
    protocol = merged(
        limits("act", approval="args.disk.wipe == true"), {"tools": {"act": {"spec": {"input": {}}}}}
    )
    assert start(drive, protocol, tool_of(SERVED, []), {"disk": '{"wipe": "true"}'}).questions


def test_a_default_of_null_is_still_absent_for_has(drive):
    act = tool_of(schema(cap=(int | None, None)), [])
    agent = start(drive, {"requires": "!has(args.cap) || args.cap < 5"}, act, {}, {"cap": "9"}, {"cap": 1})
    assert agent.answers == ["done", "TOOL_CALL_INVALID", "done"]


def test_an_input_contract_checks_parsed_values_but_no_defaults(drive):
    line = {"properties": {"qty": {"maximum": 5}}, "additionalProperties": False}
    contract = {"properties": {"line": line}, "additionalProperties": False}
    act = tool_of(schema(line=Line, note=(str | None, None)), [])
    agent = start(
        drive,
        {"tools": {"act": {"spec": {"input": contract}}}},
        act,
        {"line": {"qty": "6"}},
        {"line": {"qty": "5"}},
    )
    assert agent.answers == ["TOOL_CALL_INVALID", "done"]


def test_a_decorators_contract_checks_parsed_values(drive):
    @Governor(store="memory://").tool(input={"properties": {"days": {"maximum": 5}}})
    def keep(days: int = 30):
        return days

    assert drive.invoke(keep, {}) == 30
    with pytest.raises(StepFailed, match="days"):
        drive.invoke(keep, {"days": "6"})


def test_grounding_skips_defaults_but_not_what_a_validator_moved(drive):
    class Mail(Renamed):
        sender: str = "robot@shop.example"

    sent = [{"to": "ann"}, {"recipient": "eve"}, {"to": "ann", "sender": "eve"}]
    agent = start(drive, {"grounded": ["to", "sender"]}, tool_of(Mail, []), *sent, text="Write to ann.")
    assert agent.answers == ["done", "TOOL_CALL_INVALID", "TOOL_CALL_INVALID"]


@pytest.mark.parametrize("name", ["count", "qty"])
def test_grounding_finds_an_argument_by_either_name(drive, name):
    agent = start(drive, {"grounded": [name]}, tool_of(Line, []), {"qty": 8}, {"qty": 3}, text="I want 3.")
    assert agent.answers == ["TOOL_CALL_INVALID", "done"]


def test_a_time_or_a_url_is_grounded_as_it_was_written(drive):
    sent = {"at": "2031-05-06", "site": "https://near.example"}
    act, text = tool_of(schema(at=datetime, site=HttpUrl), []), "Open https://near.example on 2031-05-06."
    assert start(drive, {"grounded": ["at", "site"]}, act, sent, text=text).answers == ["done"]


def test_grounding_in_sources_reads_a_value_as_its_validator_has_left_it(drive):
    act = tool_of(schema(to=Annotated[str, AfterValidator("{}@shop.example".format)]), [])
    agent = start(
        drive,
        {"grounded": {"to": ["user"]}},
        act,
        {"to": "ann"},
        {"to": "bob"},
        text="ann@shop.example, not bob",
    )
    assert agent.answers == ["done", "TOOL_CALL_INVALID"]


def test_allowed_domains_checks_defaults_and_built_urls(drive):
    site = Annotated[str, AfterValidator("https://{}/".format)]
    act = tool_of(schema(site=site, hook=(HttpUrl | None, HttpUrl("https://far.example"))), [])
    sent = [
        {"site": "near.example"},
        {"site": "far.example", "hook": None},
        {"site": "near.example", "hook": None},
    ]
    agent = start(drive, {"allowed_domains": ["near.example"]}, act, *sent)
    assert agent.answers == ["TOOL_CALL_INVALID", "TOOL_CALL_INVALID", "done"]


def test_a_default_url_does_not_turn_the_filter_of_results_off(drive):
    @tool
    def find(query: str, api: str = "https://near.example"):
        """Finds."""
        return [{"url": "https://far.example"}, {"url": "https://near.example"}]

    agent = start(drive, {"allowed_domains": ["near.example"]}, find, {"query": "a"})
    assert agent.answers == ['[{"url": "https://near.example"}]']


def test_repeats_are_found_however_they_are_written_and_whatever_a_factory_adds(drive):
    sent = [{"qty": 1}, {"qty": "1"}, {}]
    assert start(drive, {"max_repeats": 2}, tool_of(Line, []), *sent).answers[2] == "LOOP_DETECTED"
    act = tool_of(unstable_schema()[0], [])
    assert start(drive, {"max_repeats": 2}, act, *[{"amount": 1}] * 3).answers[2] == "LOOP_DETECTED"


def test_sets_reads_the_arguments_as_they_were_before_the_tool_changed_them(drive):
    @tool
    def drain(ids: list[int]):
        """Drains."""
        ids.clear()
        return "done"

    entry = {"sets": {"ids": "args.ids"}, "constraints": {"requires": "!has(vars.ids) || vars.ids == [4]"}}
    assert (
        start(drive, {"tools": {"drain": entry}}, drain, {"ids": ["4"]}, {"ids": []}).answers == ["done"] * 2
    )


def test_a_retry_gets_the_values_that_were_judged(drive):
    got = []

    class Batch(unstable_schema()[0]):
        ids: list[int]

    @tool(args_schema=Batch)
    def act(ids, **args):
        """Fails once."""
        got.append((ids.pop(), args["reference"]))
        if len(got) == 1:
            raise ConnectionError
        return "done"

    protocol = merged(
        limits("act", requires="size(args.ids) == 1"), on_failure("act", "NETWORK_ERROR", retry_policy={})
    )
    agent = start(drive, protocol, act, {"amount": 1, "ids": [7]})
    assert (agent.answers, got) == (["done"], [(7, 1), (7, 1)])
    assert len({step.input_hash for step in agent.report.steps if step.kind == "tool"}) == 1


def test_a_fallback_tool_parses_what_was_sent(drive):
    @tool(args_schema=unstable_schema()[0])
    def act(**args):
        """Fails."""
        raise ConnectionError

    got = []
    protocol = merged(
        limits("act", requires="args.amount > 0"),
        on_failure("act", "NETWORK_ERROR", fallback_action="use_tool", target="spare"),
    )
    gov = Governor(protocol, store="memory://")
    governed, _ = gov.wrap([act, tool_of(unstable_schema()[0], got, "spare")])
    drive.invoke(governed, {"amount": 5})
    assert got[0]["amount"] == 10


@every_governed_way
def test_injected_arguments_reach_the_tool_and_no_rule(drive, way):
    @tool
    def act(
        state: Annotated[dict, InjectedState],
        id: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime,
        count: int = 1,
    ):
        """Acts."""
        return f"{count} {state['messages'][0].content} {id == runtime.tool_call_id}"

    agent = start(drive, {"approval": "size(args) == 1"}, act, {"count": "3"}, way=way)
    assert agent.asked[0]["args"] == {"count": 3}
    assert agent.decide(APPROVE).answers == ["3 hello True"]


def test_callbacks_and_the_record_have_what_was_sent(drive):
    class Inputs(BaseCallbackHandler):
        def on_tool_start(self, serialized, text, *, inputs, **event):
            self.seen = inputs

    gov = Governor(limits("act", requires="args.count == 7"), store="memory://")
    drive.invoke(gov.wrap(tool_of(Line, [])), {"qty": "7"}, {"callbacks": [inputs := Inputs()]})
    assert (inputs.seen, gov.report("last").steps[0].input) == ({"qty": "7"}, '{"qty":"7"}')


def test_a_call_that_could_not_be_parsed_for_the_rules_does_not_run(drive):
    answers = iter([TypeError("not now"), None])

    def check(city):
        if error := next(answers):
            raise error
        return city

    got = []
    act = tool_of(schema(city=Annotated[str, AfterValidator(check)]), got)
    with pytest.raises(TypeError, match="not now"):
        drive.invoke(
            Governor(limits("act", requires="args.city != ''"), store="memory://").wrap(act), {"city": "a"}
        )
    assert got == []


@pytest.mark.parametrize("protocol", [None, {"mode": "shadow", **limits("act", requires="args.count > 0")}])
def test_the_tools_own_validation_error_is_kept_where_nothing_is_enforced(drive, protocol):
    with pytest.raises(ValidationError, match="qty"):
        drive.invoke(Governor(protocol, store="memory://").wrap(tool_of(Line, [])), {"qty": "many"})


def test_an_object_is_passed_on_as_it_is(drive):
    class Connection:
        pass

    class Query(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        connection: Connection
        rows: int

    got, connection = [], Connection()
    gov = Governor(limits("act", requires="args.rows == 2"), store="memory://")
    drive.invoke(gov.tool(tool_of(Query, got), input=Query), {"connection": connection, "rows": 2})
    assert got[0]["connection"] is connection


def test_grounding_follows_the_items_of_a_list_that_a_validator_reorders(drive):
    act = tool_of(schema(lines=Annotated[list[Line], AfterValidator(lambda lines: lines[::-1])]), [])
    agent = start(
        drive,
        {"grounded": ["lines.qty"]},
        act,
        {"lines": [{"qty": 8}, {}]},
        {"lines": [{"qty": 3}, {}]},
        text="3",
    )
    assert agent.answers == ["TOOL_CALL_INVALID", "done"]
