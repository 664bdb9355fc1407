"""Workers that are forked from a busy parent, and processes that end without closing their Governor."""

import asyncio
import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from governor.util.threads import cached_property
from tests.integration.fleet.support import (
    HELLO,
    PATIENCE,
    TEN,
    given,
    ledger,
    pay_tool,
    protocol,
    shopper,
    stored,
    workers,
)
from tests.support.paths import ROOT


def test_a_worker_forked_while_another_thread_computes_a_cached_property():
    began, may_end = threading.Event(), threading.Event()

    class Lazy:
        def __init__(self, compute):
            self.compute = compute

        @cached_property
        def value(self):
            return self.compute()

    slow = Lazy(lambda: began.set() or may_end.wait())
    with ThreadPoolExecutor() as pool:
        value = pool.submit(lambda: slow.value)
        try:
            assert began.wait(PATIENCE)
            with workers(lambda: Lazy(int).value) as (worker,):
                pass
        finally:
            may_end.set()
    assert (worker.exitcode, value.result()) == (0, True)


def test_workers_forked_in_the_middle_of_other_threads_work(url, govern, drive):
    gov = govern(protocol({"per": "who", "total": 100_000}, max_concurrent=50), url)
    agent, enough, parents = shopper(gov), threading.Event(), []
    drive.invoke(agent, HELLO, given(who="parent"))

    def keep_busy():
        while not enough.is_set():
            parents.append(agent.invoke(HELLO, given(who="parent")))

    def work():
        agent.invoke(HELLO, given(who="child"))
        asyncio.run(agent.ainvoke(HELLO, given(who="child")))

    with ThreadPoolExecutor() as pool:
        busy = [pool.submit(keep_busy) for _ in range(2)]
        try:
            with workers(*[work] * 4):
                pass
        finally:
            enough.set()
    assert [thread.result() for thread in busy] == [None, None]
    gov.close()
    runs, made = stored(url), len(parents) + 1
    assert ledger(url) == {"parent": (made, 0), "child": (8, 0)}
    assert Counter((run.labels["who"], run.status, len(run.steps)) for run in runs) == {
        ("parent", "completed", 6): made,
        ("child", "completed", 6): 8,
    }
    spans = [step.span_id for run in runs for step in run.steps]
    assert len(set(spans)) == len(spans)


def test_a_child_neither_writes_its_parents_records_nor_ends_its_holds(url, govern):
    gov, parent = govern(protocol(TEN), url), os.getpid()
    store, calling, go = gov._engine.store, threading.Event(), threading.Event()
    write = store.write
    store.write = lambda runs: (os.getpid() != parent or go.wait(PATIENCE), write(runs))
    slow = gov.wrap(pay_tool(lambda: (calling.set(), go.wait(PATIENCE))))
    with ThreadPoolExecutor() as pool:
        pool.submit(slow.invoke, {}, given(who="parent"))
        assert calling.wait(PATIENCE)
        with workers(lambda: gov.wrap(pay_tool()).invoke({}, given(who="child"))):
            pass
        seen = [run.labels["who"] for run in stored(url)], ledger(url)
        go.set()
    assert seen == (["child"], {"shop": (1, 1)})
    assert (len(gov.runs()), ledger(url)) == (2, {"shop": (2, 0)})


SCRIPT = """
import gc, multiprocessing, sys

def work(url, name):
    from governor import StoreError, Governor
    from tests.integration.fleet.support import TEN, protocol, writer

    gov = Governor(protocol(TEN), store=url)
    store = gov._engine.store

    def fail_once(method):
        def fail(*args):
            delattr(store, method)
            raise StoreError("A passing fault.")
        setattr(store, method, fail)

    fail_once("write")
    fail_once("settle")
    with gov.run(id=name):
        gov.wrap(writer(1, 5)).invoke("hello")

if __name__ == "__main__":
    import tests.integration.fleet.support, governor_langchain.wrap.dispatch
    multiprocessing.set_forkserver_preload(["tests.integration.fleet.support", "governor_langchain.wrap.dispatch"])
    for method in "fork", "forkserver":
        worker = multiprocessing.get_context(method).Process(target=work, args=(sys.argv[1], method))
        worker.start()
        worker.join()
    work(sys.argv[1], "script")
    gc.collect()
"""


def test_what_is_still_to_deliver_arrives_when_a_script_or_a_worker_ends(url, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "script.py", url], env=environment, check=True, timeout=2 * PATIENCE)
    runs = {run.id: (run.status, len(run.steps)) for run in stored(url)}
    assert runs == dict.fromkeys(["fork", "forkserver", "script"], ("completed", 1))
    assert ledger(url) == {"shop": (3, 0)}
