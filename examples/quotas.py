"""Two agents sell one monthly allowance on two plans. The models are scripted, and each answer costs $0.10.

The commands are those of an operator's shell. They change caps and erase a customer, so the store is a temporary
one. To try Redis, give the URL of an empty database: python examples/quotas.py redis://localhost:6379/9
"""

import shlex
import subprocess
import sys
import tempfile

from langchain.agents import create_agent
from langchain_core.messages import AIMessage

from governor import Governor, RunStopped, ThresholdEvent
from governor.testing import ScriptedModel

BUDGET = {
    "shared": [
        {
            "per": "tenant",
            "window": "month",
            "ledger": "company",
            "total": {"by": "plan", "values": {"free": 0.50, "pro": 20}, "default": 0.50},
            "at": [{"share": "80%"}],
        }
    ],
    "prices": {"scripted": {"input": 0, "output": 1000}},
}
ANSWER = AIMessage("Done.", usage_metadata={"input_tokens": 0, "output_tokens": 100, "total_tokens": 100})


def warn_customer(event: ThresholdEvent) -> None:
    # One write, since a callback runs on a thread of its own.
    sys.stdout.write(f"Mail to {event.labels['tenant']}: you have used {event.share:.0%} of ${event.cap}\n")


class Product:
    def __init__(self, task: str, store: str) -> None:
        self.gov = Governor({"task": task, "budget": BUDGET}, store=store)
        self.gov.on("threshold", warn_customer)
        self.agent = self.gov.wrap(create_agent(ScriptedModel([ANSWER], repeat=True, max_tokens=100), []))

    def ask(self, tenant: str, plan: str, times: int) -> None:
        answers = 0
        for _ in range(times):
            try:
                with self.gov.run(tenant=tenant, plan=plan):
                    self.agent.invoke({"messages": [("user", "Help me.")]})
                answers += 1
            except RunStopped:
                break
        (balance,) = self.gov.balances(tenant=tenant)
        sys.stdout.write(f"{tenant} on {plan}: {answers} of {times} answered, ${balance.left} left\n")


def main(store: str) -> None:
    def operator(command: str) -> None:
        words = [sys.executable, "-m", *shlex.split(command), "--store", store]
        output = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
        sys.stdout.write(f"$ {command}\n{output}")

    support, research = Product("support", store), Product("research", store)
    with support.gov, research.gov:
        # Both agents draw on one allowance.
        support.ask("acme", "free", 3)
        research.ask("acme", "free", 3)
        # After an upgrade, what was spent still counts.
        research.ask("acme", "pro", 1)

        support.ask("birch", "free", 6)
        operator("governor budget set --label tenant=birch --total 50")
        support.ask("birch", "free", 2)
        operator("governor budget adjust --label tenant=birch --usd -0.03 --reason outage")

    operator("governor forget --label tenant=acme --yes")
    # What a customer has spent is kept for accounting.
    operator("governor spend --by tenant --csv")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/governor.db")
