"""One process's part in a run: `python worker.py STORE sync|async PART`, in the folder that they share."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command

from governor import Governor
from governor.testing import ScriptedModel, call

PROTOCOL = {
    "budget": {"allocations": {"tool": {"*": {"cost_per_call": 1}}}},
    "tools": {
        "look": {"enters": "SEEN", "constraints": {"max_calls": 1}},
        "pay": {"constraints": {"approval": True, "requires": "results.look.total == args.amount"}},
    },
}
SCRIPT = [call("look"), call("pay", amount=5), call("look"), "done"]
INPUTS = {"ask": {"messages": [("user", "pay")]}, "go on": None}
store, mode, part = sys.argv[1:]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def effect(name):
    with Path("effects").open("a") as file:
        print(name, file=file)


@tool
def look() -> dict:
    """Finds the bill."""
    effect("look")
    return {"total": 5}


@tool
def pay(amount: int) -> str:
    """Pays it."""
    effect("pay")
    return die() if part == "approve and die" else "paid"


def run(saver, method):
    model = ScriptedModel(lambda messages: SCRIPT[sum(each.type == "ai" for each in messages)])
    agent = Governor(PROTOCOL, store=store).wrap(create_agent(model, [look, pay], checkpointer=saver))
    given = INPUTS.get(part, Command(resume={"decisions": [{"type": "approve"}]}))
    return getattr(agent, method)(given, {"configurable": {"thread_id": "1"}}, durability="sync")


async def arun():
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        return await run(saver, "ainvoke")


if mode == "async":
    output = asyncio.run(arun())
else:
    with SqliteSaver.from_conn_string("checkpoints.db") as saver:
        output = run(saver, "invoke")
print(json.dumps([each.content for each in output["messages"] if each.type == "tool"]), flush=True)
die()
