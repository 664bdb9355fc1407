"""From no limits to enforced ones, and back, with no deploy: record, suggest, audit, shadow, push, enforce, roll back.

The model is scripted, so it needs no key and no network. All its files are in a temporary folder.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.tools import tool

from governor import Governor
from governor.testing import ScriptedModel, call

ORDERS = itertools.count(1000)


@tool
def find_order(number: int) -> dict[str, object]:
    """Look an order up."""
    return {"number": number, "status": "shipped"}


def ask(gov, lookups):
    """One run, in which the model looks up so many orders. Gives its report."""
    model = ScriptedModel(
        [*(call("find_order", number=next(ORDERS)) for _ in range(lookups)), "It has shipped."]
    )
    with gov.run() as run:
        gov.wrap(create_agent(model, [find_order])).invoke({"messages": [("user", "Where is my order?")]})
    return run.report


def governor(*args):
    """Run a command, as a person would in another terminal."""
    print("$ governor", *args)
    command = [sys.executable, "-m", "governor", *args, "--store", STORE]
    done = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stderr)
    return done.stdout


def roll_out(gov, *args):
    """Change the version, and serve ordinary requests until the worker has it."""
    pushed = json.loads(governor("protocol", *args, "--json"))
    while ask(gov, 1).protocol_hash != pushed["hash"]:
        time.sleep(0.1)
    print(f"The worker is on version {pushed['number']}.")


def run_away(gov, title):
    """An agent that has lost its way, and looks up 30 orders."""
    report = ask(gov, 30)
    made = sum(step.name == "find_order" and step.status == "ok" for step in report.steps)
    first = next((failure for failure in report.failures if failure.level != "WARNING"), None)
    verdict = "no limit was met" if first is None else f"{'noted' if first.shadow else 'refused'}: {first}"
    print(f"{title}: {made} of 30 lookups ran; {verdict}\n")


with tempfile.TemporaryDirectory() as FOLDER:
    STORE, file = f"sqlite:///{FOLDER}/governor.db", Path(FOLDER, "protocol.yaml")

    # Record. The worker starts once, under a protocol with no limits, and runs to the end.
    file.write_text("task: orders\n")
    print(governor("protocol", "push", "--note", "no limits yet"))
    with closing(Governor.from_store("orders", store=STORE)) as worker:
        for number in range(40):
            ask(worker, 1 + number % 3)

        # Suggest, and audit the suggestion on the recorded runs.
        suggested = governor("suggest", "--task", "orders")
        print(suggested)
        file.write_text(suggested)
        print(governor("audit", "protocol.yaml"))

        # Shadow: what the limits would do to live runs is only noted.
        file.write_text(f"{suggested}\nmode: shadow\n")
        roll_out(worker, "push", "--note", "suggested limits, in shadow")
        run_away(worker, "Shadow")

        # Enforce.
        file.write_text(suggested)
        roll_out(worker, "push", "--note", "enforce them")
        run_away(worker, "Enforced")

        # Roll back.
        roll_out(worker, "rollback")
        run_away(worker, "Rolled back")

    print(governor("protocol", "history"))
