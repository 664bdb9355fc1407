"""A store that cannot be written at all is reported once, and breaks no run that can do without it."""

import logging
import os
import resource
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.integration.fleet.support import (
    HELLO,
    TEN,
    logged,
    outcome,
    pay_tool,
    protocol,
    shopper,
    stored,
    workers,
)
from tests.support.redis import RedisServer, wait_until
from tests.support.store_fixtures import require

NOBODY = 65534


def assert_reported_once(govern, url, cause, caplog):
    gov = govern(protocol(), url)
    assert [outcome(shopper(gov).invoke, HELLO) for _ in range(3)] == ["ok"] * 3
    gov._engine.recorder.flush(force=True)
    (line,) = logged(caplog)
    assert cause in line and url in line
    assert not any(record.exc_info for record in caplog.records)
    caplog.set_level(logging.CRITICAL, "governor")
    assert outcome(govern(protocol(TEN), url).wrap(pay_tool()).invoke, {}) == "STORE_UNAVAILABLE"
    return gov


def test_a_read_only_folder(govern, caplog):
    shopper(govern(protocol(), "memory://")).invoke(HELLO)  # Imports what another user may not read.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o555)

        def work():
            if os.getuid() == 0:  # who may write anywhere
                os.setuid(NOBODY)
            assert_reported_once(govern, f"sqlite:///{folder}/governor.db", "unable to open", caplog)

        with workers(work):
            pass


def test_a_file_that_cannot_grow(govern, sqlite_url, caplog):
    def work():
        most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, most[1]))
        try:
            assert_reported_once(govern, sqlite_url, "disk", caplog)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, most)
        wait_until(lambda: len(stored(sqlite_url)) == 4, "the records, now that there is room")

    with workers(work):
        pass


def test_a_file_of_a_newer_format(govern, sqlite_url, tmp_path, caplog):
    assert stored(sqlite_url) == []
    with closing(sqlite3.connect(tmp_path / "governor.db")) as db:
        db.execute("PRAGMA user_version = 2")
    assert_reported_once(govern, sqlite_url, "Upgrade langgraph-governor", caplog)


@pytest.mark.parametrize(
    ("command", "cause"),
    [("CONFIG SET maxmemory 1", "maxmemory"), ("SET governor:format 2", "Upgrade langgraph-governor")],
    ids=["full", "newer"],
)
def test_a_redis_that_answers_but_takes_nothing(govern, caplog, command, cause):
    require("redis-server")
    with RedisServer() as server:
        server.admin.execute_command(*command.split())
        assert_reported_once(govern, server.url, cause, caplog)
