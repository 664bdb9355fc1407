"""Describes what the commands and the viewer return for the released SQLite store, in the form of a snapshot."""

import io
import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import httpx

import governor
from governor.cli import main
from tests.compat import app
from tests.compat.dumps import load_sqlite

_OPERATIONS = "--operations tests.compat.app:OPERATIONS"
COMMANDS = [
    "init new.yaml",
    "init support.yaml",
    "check support.yaml --json",
    "check broken.yaml --json",
    "check doubtful.yaml --strict --json",
    "runs --limit 100 --json",
    "show recorded-agent --json",
    "show sales-bad --step read_sales --json",
    "show no-such-run --json",
    "why sales-bad --json",
    "why sales-0 --json",
    "replay recorded-agent --app replayed_agent:agent --json",
    "replay recorded-agent --app replayed_agent:agent --set search#1=[] --json",
    "budget --json",
    "approvals --json",
    "tools --json",
    "tools --task health --accept find_order --json",
    "tools --task health --forget find_order --json",
    "stop in-node --reason test --json",
    "suggest --task sales --json",
    "audit strict.yaml --task recordings --json",
    "audit strict.yaml --task sales --json",
    "audit strict.yaml chats.jsonl --json",
    "protocol push support.yaml --json",
    "protocol show --json",
    "protocol history --json",
    "protocol rollback --json",
    "protocol amendments --json",
    "protocol review {amendment} --json",
    "protocol accept {amendment} --yes",
    "protocol reject {amendment}",
    f"plan check plan.dot {_OPERATIONS} --input item=mug --json",
    f"plan check broken.dot {_OPERATIONS} --json",
    "plan draw plan.dot --format dot",
    "plan draw plan.dot -f svg -o plan.svg",
    "plan draw plan.dot -f png -o plan.png",
    f"plan run plan.dot {_OPERATIONS} --input item=mug --json",
    f"plan run plan.dot {_OPERATIONS} --input item=mug --protocol approved_plans.yaml --json",
    f"plan run plan.dot {_OPERATIONS} --input item=mug --protocol strict.yaml --json",
    f"plan run broken.dot {_OPERATIONS} --json",
    f"plan abandon failed-plan {_OPERATIONS} --protocol plans.yaml --json",
    "export recorded-agent --format otlp",
    "export sales-bad --format otlp --no-content",
    "export recorded-agent --format dot",
    "export recorded-agent --format mermaid",
    "export recorded-agent --format html -o -",
]
ROUTES = [
    "/",
    "/?task=sales&status=completed&code=TIMEOUT&page=1",
    "/spending",
    "/failures",
    "/tools",
    "/run?id=sales-bad",
    "/run?id=sales-b",
    "/run?id=no-such-run",
    "/data/run?id=sales-bad",
    "/data/run?id=stopped",
    "/data/run?id=no-such-run",
    "/data/step?id=sales-bad&step=read_sales%231",
    "/data/step?id=recorded-agent&step=refund%231",
    "/static/base.css",
]

_CHAT = [
    {"role": "user", "content": "Find it."},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "search", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "[]"},
]
_REPLAYED_AGENT = """
from governor import Governor
from tests.compat.app import recorded_agent

agent = Governor(store="memory://").wrap(recorded_agent())
"""
_STRICT_TOOLS = {
    "search": {"constraints": {"max_calls": 0}},
    "ship": {"spec": {"output": {"type": "integer"}}},
    "read_sales": {"constraints": {"ensures": "size(result) > 10"}},
}
_FILES = {
    "support.yaml": app.pushed_protocol(9),
    "broken.yaml": "budget: {totl: 1}",
    "doubtful.yaml": "tools: {'*': {on_failure: [{code: TIMEOUT, retry_policy: {}}]}}",
    "strict.yaml": json.dumps({"tools": _STRICT_TOOLS}),
    "plans.yaml": json.dumps(app.protocol("plans")),
    "approved_plans.yaml": json.dumps(app.protocol("approved_plans")),
    "replayed_agent.py": _REPLAYED_AGENT,
    "plan.dot": app.PLAN,
    "broken.dot": app.PLAN.replace("get_quote", "get_price"),
    "chats.jsonl": json.dumps({"messages": _CHAT}),
}


class CommandResult(NamedTuple):
    code: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def run_command(*arguments):
    """Runs the command line in this process."""
    output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with redirect_stdout(output), mock.patch.object(sys, "path", [*sys.path]):
        try:
            main(arguments)
        except SystemExit as ended:
            return CommandResult(ended.code, output.buffer.getvalue().decode())
    raise AssertionError("The command did not exit.")


@contextmanager
def _project():
    """Works in a new folder that has the input files, and the released store in its default place."""
    app.BROKEN.clear()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, text in _FILES.items():
            Path(name).write_text(text)
        Path(".governor").mkdir()
        load_sqlite("sqlite/store.sql", ".governor/governor.db")
        yield


def describe_output(command):
    with _project():
        if "{amendment}" in command:
            command = command.format(amendment=run_command("protocol", "amendments", "--json").json[0]["id"])
        result = run_command(*command.split())
    described = {"exit code": str(result.code)}
    if result.text and ("--json" in command or "otlp" in command):
        return described | _describe_json(result.json)
    if "--format" in command:
        described["first word"] = re.search(r"^[\w<][\w!]+", result.text, re.MULTILINE)[0]
    if "--format dot" in command or "--format mermaid" in command:
        edges = re.findall(r"^\s*(\S+ -[-.]*> [^\s;]+)", result.text, re.MULTILINE)
        described["edges"] = ", ".join(sorted(edges))
    return described


def describe_routes():
    snapshot = {}
    # The viewer must run the same Governor as this process.
    start = f"import sys; sys.path.insert(0, {str(Path(governor.__file__).parents[1])!r}); import governor.__main__"
    command = [sys.executable, "-c", start, "ui", "--port", "0"]
    with _project(), subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            origin = re.search(r"http://[\d.:]+", viewer.stdout.readline())[0]
            with httpx.Client(base_url=origin, trust_env=False, timeout=60) as client:
                for route in ROUTES:
                    reply = client.get(route)
                    kind = reply.headers.get("content-type", "").partition(";")[0]
                    snapshot[route] = {"status code": str(reply.status_code), "content type": kind}
                    if reply.is_redirect:
                        snapshot[route]["location"] = reply.headers["location"]
                    if kind == "application/json":
                        snapshot[route] |= _describe_json(reply.json())
        finally:
            viewer.kill()
    return snapshot


def _describe_json(data):
    """The types found at each path."""
    found = defaultdict(set)

    def visit(path, value):
        if path.endswith(".attributes") and isinstance(value, list):  # OTLP writes a mapping as a list.
            value = {each["key"]: each["value"] for each in value}
        if isinstance(value, dict) and value:
            for key, item in value.items():
                visit(f"{path}.{'<id>' if path == '.questions' else key}", item)
        elif isinstance(value, list) and value:
            for item in value:
                visit(f"{path}[]", item)
        else:
            found[path].add("null" if value is None else type(value).__name__)

    visit("", data)
    return {path: " ".join(sorted(types)) for path, types in found.items()}
