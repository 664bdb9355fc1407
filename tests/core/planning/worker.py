"""Runs a plan, or its undos, and is killed in the call that it is told to die in."""

import os
import signal
import sys
from pathlib import Path

from governor import Governor
from governor.telemetry import batch_queue
from tests.core.planning.running import Shop, dot

PROTOCOL = {"budget": {"total": 9, "allocations": {"tool": {"pay": {"cost_per_call": 1}}}}}
PLAN = dot(
    ("A: book -> flight", {"what": "flight"}),
    ("B: book -> room", {"what": "room", "after": "$flight"}),
    ("C: book -> car", {"what": "car", "after": "$room"}),
    ("D: pay -> receipt", {"amount": 9}),
    "E: ship(receipt) -> parcel",
    arrows="C -> D",
)


class Mortal(Shop):
    """Each call adds a line to the file `effects`."""

    def note(self, call, result=None):
        with Path("effects").open("a") as effects:
            print(call, file=effects)
        if call in self.broken:
            os.kill(os.getpid(), signal.SIGKILL)
        return result


if __name__ == "__main__":
    store, fatal, *how = sys.argv[1:]
    gov, operations = Governor(PROTOCOL, store=store), Mortal(fatal).operations
    if "abandon" in how:
        gov.abandon("trip", operations)
    if "unnamed" in how:
        batch_queue.INTERVAL = 60  # It dies before the first batch of records is due.
        gov.execute(PLAN, operations)
    with gov.run(id="trip"):
        gov.execute(PLAN, operations)
