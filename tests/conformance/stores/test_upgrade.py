"""A SQLite file of the first release gains the later tables in one step, and that release can still use it."""

import multiprocessing
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from governor.errors import StoreError
from governor.queries.filters import RunFilter
from governor.queries.finder import RunFinder
from governor.stores import open_store
from governor.stores.sqlite import schema
from tests.compat.dumps import load_sqlite

FILE = Path("released.db")
RELEASED_RUNS = 39


@pytest.fixture(autouse=True)
def released_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_sqlite("sqlite/store.sql", FILE)


def sql(statement):
    with closing(sqlite3.connect(FILE, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def count_runs():
    with closing(open_store(f"sqlite:///{FILE}")) as store:
        return len(store.summaries(100))


def test_an_upgrade_changes_nothing_that_the_first_release_reads():
    definitions = sql("SELECT type, name, sql FROM sqlite_master")
    rows = {name: sql(f"SELECT * FROM {name}") for kind, name, _ in definitions if kind == "table"}
    assert count_runs() == RELEASED_RUNS
    assert set(definitions) < set(sql("SELECT type, name, sql FROM sqlite_master"))
    assert {name: sql(f"SELECT * FROM {name}") for name in rows} == rows
    assert (sql("PRAGMA user_version"), sql("SELECT * FROM revisions")) == ([(1,)], [(2,)])


def test_processes_that_open_it_together_upgrade_it_once():
    def open_with_the_others():
        barrier.wait()
        assert count_runs() == RELEASED_RUNS

    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(6)
    processes = [context.Process(target=open_with_the_others) for _ in range(6)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 6
    assert sql("SELECT * FROM revisions") == [(2,)]


def test_what_the_first_release_writes_and_deletes_afterwards_reaches_the_index():
    def found(status):
        return [run.id for run in RunFinder(store).entries(RunFilter(task="sales", status=status))]

    with closing(open_store(f"sqlite:///{FILE}")) as store:
        assert (len(found("completed")), found("failed")) == (13, [])
        sql(
            "INSERT OR REPLACE INTO runs SELECT number, id, task, span_id, started_at, expires_at, "
            "json_set(summary, '$.status', 'failed') FROM runs WHERE id = 'sales-3'"
        )
        sql("DELETE FROM runs WHERE id = 'sales-4'")
        assert (len(found("completed")), found("failed")) == (11, ["sales-3"])


def test_an_upgrade_that_fails_half_way_leaves_nothing_and_is_tried_again(monkeypatch):
    before, statements = sql("SELECT * FROM sqlite_master"), schema._statements
    with monkeypatch.context() as patch:
        patch.setattr(schema, "_statements", lambda name: [*statements(name), "SELECT * FROM missing"])
        with pytest.raises(StoreError, match="missing"):
            count_runs()
    assert sql("SELECT * FROM sqlite_master") == before
    assert count_runs() == RELEASED_RUNS


def test_a_file_that_cannot_be_written_is_queried_as_it_is(monkeypatch):
    before, connect = FILE.read_bytes(), sqlite3.connect
    # Not by its permissions, which do not bind root.
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, **options: connect(f"file:{path}?mode=ro", uri=True, **options)
    )
    with closing(open_store(f"sqlite:///{FILE}")) as store:
        assert RunFinder(store).count(RunFilter(task="sales", suspect=True)) == 1
        with pytest.raises(StoreError, match="readonly"):
            store.put("s", {"k": b""})
    assert FILE.read_bytes() == before


def test_a_later_revision_can_be_used():
    count_runs()
    sql("INSERT INTO revisions VALUES (3)")
    assert count_runs() == RELEASED_RUNS
