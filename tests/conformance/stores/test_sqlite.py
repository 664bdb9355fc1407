import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from governor.errors import StoreError
from governor.stores import open_store
from governor.stores.base import Claim
from governor.stores.sqlite import connection
from tests.conformance.stores.samples import DAY, run, step

FILE = Path("runs.db")


@pytest.fixture
def store(clock):
    with closing(open_store(f"sqlite:///{FILE}", clock=clock)) as store:
        yield store


def sql(statement):
    with closing(sqlite3.connect(FILE, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def counts(*tables):
    return [sql(f"SELECT count(*) FROM {table}")[0][0] for table in tables]


def assert_refused_untouched(store, message):
    before = FILE.read_bytes()
    for use in lambda: store.summaries(1), lambda: store.write([run()]):
        with pytest.raises(StoreError, match=message):
            use()
    assert (FILE.read_bytes(), list(Path().iterdir())) == (before, [FILE])


def test_a_new_file_has_format_1_and_a_write_ahead_log(store):
    store.write([run()])
    assert sql("SELECT * FROM pragma_user_version, pragma_journal_mode") == [(1, "wal")]


def test_a_newer_format_is_not_modified(store):
    store.write([run()])
    store.close()
    sql("PRAGMA user_version = 2")
    assert_refused_untouched(store, r"has format 2.*Upgrade")


def test_another_database_is_not_modified(store):
    sql("CREATE TABLE checkpoints (id)")
    assert_refused_untouched(store, "not a Governor store")


@pytest.mark.parametrize("content", [b"task: brief\n" * 99, b"\n"], ids=["text", "one byte"])
def test_another_kind_of_file_is_not_modified(store, content):
    FILE.write_bytes(content)
    assert_refused_untouched(store, "not a Governor store")


def test_a_path_that_cannot_be_a_file_is_a_store_error(store):
    FILE.mkdir()
    with pytest.raises(StoreError, match="is a folder"):
        store.summaries(1)
    Path("file").touch()
    with pytest.raises(StoreError, match="file/runs"):
        open_store("sqlite:///file/runs.db").summaries(1)


def test_a_damaged_run_is_a_store_error(store):
    store.write([run(steps=[step(1)])])
    sql("UPDATE steps SET step = '{'")
    with pytest.raises(StoreError, match="damaged"):
        store.report("r")


def test_a_file_that_stays_locked_is_a_store_error_until_it_is_free(store, monkeypatch):
    monkeypatch.setattr(connection, "_BUSY_TIMEOUT_SECONDS", 0.01)
    store.write([run("a")])
    with closing(sqlite3.connect(FILE)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="locked"):
            store.write([run("b")])
        assert len(store.summaries(5)) == 1
    store.write([run("b")])
    assert len(store.summaries(5)) == 2


def test_threads_leave_no_file_open(store):
    for number in range(30):
        thread = threading.Thread(target=store.write, args=[[run(str(number))]])
        thread.start()
        thread.join()
    assert [file.path for file in psutil.Process().open_files()].count(str(FILE.resolve())) == 1
    assert len(store.summaries(99)) == 30


def test_writing_deletes_expired_rows_in_batches(store, clock):
    store.write([run("long", [step(n) for n in range(2500)]), run("kept", [step(0)], retention=9 * DAY)])
    store.put("old", {"k": b""}, ttl=1)
    store.put("kept", {"k": b""})
    for window in "hour", None:
        store.hold("t", str(window), [Claim("usd", 1, 9, window)], 30)
        store.settle("t", str(window), {})
    store.reserve_rate_slot("t", "k", "turn", calls=1, period=1, max_wait=0)
    clock.time += DAY
    store.write([])
    assert counts("runs", "steps") == [2, 1501]
    store.write([])
    store.write([])
    assert counts("runs", "steps", "records", "caps", "spaces", "holds", "turns") == [1, 1, 1, 1, 0, 0, 0]


def test_the_work_for_a_call_does_not_grow_with_history(store):
    def use(number):
        name = str(number)
        store.hold("t", name, [Claim(name, 1, 9, "day")], 30)
        store.settle("t", name, {name: 1})
        store.reserve_rate_slot("t", "k", name, calls=1, period=1, max_wait=DAY)
        store.put(name, {"k": b""}, ttl=60)
        store.write([run(name, [step(number)], second=number)])
        (
            store.summaries(1),
            store.summaries(1, task="brief"),
            store.find_run_by_span(name),
            store.get(name, "k"),
        )

    def instructions(number):
        seen = []
        with store._database.transaction(write=False) as db:
            db.set_progress_handler(lambda: seen.append(1), 1)
        use(number)
        db.set_progress_handler(None, 1)
        return len(seen)

    use(0)
    early = instructions(1)
    for number in range(2, 200):
        use(number)
    assert instructions(200) < 1.1 * early
