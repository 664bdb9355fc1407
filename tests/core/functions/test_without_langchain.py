"""A program that does not use LangChain never imports it. Each test needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.providers.reply import Reply

pytestmark = pytest.mark.slow

PROTOCOL = """
version: "1.0"
task: shop
telemetry: {capture: full}
budget: {total: 1}
tools:
  price: {constraints: {grounded: [item]}}
"""
APP = """
import json, os, openai
from governor import Governor

gov, scale = Governor("protocol.yaml"), 1
client = openai.OpenAI(api_key="key", base_url=os.environ["MOCK_URL"] + "/v1")

@gov.function
def price(item: str) -> dict:
    assert scale, "A replay runs no tool."
    return {"usd": 20 * scale}

def ask(messages):
    return client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message

def answer():
    messages = [{"role": "user", "content": "What does the lamp cost?"}]
    with gov.run():
        while calls := (reply := ask(messages)).tool_calls:
            result = json.dumps(price(**json.loads(calls[0].function.arguments)))
            messages += [reply, {"role": "tool", "tool_call_id": calls[0].id, "content": result}]
    return reply.content
"""
USE = """
import sys
import app
from starlette.testclient import TestClient
from governor.cli import main
from governor.stores import open_store
from governor.testing import FakeClock, inject
from governor.viewer.server import create_server

for app.scale in [1, 2, 3, 4, 5] * 5 + [1000]:  # A contract needs five different results.
    app.answer()
app.scale = 0
assert app.gov.check_tools([app.price])["price"].verdict == "new"
assert app.gov.replay("last", app.answer).output == "Done."
for command in ("check", "why last", "audit protocol.yaml", "suggest", "replay last --app app:answer"):
    try:
        main(command.split())
    except SystemExit as ended:
        assert ended.code == (command == "why last"), command  # It exits with 1 if it names a step.
viewer = TestClient(create_server(open_store(None)).config.app, base_url="http://127.0.0.1")
run = app.gov.report("last").id
for page in ("/", "/tools", f"/run?id={run}", f"/data/run?id={run}"):
    viewer.get(page).raise_for_status()
assert "What does the lamp cost?" in viewer.get(f"/data/conversation?id={run}").text
print([name for name in sys.modules if name.startswith(("langchain", "langgraph"))])
"""


def python(program, **environment):
    path = os.pathsep.join(map(str, (Path.cwd(), ROOT, ROOT / "adapters")))
    done = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        env=os.environ | environment | {"PYTHONPATH": path},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_function_agent_is_run_explained_audited_replayed_and_viewed(provider):
    Path("protocol.yaml").write_text(PROTOCOL)
    Path("app.py").write_text(APP)
    asks = Reply(tool=("price", {"item": "lamp"}))
    provider.default = lambda request: Reply("Done.") if len(request.body["messages"]) > 1 else asks

    printed = python(USE, MOCK_URL=provider.url)

    assert printed.splitlines()[-1] == "[]" and len(provider.requests) == 52
    for expected in (
        "1. price#1 (tool)",
        "refused nothing in 26 runs",
        "required: [usd]",
        "3 calls came from the recording",
    ):
        assert expected in printed, printed


@pytest.mark.parametrize("first_import", ["langchain_core.tools", "langgraph.prebuilt"])
def test_langchain_is_governed_though_it_is_imported_inside_a_run(first_import):
    program = f"""
import sys
from governor import Governor, StepFailed

protocol = dict(tools=dict(double=dict(constraints=dict(max_calls_per_task=1))))
with Governor(protocol, store="memory://").run() as run:
    assert "langchain_core" not in sys.modules
    import {first_import}
    from langchain_core.language_models import FakeListChatModel
    from langchain_core.tools import Tool

    double = Tool("double", lambda text: text * 2, "Double.")
    double.invoke("a")
    FakeListChatModel(responses=["Hi"]).invoke("Hello")
    try:
        double.invoke("b")
    except StepFailed:
        print(*(f"{{step.kind}} {{step.status}}" for step in run.report.steps), sep=", ")
"""
    assert python(program) == "tool ok, model ok, tool refused\n"
