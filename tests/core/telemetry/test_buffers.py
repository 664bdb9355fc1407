import gc
import sqlite3
import threading
import weakref
from contextlib import closing

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from governor import Governor
from governor.errors import StoreError
from governor.telemetry import batch_queue
from governor.telemetry.batch_queue import BatchQueue
from governor.testing import ScriptedModel
from tests.support.redis import wait_until

PATIENCE = 120


def echo(text: str) -> str:
    """Echo."""
    return text


def refuse(*args):
    raise StoreError("It is down.")


def test_a_queue_is_bounded_in_bytes_and_counts_what_it_drops(caplog):
    delivered, works = [], threading.Event()
    queue = BatchQueue("items", lambda batch: delivered.extend(batch) if works.is_set() else refuse(), 1)
    queue.byte_limit = 1000
    for n in range(10):
        queue.put(n, 250)
    queue.put("end", 10, essential=True)
    works.set()
    queue.flush(force=True)
    queue.put("later", 900)
    queue.flush(force=True)
    assert (delivered, queue.dropped) == ([0, 1, 2, 3, "end", "later"], 6)
    assert "6 items were dropped" in caplog.text


@pytest.mark.parametrize(("limit", "byte_limit"), [(4, 10**6), (100, 1000)])
def test_a_batch_of_items_is_kept_as_far_as_it_fits(limit, byte_limit):
    delivered, works = [], threading.Event()
    queue = BatchQueue("items", lambda batch: delivered.extend(batch) if works.is_set() else refuse(), 1)
    queue.limit, queue.byte_limit = limit, byte_limit
    for items in ([0], [1, 2], [3, 4, 5]):
        queue.put_all(items, [250] * len(items))
    works.set()
    queue.flush(force=True)
    assert (delivered, queue.dropped) == ([0, 1, 2, 3], 2)


def test_large_items_are_delivered_without_waiting_for_the_interval(monkeypatch):
    monkeypatch.setattr(batch_queue, "INTERVAL", 3600)
    delivered = []
    queue = BatchQueue("items", delivered.extend, 1)
    for n in range(2):
        queue.put(n, batch_queue.BATCH_BYTES // 2)
    wait_until(lambda: delivered == [0, 1], "the batch")


def test_waiting_records_do_not_keep_their_run_alive(drive):
    with Governor(store="memory://") as gov:
        gov._engine.store.write = refuse
        with gov.run() as block:
            drive.invoke(gov.tool(echo), {"text": "hello"})
        run, run_id = weakref.ref(block._run), block.id
        del block
        wait_until(lambda: (gc.collect(), run() is None)[1], "the run to be freed")
        del gov._engine.store.write
        assert [step.id for step in gov.report(run_id).steps] == ["echo#1"]


def test_runs_do_not_wait_for_a_locked_file_and_are_stored_later(drive, tmp_path, monkeypatch):
    path = tmp_path / "runs.db"
    with Governor(store=f"sqlite:///{path}") as gov:
        tool = gov.tool(echo)
        drive.invoke(tool, {"text": "hello"})
        gov.runs()
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            drive.invoke(tool, {"text": "hello"})
            # A run that waited now would last until the write had failed.
            monkeypatch.setattr(batch_queue, "BRIEF_WAIT_SECONDS", 3600)
            for _ in range(3):
                drive.invoke(tool, {"text": "hello"})
            assert not gov._engine.client.down
        assert [(run.status, run.step_count) for run in gov.runs()] == [("completed", 1)] * 5


def test_a_completed_turn_of_a_thread_does_not_wait_for_its_records(drive):
    with Governor(store="memory://") as gov:
        write, may_write, written = gov._engine.store.write, threading.Event(), []
        gov._engine.store.write = lambda runs: (may_write.wait(PATIENCE), write(runs), written.append(runs))
        gov._engine.recorder.records._max_wait = PATIENCE
        agent = gov.wrap(create_agent(ScriptedModel(["Done."]), checkpointer=InMemorySaver()))
        drive.invoke(agent, {"messages": ["Hello."]}, {"configurable": {"thread_id": "t"}})
        assert not written
        may_write.set()
        assert [run.status for run in gov.runs()] == ["completed"]


def test_a_named_run_waits_for_its_records(drive, monkeypatch):
    monkeypatch.setattr(batch_queue, "BRIEF_WAIT_SECONDS", 0)
    with Governor(store="memory://") as gov:
        gov._engine.recorder.records._max_wait = gov._engine.recorder._steps._max_wait = PATIENCE
        with gov.run(id="named"):
            drive.invoke(gov.tool(echo), {"text": "hello"})
        assert gov._engine.store.summary("named").status == "completed"
