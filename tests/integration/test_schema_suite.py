"""The JSON Schema test suite for draft 2020-12, as the contracts of governed tools."""

import json
from contextlib import suppress

import pytest
from langchain_core.tools import StructuredTool

from governor import ProtocolError
from governor_langchain.testing import call
from tests.adapters.langchain.parts import governor


@pytest.fixture(scope="module")
def groups(shared_data):
    paths = sorted((shared_data / "json-schema-test-suite/draft2020-12").glob("*.json"))
    return [group for path in paths for group in json.loads(path.read_bytes())]


def is_json_text(data):
    """A result like this is parsed before it is checked."""
    with suppress(TypeError, ValueError):
        json.loads(data)
        return True
    return False


def judged(groups, side, applies):
    """The cases that were tried, each with whether the model was given what the suite expects."""
    gov, current = governor({}), {}
    echo = StructuredTool(
        name="echo", description="Echo.", args_schema={}, func=lambda **args: current["data"]
    )
    refusal = {"input": "TOOL_CALL_INVALID", "output": "OUTPUT_INVALID"}[side]
    for group in groups:
        try:
            tool = gov.tool(echo, **{side: group["schema"]})
        except ProtocolError as error:
            assert "localhost:1234" in str(error), group["description"]  # It needs a remote document.
            continue
        for case in group["tests"]:
            if applies(case["data"]) and "only an annotation" not in case["description"]:
                current.update(case)
                answer = tool.invoke(
                    call("echo") | {"id": "1", "args": case["data"] if side == "input" else {}}
                )
                code = json.loads(answer.text)["code"] if answer.status == "error" else None
                yield (
                    f"{group['description']}: {case['description']}",
                    code == (None if case["valid"] else refusal),
                )


@pytest.mark.parametrize(
    ("side", "applies", "at_least"),
    [
        ("input", lambda data: isinstance(data, dict), 400),
        ("output", lambda data: not is_json_text(data), 1200),
    ],
    ids=["input", "output"],
)
def test_the_suite_as_tool_contracts(groups, side, applies, at_least):
    cases = list(judged(groups, side, applies))
    assert [name for name, right in cases if not right] == []
    assert len(cases) >= at_least
