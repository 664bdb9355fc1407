"""Content reaches spans, logs and the store only as far as the protocol lets it."""

import logging
from pathlib import Path

import pytest
import redis
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel, field_validator

from governor.testing import call
from tests.core.engine.pipeline.builders import HELLO, Body, agent, govern, line, steps, thread
from tests.core.telemetry.tracing import Traced

SECRET = "hunter2-9f8e7d"
STORE = "sqlite:///runs.db"


class Picky(BaseModel):
    note: str

    @field_validator("note")
    @classmethod
    def refuse(cls, note):
        raise ValueError(f"cannot use {note}")


def leaky_run(drive, caplog, telemetry, text):
    """Passes `text` through every kind of step and failure. Gives all that the spans, logs and store hold."""
    caplog.set_level(logging.DEBUG, "governor")
    entries = {
        "typed": {
            "spec": {"input": {"properties": {"note": {"enum": ["a"], "maxLength": 1, "pattern": "^a"}}}}
        },
        "shaped": {"spec": {"output": {"type": "array"}}},
        "moody": {"error_when": "true"},
        "fetch": {"constraints": {"allowed_domains": ["example.org"]}},
        "broken": {"on_failure": [{"code": "EXECUTION_ERROR", "retry_policy": {"max_attempts": 2}}]},
    }
    traced = Traced({"telemetry": telemetry, "tools": entries}, store=STORE)
    gov = traced.gov
    tools = [Body(ValueError(text) if name == "broken" else text).tool(name) for name in ["echo", *entries]]
    tools += [Body().tool("picky", Picky), gov.tool(Body({"note": text}).tool("declared"), output=Picky)]
    calls = [call(each.name, note=text) for each in tools] + [
        call("fetch", url=f"https://example.com/?{text}")
    ]
    with pytest.raises(ValueError, match=SECRET), gov.run():
        drive.invoke(agent(gov, [calls, text], tools), {"messages": [("user", text)]})
        drive.invoke(gov.wrap(line(keep=Body({"text": text}), crash=Body(ValueError(text)))), {})
    report, spans = traced.finish()
    assert len(report.failures) == 9
    return {
        "spans": "".join(span.to_json() for span in spans.values()),
        "logs": "".join(f"{record.getMessage()} {vars(record)}" for record in caplog.records),
        "store": "".join(path.read_bytes().decode("latin-1") for path in Path().glob("runs.db*")),
    }


@pytest.mark.parametrize(
    ("telemetry", "text", "places"),
    [
        ({}, SECRET, {"store", "logs"}),  # A failure's message quotes the start of the error.
        ({"capture": "none"}, SECRET, set()),
        ({"span_content": True}, SECRET, {"store", "logs", "spans"}),
        ({"capture": "full", "span_content": True}, f"api_key={SECRET}", set()),
        ({"capture": "full", "span_content": True, "redact": ["pin"]}, f"pin={SECRET}", set()),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(matches nothing|nothing to check)")
def test_where_content_ends_up(drive, caplog, telemetry, text, places):
    held = leaky_run(drive, caplog, telemetry, text)
    assert {place for place, content in held.items() if SECRET in content} == places


def test_span_content_does_not_depend_on_capture(drive):
    traced = Traced({"telemetry": {"capture": "none", "span_content": True}})
    drive.invoke(traced.gov.wrap(Body("a cat").tool("look")), {"at": "the mat"})
    report, spans = traced.finish()
    assert (report.steps[0].input, report.steps[0].output) == (None, None)
    assert spans["look#1"].attributes["governor.input"] == '{"at":"the mat"}'
    assert spans["look#1"].attributes["governor.output"] == '"a cat"'


@pytest.mark.parametrize(
    ("capture", "least", "most"), [(None, 100, 300), ("preview", 100, 300), ("full", 5000, 5100)]
)
def test_capture_says_how_much_the_store_keeps(drive, capture, least, most):
    gov = govern({"telemetry": {"capture": capture}})
    drive.invoke(gov.wrap(Body("x" * 5000).tool("echo")), {"password": SECRET, "text": "y" * 5000})
    [step] = steps(gov, "tool")
    assert least < len(step.input) < most
    assert least < len(step.output) < most
    assert step.input.startswith('{"password":"[redacted]","text":"yyy')


def test_the_model_is_told_of_an_error_whatever_is_captured(drive):
    definitions = {"definitions": [{"code": "EXECUTION_ERROR", "level": "ERROR"}]}
    gov = govern({"telemetry": {"capture": "none"}, "failure_states": definitions})
    state = drive.invoke(agent(gov, [call("find")], [Body(ValueError("No order 7")).tool("find")]), HELLO)
    assert "No order 7" in state["messages"][2].text


def test_the_journal_is_removed_when_its_run_ends(drive, redis_url):
    client = redis.Redis.from_url(redis_url)

    def is_stored():
        values = [value for key in client.scan_iter(_type="hash") for value in client.hvals(key)]
        return str(any(SECRET.encode() in value for value in values))

    gov = govern({"telemetry": {"capture": "none"}}, store=redis_url)
    tools = [Body(SECRET).tool("pay"), Body(is_stored).tool("peek")]
    governed = agent(gov, [call("pay"), call("peek")], tools, checkpointer=InMemorySaver())
    assert drive.invoke(governed, HELLO, thread("1"))["messages"][-2].text == "True"
    assert is_stored() == "False"
