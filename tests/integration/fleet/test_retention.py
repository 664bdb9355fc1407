"""Nothing that a run leaves in a store outlasts `telemetry.retention` and `execution.state_retention`."""

import re
import sqlite3
from contextlib import closing, suppress

from langgraph.checkpoint.memory import InMemorySaver

from governor.testing import FakeClock
from tests.integration.fleet.support import APPROVE, HELLO, demanding, given, shopper


def leave_every_kind_of_record(gov):
    """Runs that completed, failed and still wait, with their threads, caches, journals, tapes and questions."""
    errors = [None, ConnectionError(), ValueError()]

    def flaky():
        if error := errors.pop(0):
            raise error

    agent = shopper(gov, flaky, checkpointer=InMemorySaver())
    for thread in "completed", "degraded", "failed":
        agent.invoke(HELLO, given(thread))
        with suppress(ValueError):
            agent.invoke(APPROVE, given(thread))
    agent.invoke(HELLO, given("waiting"))
    assert not errors
    gov.close()


def kept_for(seconds):
    rules = demanding(approval=True, grounded=["id"])
    rules["telemetry"]["retention"] = f"{seconds} seconds"
    return rules | {"execution": {"state_retention": f"{seconds} seconds"}}


def lasting(names):
    """Without those that are meant to last: pinned tool definitions, and what is known of each task."""
    return [name for name in names if not re.search("pins|tasks|task( |%20)rules", name)]


def test_on_sqlite(govern, sqlite_url, tmp_path):
    clock = FakeClock()
    gov = govern(kept_for(3600), sqlite_url, clock=clock)
    leave_every_kind_of_record(gov)

    def column(query):
        with closing(sqlite3.connect(tmp_path / "governor.db")) as db:
            return [value for (value,) in db.execute(query)]

    assert sorted(run.status for run in gov.runs()) == ["completed", "completed", "failed", "waiting"]
    assert len(lasting(column("SELECT DISTINCT space FROM records"))) > 8
    clock.advance(3601)
    assert gov.runs() == []
    with gov.run(id="later"):  # Rows are deleted while runs are written.
        pass
    assert column("SELECT id FROM runs") == ["later"]
    assert lasting(column("SELECT space FROM records")) == []
    assert [column(f"SELECT count(*) FROM {table}") for table in ("steps", "holds", "turns")] == [[0]] * 3


def test_on_redis(govern, redis_server, redis_url):
    leave_every_kind_of_record(govern(kept_for(3600), redis_url))
    lives = {key.decode(): redis_server.admin.ttl(key) for key in redis_server.admin.scan_iter()}
    assert len(lasting(key for key in lives if "{space:" in key)) > 8
    endless = sorted(lasting(key for key, seconds in lives.items() if not 0 <= seconds <= 3600))
    accounting = [f"governor:{{task:shop}}:{part}" for part in ("caps", "listed", "spend")]
    assert endless == ["governor:format", "governor:ledgers", *accounting]
