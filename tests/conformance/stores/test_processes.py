"""One store under many processes, by the real clock."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from governor.stores import open_store
from governor.stores.base import Balance, Claim
from tests.conformance.stores.samples import run, step
from tests.support.redis import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def in_processes(work, count):
    """What `work(number)` returns in each of so many forks, which start it at the same moment."""
    barrier, results = FORK.Barrier(count), FORK.SimpleQueue()

    def main(number):
        barrier.wait(60)
        results.put(work(number))

    processes = [FORK.Process(target=main, args=[number], daemon=True) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * count
    return [results.get() for _ in processes]


@pytest.fixture
def shared(shared_url):
    with closing(open_store(shared_url)) as store:
        yield store


def test_of_100_holds_at_once_with_room_for_5_exactly_5_are_granted(shared_url, shared):
    def hold_20(number):
        store = open_store(shared_url)
        with ThreadPoolExecutor(20) as pool:
            answers = pool.map(
                lambda n: store.hold("t", f"{number}-{n}", [Claim("usd", 10, 59)], 600), range(20)
            )
        return sum(answer.ok for answer in answers)

    assert sum(in_processes(hold_20, 5)) == 5
    assert shared.balances() == {"t": [Balance("usd", 59, 0, 50)]}


def test_a_rate_limit_holds_across_processes(shared):
    def take_10(number):
        waits = [
            shared.reserve_rate_slot("t", "k", f"{number}-{n}", calls=7, period=600, max_wait=0)
            for n in range(10)
        ]
        return waits.count(0)

    assert sum(in_processes(take_10, 4)) == 7


def test_the_hold_of_a_killed_process_ends_once(shared):
    def hold_and_die():
        shared.hold("t", "h", [Claim("usd", 10, 100), Claim("slot", 1, 1, spends=False)], 0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=hold_and_die)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    wait_until(lambda: shared.hold("t", "next", [Claim("slot", 1, 1, spends=False)], 600).ok, "the slot")
    assert in_processes(lambda _: shared.settle("t", "h", {"usd": 3}).ok, 3) == [False] * 3
    assert shared.balances() == {"t": [Balance("usd", 100, 10, 0)]}


def test_forks_of_a_busy_process_can_use_its_store(shared):
    done = threading.Event()

    def count():
        shared.update("s", "count", lambda old: b"%d" % (int(old or 0) + 1))

    def count_until_done():
        times = 0
        while not done.wait(0.0005):
            count()
            times += 1
        return times

    def child(number):
        for n in range(10):
            shared.write([run(f"r{number}", [step(n)])])
            count()

    count()
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(count_until_done)
        try:
            in_processes(child, 4)
        finally:
            done.set()
    assert int(shared.get("s", "count")) == 1 + 40 + parent.result()
    assert [len(shared.report(f"r{number}").steps) for number in range(4)] == [10] * 4


def test_a_fork_keeps_writing_after_its_parent_has_closed_the_store(shared):
    opened, closed = FORK.Event(), FORK.Event()

    def child():
        shared.put("s", {"before": b"1"})
        opened.set()
        closed.wait(60)
        shared.put("s", {"after": b"1"})

    shared.put("s", {"parent": b"1"})
    process = FORK.Process(target=child)
    process.start()
    opened.wait(60)
    shared.close()
    closed.set()
    process.join(60)
    assert set(shared.get_all("s")) == {"parent", "before", "after"}


@pytest.mark.slow
def test_processes_that_create_one_file_at_once_all_succeed(tmp_path):
    for race in range(10):
        url = f"sqlite:///{tmp_path}/{race}/governor.db"
        in_processes(lambda number, url=url: open_store(url).write([run(str(number))]), 6)
        assert len(open_store(url).summaries(10)) == 6
