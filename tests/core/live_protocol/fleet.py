"""Worker processes that run an agent without pause while versions are pushed. The benchmark uses them too."""

import asyncio
import time
import traceback

from governor import Governor
from tests.core.live_protocol.parts import hash_of, paid, payer, push, rules
from tests.integration.fleet.support import FORK, HELLO, workers
from tests.support.redis import Running, wait_until

WORKERS = 4
MAX_VERSIONS = 1000


def version(number):
    """It allows 1, 2 or 3 payments. All but the first have a condition to compile."""
    limits = rules(number % 3 + 1, f"requires: args.number < {number + 9}" if number else "")
    return limits + "budget: {shared: [{per: task, max_tokens: 1000000000}]}\n"


class Fleet(Running):
    """A run is `wrong` if it fails, or makes another number of payments than the version that it records."""

    def __init__(self, url):
        self._url, self._done = url, FORK.Event()
        self.runs, self.wrong = FORK.RawArray("q", WORKERS), FORK.RawArray("q", WORKERS)
        self._reached = FORK.RawArray("d", WORKERS * MAX_VERSIONS)

    def roll_out(self, number):
        """The seconds from the start of the push until each worker has ended a run under it."""
        began = time.monotonic()
        push(version(number), self._url)
        return [at - began for at in self._wait_for(number)]

    def _wait_for(self, number):
        places = slice(number * WORKERS, (number + 1) * WORKERS)
        wait_until(lambda: all(self._reached[places]), f"version {number} to reach every worker")
        return self._reached[places]

    def _begin(self):
        push(version(0), self._url)
        self._stack.enter_context(
            workers(*(lambda place=place: self._work(place) for place in range(WORKERS)))
        )
        self._stack.callback(self._done.set)
        self._wait_for(0)

    def _work(self, place):
        gov = Governor.from_store("shop", store=self._url)
        agent, number, expected = payer(gov), 0, hash_of(version(0))
        while not self._done.is_set():
            self.runs[place] += 1
            try:
                with gov.run() as run:
                    state = asyncio.run(agent.ainvoke(HELLO)) if place % 2 else agent.invoke(HELLO)
                if run.report.protocol_hash != expected:
                    number += 1
                    expected = hash_of(version(number))
                found = run.report.status, run.report.protocol_hash, paid(state)
                assert found == ("completed", expected, number % 3 + 1)
            except Exception:
                self.wrong[place] += 1
                traceback.print_exc()
            else:
                self._reached[number * WORKERS + place] = (
                    self._reached[number * WORKERS + place] or time.monotonic()
                )
