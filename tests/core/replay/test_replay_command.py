import json
import subprocess
import sys
from pathlib import Path

import pytest

from governor.cli import main

APP = '''
from langchain.agents import create_agent
from pydantic import BaseModel
from governor import Governor
from governor.testing import ScriptedModel, call

class Total(BaseModel):
    amount: int

def sales() -> Total:
    """The sales."""
    open("effects", "a").write("x")
    return Total(amount=6)

model = ScriptedModel(lambda seen: f"It is {seen[-1].content}" if seen[-1].type == "tool" else call("sales"))
agent = Governor({"telemetry": {"capture": "full"}}).wrap(create_agent(model, [sales]))

if __name__ == "__main__":
    agent.invoke({"messages": [("user", "Total?")]})
'''


@pytest.fixture
def replay(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*options):
        with pytest.raises(SystemExit) as exited:
            main(["replay", "last", *options])
        return exited.value.code, "".join(capsys.readouterr())

    yield run
    sys.modules.pop("shop", None)


@pytest.mark.slow
def test_a_run_of_a_script_is_replayed_from_another_process(replay, cli):
    Path("shop.py").write_text(APP)
    Path("rows.json").write_bytes(b'\xef\xbb\xbf{"amount": 60}\r\n')
    subprocess.run([sys.executable, "shop.py"], check=True)

    code, text = replay("--app", "shop:agent")
    assert (code, "3 calls came from the recording, 0 were made" in text) == (0, True)

    code, text = replay("--app", "shop.py:agent", "--set", "sales#1=@rows.json")
    assert (code, '+ {"amount":60}' in text, "--live" in text) == (1, True, True)

    code, text = replay("--app", "shop:agent", "--set", "sales=60", "--live", "--json")
    assert (code, json.loads(text)["output"]["messages"][-1]["content"]) == (0, "It is 60")

    code, text = replay("--app", "shop:agent", "--live-models")
    assert (code, "1 call came from the recording, 2 were made" in text) == (0, True)

    assert cli("export", "last", "--format", "recording", "-o", "run.json").code == 0
    assert cli("replay", "run.json", "--app", "shop:agent", "--store", "sqlite:///missing.db").code == 0
    assert Path("effects").read_text() == "x"

    for options, hint in [
        (["--app", "shop:agent", "--live", "--live-models"], "one of them"),
        (["--app", "shop"], "my_agent:graph"),
        (["--app", "shop:nothing"], "no attribute 'nothing'"),
        (["--app", "shop:sales"], "graph or Runnable"),
        (["--app", "shop:agent", "--set", "sales"], "needs a value"),
        (["--app", "shop:agent", "--set", "sales={\u201camount\u201d: 1}"], "straight double quotes"),
    ]:
        code, text = replay(*options)
        assert (code, hint in text) == (2, True), text
