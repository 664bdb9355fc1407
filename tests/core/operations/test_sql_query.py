import asyncio
import datetime
import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import StaticPool, create_engine, event

from governor import ProtocolError
from governor.operations import sql_query
from tests.support.postgres import PostgresServer, postgres_program
from tests.support.redis import wait_until
from tests.support.store_fixtures import require

COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
ENDLESS = COUNTING + "SELECT count(*) AS endless FROM n"
LIFT = (
    "CREATE OR REPLACE FUNCTION lift(text) RETURNS text LANGUAGE sql AS 'SELECT set_config($1, NULL, true)'"
)
SALES = [(1, "north", 10), (2, "south", 20), (3, "o'hare", 30)]


@pytest.fixture(scope="session")
def postgres():
    require(postgres_program())
    with PostgresServer() as server:
        yield server


class Shop:
    def __init__(self, url):
        self.url = url
        self.engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        self.do("DROP TABLE IF EXISTS sales")
        self.do("CREATE TABLE sales (id integer PRIMARY KEY, region text, amount integer)")
        self.do("INSERT INTO sales VALUES (1, 'north', 10), (2, 'south', 20), (3, 'o''hare', 30)")

    def do(self, statement):
        with self.engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def query(self, **settings):
        return sql_query({"shop": self.url}, **settings)

    @property
    def sales(self):
        return self.do("SELECT * FROM sales ORDER BY id")


@pytest.fixture
def lite():
    yield (shop := Shop("sqlite:///shop.db"))
    shop.engine.dispose()


@pytest.fixture
def pg(postgres):
    yield (shop := Shop(postgres.url))
    shop.engine.dispose()


@pytest.fixture(params=["lite", "pg"])
def shop(request):
    return request.getfixturevalue(request.param)


def idle():
    return not any(thread.name == "governor-canceller" for thread in threading.enumerate())


def test_parameters_are_bound_and_rows_are_dicts(shop, call):
    query, text = shop.query(), "SELECT id, amount FROM sales WHERE region = :region"
    found = call(query, query=text, params={"region": "o'hare"})
    assert found == {"status": "success", "data": [{"id": 3, "amount": 30}]}
    assert call(query, query=text, params={"region": "' OR 1=1 --"})["data"] == []


@pytest.mark.parametrize(
    ("text", "params", "values"),
    [
        ("SELECT id FROM sales WHERE id IN :ids ORDER BY id;", {"ids": [1, 3]}, [1, 3]),
        ("SELECT id FROM sales WHERE id not in ( :ids )", {"ids": [1, 3]}, [2]),
        ("SELECT id FROM sales WHERE id IN (:id)", {"id": 2}, [2]),
        ("SELECT id FROM sales WHERE id IN :ids", {"ids": []}, []),
        ("SELECT id FROM sales WHERE region LIKE 'no%' AND id = :id", {"id": 1}, [1]),
        ("SELECT id FROM sales WHERE region LIKE 'no%'", None, [1]),
        ("""SELECT '{"a":1} :id 12:30 a\\:b' -- it's :late\n""", {"id": 1}, ['{"a":1} :id 12:30 a\\:b']),
        ("/* :why? */ SELECT 'it''s :x' ;\n", {}, ["it's :x"]),
    ],
)
def test_queries_as_people_write_them(shop, text, params, values):
    answer = shop.query()(query=text, params=params)
    assert [value for row in answer["data"] for value in row.values()] == values


def test_postgres_casts_arrays_and_quotes(pg):
    text = r"SELECT :n::int + 1 AS n, 2 = ANY(:ids) AS has, $$ :x $$ AS a, E'\' :y' AS b, :day::date AS day"
    answer = pg.query()(query=text, params={"n": "4", "ids": [1, 2], "day": datetime.date(2024, 2, 1)})
    assert answer["data"] == [{"n": 5, "has": True, "a": " :x ", "b": "' :y", "day": "2024-02-01"}]


def test_values_are_json(pg, lite):
    values = {
        "19.99::numeric": 19.99,
        "20.00::numeric": 20.0,
        "12345678901234567890::numeric": 12345678901234567890,
        "'NaN'::numeric": "NaN",
        "'-inf'::float": "-Infinity",
        "timestamp '2024-02-01 10:30'": "2024-02-01T10:30:00",
        "interval '36 hours'": "P1DT12H",
        "'00000000-0000-0000-0000-000000000001'::uuid": "00000000-0000-0000-0000-000000000001",
        "'\\xfffe'::bytea": "//4=",
        "ARRAY[1.5, NULL]": [1.5, None],
        "'{\"a\":[1]}'::jsonb": {"a": [1]},
        "int4range(1, 5)": "[1, 5)",
    }
    columns = ", ".join(f"{each} AS c{at}" for at, each in enumerate(values))
    [row] = pg.query()(query=f"SELECT {columns}")["data"]
    assert json.dumps(list(row.values())) == json.dumps(list(values.values()))
    assert lite.query()(query="SELECT x'fffe' AS a, 1e999 AS b")["data"] == [{"a": "//4=", "b": "Infinity"}]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"query": "SELECT :a"}, "TOOL_CALL_INVALID .*params has no a"),
        (
            {"query": "SELECT a.id, b.id FROM sales a, sales b"},
            "TOOL_CALL_INVALID .*Two columns are named id",
        ),
        ({"query": "SELECT nope FROM sales"}, "EXECUTION_ERROR .*nope"),
        ({"query": "SELECT 1", "database": "other"}, "TOOL_CALL_INVALID .*shop"),
        ({"query": "SELECT 1", "params": [1]}, "TOOL_CALL_INVALID .*params"),
        ({"query": " "}, "TOOL_CALL_INVALID .*one SELECT"),
    ],
)
def test_a_bad_call_says_what_to_change(shop, args, words):
    answer = shop.query()(**args)
    assert re.match(words, f"{answer['code']} {answer['error_message']}")


def test_databases_are_selected_by_name(lite, pg):
    query = sql_query({"old": lite.url, "new": pg.engine})
    pg.do("DELETE FROM sales WHERE id = 1")
    count = "SELECT count(*) AS n FROM sales"
    assert [query(query=count, database=name)["data"] for name in ("old", "new")] == [[{"n": 3}], [{"n": 2}]]
    assert "database: is required" in query(query=count)["error_message"]
    assert "old (sqlite), new (postgresql)" in query.as_tool().description


# Read-only


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM sales",
        "UPDATE sales SET amount = 0 RETURNING id",
        "DROP TABLE sales",
        "CREATE TEMP TABLE t (a integer)",
        "WITH one AS (SELECT 1) DELETE FROM sales",
        "COMMIT",
    ],
)
def test_a_write_is_refused(shop, statement):
    answer = shop.query()(query=statement)
    assert (answer["code"], "read-only" in answer["error_message"]) == ("TOOL_CALL_INVALID", True)
    assert shop.sales == SALES


@pytest.mark.parametrize(
    "statement",
    [
        "PRAGMA query_only = 0",
        "PRAGMA journal_mode = WAL",
        "PRAGMA page_size = 512",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
        "SELECT load_extension('other')",
        "SELECT 1; DELETE FROM sales",
    ],
)
def test_sqlite_read_only_cannot_be_switched_off(lite, statement):
    query = sql_query({"shop": lite.engine})
    assert query(query=statement)["status"] == query(query="DELETE FROM sales")["status"] == "error"
    assert lite.sales == SALES
    assert [path.name for path in Path().iterdir()] == ["shop.db"]


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize(
    "statement",
    [
        "SELECT 1; COMMIT; DELETE FROM sales",
        "SET TRANSACTION READ WRITE",
        "WITH gone AS (DELETE FROM sales RETURNING id) SELECT * FROM gone",
        "SELECT * INTO copied FROM sales",
        "SELECT * FROM sales FOR UPDATE",
        "SELECT wipe()",
        "SELECT nextval('tickets')",
        "SELECT set_config('transaction_read_only', 'off', true), wipe()",
        "SELECT set_config('transaction_read_only', NULL, true), wipe()",
        "SELECT set_config('transaction_read_only', NULL, true), nextval('tickets')",
        "SELECT query_to_xml('SELECT set_' || 'config(''transaction_read_only'', NULL, true)', true, true, '')",
        "SELECT lift('transaction_read_only'), wipe()",
        "DO $$ BEGIN DELETE FROM sales; END $$",
    ],
)
def test_postgres_read_only_cannot_be_switched_off(pg, statement, autocommit):
    pg.do("CREATE OR REPLACE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM sales RETURNING 1'")
    pg.do(LIFT)
    pg.do("DROP SEQUENCE IF EXISTS tickets; CREATE SEQUENCE tickets")
    engine = pg.engine.execution_options(isolation_level="AUTOCOMMIT") if autocommit else pg.engine
    assert sql_query({"shop": engine})(query=statement)["status"] == "error"
    assert pg.sales == SALES
    assert pg.do("SELECT is_called FROM tickets") == [(False,)]


def test_the_sqlite_schema_can_still_be_inspected(lite):
    lite.do("CREATE VIRTUAL TABLE notes USING fts5(body)")
    lite.do("INSERT INTO notes VALUES ('late refund')")
    query = lite.query()
    for text in ("PRAGMA table_info(sales)", "SELECT name FROM pragma_table_info('sales')"):
        assert [row["name"] for row in query(query=text)["data"]] == ["id", "region", "amount"]
    assert query(query="SELECT value FROM json_each('[7]')")["data"] == [{"value": 7}]
    assert query(query="SELECT body FROM notes WHERE notes MATCH 'refund'")["data"] == [
        {"body": "late refund"}
    ]


def test_the_applications_engine_is_left_as_it_was(shop):
    query = sql_query({"shop": shop.engine}, timeout_seconds=0.3)
    answers = [query(query=text)["status"] for text in ("SELECT 1", "DELETE FROM sales", ENDLESS)]
    assert answers == ["success", "error", "error"]
    wait_until(lambda: not shop.engine.pool.checkedout(), "the connection to come back")
    shop.do("DELETE FROM sales")
    assert shop.sales == []


def test_a_missing_sqlite_file_is_not_made():
    assert "no database file" in sql_query({"shop": "sqlite:///typo.db"})(query="SELECT 1")["error_message"]
    assert not Path("typo.db").exists()


def test_one_connection_in_memory_serves_many_threads():
    engine = create_engine("sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False})
    query = sql_query({"shop": engine})
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda n: query(query="SELECT :n AS n", params={"n": n}), range(40)))
    assert [answer["data"] for answer in answers] == [[{"n": n}] for n in range(40)]


# Writing


def test_writing_is_opt_in_and_is_not_idempotent(shop, call):
    query = shop.query(read_only=False)
    assert (query.idempotent, shop.query().idempotent) == (False, True)
    changed = call(query, query="UPDATE sales SET amount = :to WHERE id < 3", params={"to": 0})
    assert changed["data"] == [{"rows_affected": 2}]
    assert call(query, query="DELETE FROM sales WHERE id = 3 RETURNING id")["data"] == [{"id": 3}]
    assert call(query, query="SELECT count(*) AS n FROM sales")["data"] == [{"n": 2}]
    assert shop.sales == [(1, "north", 0), (2, "south", 0)]


@pytest.mark.parametrize("start", ["", "WITH one AS (SELECT 1) "])
def test_a_write_that_fails_is_not_committed(shop, start):
    answer = shop.query(read_only=False, max_rows=2)(query=f"{start}DELETE FROM sales RETURNING id")
    assert answer["code"] == "OUTPUT_INVALID"
    assert shop.sales == SALES


def test_a_write_that_ends_late_is_not_committed(lite):
    event.listen(lite.engine, "after_cursor_execute", lambda *args: "DELETE" in args[2] and time.sleep(0.4))
    query = sql_query({"shop": lite.engine}, read_only=False, timeout_seconds=0.2)
    assert query(query="DELETE FROM sales")["code"] == "TIMEOUT"
    wait_until(lambda: not lite.engine.pool.checkedout(), "the connection to come back")
    assert lite.sales == SALES


# Limits


def test_too_many_rows_fail_without_being_read(shop, failure, call):
    assert len(call(shop.query(max_rows=3), query="SELECT * FROM sales")["data"]) == 3
    said = failure(shop.query(max_rows=3), query=COUNTING + "SELECT i FROM n")
    assert said.startswith("OUTPUT_INVALID")
    assert "max_rows, 3. Add a LIMIT" in said


def test_a_timeout_ends_the_statement(shop, failure):
    assert failure(shop.query(timeout_seconds=0.2), query=ENDLESS).startswith("TIMEOUT")
    wait_until(idle, "the statement to end", 10)


def test_postgres_cancels_a_query_that_disables_its_timeout(pg, governor):
    gov = governor({"tools": {"sql_query": {"constraints": {"timeout_seconds": 0.3}}}})
    pg.do(LIFT)
    with gov.run():
        answer = pg.query()(query="SELECT lift('statement_timeout'), pg_sleep(60)")
    assert answer["code"] == "TIMEOUT"
    busy = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    wait_until(lambda: not pg.do(busy), "the server to stop", 10)


async def test_async_queries_do_not_wait_for_each_other():
    engine, together = create_engine("sqlite:///shop.db", pool_size=40), threading.Barrier(40, timeout=10)
    event.listen(engine, "connect", lambda raw, _: raw.create_function("meet", 0, together.wait))
    query = sql_query({"shop": engine})
    answers = await asyncio.gather(*(query.acall(query="SELECT meet() AS n") for _ in range(40)))
    engine.dispose()
    assert {each["data"][0]["n"] for each in answers} == set(range(40))


async def test_cancelling_the_task_ends_the_statement(shop):
    task = asyncio.create_task(shop.query(timeout_seconds=None).acall(query=ENDLESS))
    await asyncio.to_thread(wait_until, lambda: not idle(), "the statement to begin")
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.to_thread(wait_until, idle, "the statement to end", 10)


# Settings


def test_no_error_holds_the_password(postgres):
    answer = sql_query({"shop": postgres.url.replace("sesame", "hunter2")})(query="SELECT 1")
    assert "password authentication failed" in answer["error_message"]
    assert "hunter2" not in answer["error_message"]
    answer = sql_query({"shop": postgres.url})(query=f"SELECT '{postgres.password}'::int")
    assert "[redacted]" in answer["error_message"]
    assert "sesame" not in answer["error_message"]


def test_a_lost_connection_is_a_network_error(pg):
    assert pg.query()(query="SELECT pg_terminate_backend(pg_backend_pid())")["code"] == "NETWORK_ERROR"


@pytest.mark.parametrize(
    ("databases", "words"),
    [
        ("sqlite:///shop.db", "by name"),
        ({}, "by name"),
        ({"shop": "shop.db"}, "not a URL"),
        ({"shop": None}, "not a NoneType"),
        ({"shop": "sqlite://shop.db"}, "three slashes"),
        ({"shop": "sqlite:///:memory:"}, "StaticPool"),
        ({"shop": create_engine("sqlite://")}, "StaticPool"),
        ({"shop": "sqlite+aiosqlite:///shop.db"}, "async"),
        ({"shop": "postgresql://me:one@hunter2@127.0.0.1/shop"}, "%40"),
        ({"shop": "postgresql://me:hunter2/shop"}, "not a URL"),
        ({"shop": "nosuch://me:hunter2@127.0.0.1/shop"}, "knows no nosuch://"),
        ({"shop": "mysql+pymysql://me:hunter2@127.0.0.1/shop"}, "read-only can be enforced on"),
        ({"shop": "postgresql+psycopg2://me:hunter2@127.0.0.1/shop"}, "read-only can be enforced on"),
    ],
)
def test_a_database_that_cannot_be_used_is_refused_immediately(databases, words):
    with pytest.raises(ProtocolError, match=words) as caught:
        sql_query(databases)
    assert "hunter2" not in str(caught.value)


def test_without_sqlalchemy_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    with pytest.raises(ProtocolError, match="pip install sqlalchemy"):
        sql_query({"shop": "sqlite:///shop.db"})


# As a tool


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("rows", [[], [{"type": "text", "text": "hi"}]])
def test_a_model_gets_rows_as_json_whatever_they_look_like(lite, governor, drive, rows, wrapped):
    tool = governor().wrap(lite.query().as_tool()) if wrapped else lite.query().as_tool()
    args = {"query": f"SELECT 'text' AS type, 'hi' AS text LIMIT {len(rows)}"}
    message = drive.invoke(tool, {"name": "sql_query", "args": args, "id": "1", "type": "tool_call"})
    assert (message.status, json.loads(message.content)) == ("success", rows)
    assert drive.invoke(tool, args) == rows


def test_why_names_a_query_with_too_few_rows(lite, governor):
    gov, query = governor(), lite.query()
    lite.do(f"INSERT INTO sales {COUNTING} SELECT i + 3, 'east', 20 FROM n LIMIT 57")
    for day in range(25):
        if day == 24:
            lite.do("DELETE FROM sales WHERE id > 3")
        with gov.run() as run:
            query(query="SELECT amount FROM sales")
    suspect = gov.why(run.id).suspects[0]
    assert suspect.step.name == "sql_query"
    assert "3 rows; usually 60" in str(suspect.evidence)


@pytest.mark.parametrize(
    "query", ["sslpassword=plum%20%20tree", "odbc_connect=UID%3Dann%3BPWD%3D{plum tree}"]
)
@pytest.mark.filterwarnings("ignore:Query string argument")
def test_no_error_holds_a_secret_from_the_urls_query(tmp_path, query):
    operation = sql_query({"shop": f"sqlite:///{tmp_path}/shop.db?{query}"}, read_only=False)
    assert operation(query="SELECT * FROM [plum tree]")["error_message"].endswith(
        "no such table: [redacted]."
    )
