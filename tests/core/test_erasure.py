"""`governor forget`, checked by searching all of a store for a customer's text."""

import json
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
import redis
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import Governor, PlanFailed, PlanPaused, StoreError
from governor.erasure import KINDS, Erasure
from governor.stores import open_store
from governor.stores.run_index import term_prefix
from governor.stores.sqlite import connection
from governor.testing import ScriptedModel, call
from tests.compat import app as shop
from tests.compat.dumps import open_released_app
from tests.compat.outputs import run_command
from tests.conformance.stores.samples import run, step
from tests.support.faulty_store import Faults

pytestmark = pytest.mark.filterwarnings("ignore:.*matches nothing:UserWarning")
shared_stores = pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)

CACHED = [{"code": "NETWORK_ERROR", "fallback_action": "use_cached_if_available"}]
PROTOCOL = {
    "task": "shop",
    "telemetry": {"capture": "full"},
    "tools": {
        "look": {"sets": {"seen": "args.text"}, "cache": {"scope": "task"}, "on_failure": CACHED},
        "pay": {"constraints": {"approval": True, "grounded": "text", "max_calls": 1}},
        "ship": {"constraints": {"approval": True}},
    },
}


@tool
def look(text: str) -> dict:
    """Look."""
    return {text: f"found {text}"}


@tool
def pay(text: str) -> str:
    """Pay."""
    return "paid"


def secret(tenant):
    return f"{tenant}secret"


def serve(gov, drive, tenant):
    """Leaves one record of each kind but a stop request, with the customer's text wherever it can go."""
    text, config = secret(tenant), shop.thread(f"thread-{tenant}")
    replies = [
        call("look", text=text),
        call("request_protocol_change", key="pay.max_calls", value=ord(tenant[0]), reason=text),
        call("pay", text=text),
        call("ship", text=text),
    ]
    tools = [look, pay, pay.model_copy(update={"name": "ship"}), gov.amendment_tool()]
    agent = gov.wrap(create_agent(shop.scripted_model(*replies), tools, checkpointer=InMemorySaver()))
    with gov.run(tenant=tenant, plan="pro") as block:
        drive.invoke(agent, {"messages": [("user", text)]}, config)
        assert drive.invoke(agent, Command(resume=shop.APPROVE), config)["__interrupt__"]
    gov.feedback(block.id, ok=False, note=text)
    with suppress(PlanFailed, PlanPaused), gov.run(tenant=tenant):
        gov.execute(shop.PLAN, shop.OPERATIONS, {"item": text})
    gov._engine.recorder.flush(force=True)


def raw_bytes(url):
    if url.startswith("sqlite"):
        path = Path(url.removeprefix("sqlite:///"))
        return b"".join(each.read_bytes() for each in path.parent.glob(f"{path.name}*"))
    with redis.Redis.from_url(url) as client:
        readers = {
            b"string": client.get,
            b"hash": client.hgetall,
            b"set": client.smembers,
            b"zset": lambda key: client.zrange(key, 0, -1),
        }
        keys = (key for key in client.scan_iter() if b":receipt:" not in key)
        return repr(
            [(key, readers[kind](key)) for key in keys if (kind := client.type(key)) != b"none"]
        ).encode()


def traces(url):
    """Each mention of the customer, apart from the value of their label in a row of spending."""
    found = raw_bytes(url)
    with closing(open_store(url)) as store:
        labelled = store.index.terms(term_prefix("label", "tenant", "zorblax"), 1)
    in_records = [key for key, value in contents(url).items() if "zorblax" in repr((key, value))]
    return [*re.findall(b"zorblaxsecret|thread-zorblax", found), *labelled, *in_records]


def contents(url):
    with closing(open_store(url)) as store:
        records = {
            (space, key): value for space in store.spaces("") for key, value in store.get_all(space).items()
        }
        return records | {each.id: store.report(each.id) for each in store.summaries(100)}


def forget(url, tenant, *options):
    return run_command("forget", "--label", f"tenant={tenant}", "--store", url, *options)


@shared_stores
def test_nothing_of_the_customer_is_left_and_all_of_another_is(store_url, drive):
    with Governor(PROTOCOL, store=store_url) as gov:
        serve(gov, drive, "kept")
        of_the_other = contents(store_url)
        serve(gov, drive, "zorblax")
        assert run_command("stop", "--label", "tenant=zorblax", "--store", store_url).code == 0
        before = contents(store_url)

        preview = forget(store_url, "zorblax", "--json").json
        assert [kind for kind in KINDS if not preview["counts"][kind]] == []
        assert "Add --yes" in forget(store_url, "zorblax").text
        assert contents(store_url) == before and b"zorblaxsecret" in raw_bytes(store_url)

        assert forget(store_url, "zorblax", "--yes", "--json").json == preview | {"erased": True}
        assert traces(store_url) == [] and b"keptsecret" in raw_bytes(store_url)
        after = contents(store_url)
        assert [key[0] for key in after.keys() - of_the_other.keys()] == ["erased threads"]
        assert of_the_other.items() <= after.items()
        assert "Nothing in" in forget(store_url, "zorblax", "--yes").text


@shared_stores
def test_records_that_have_outlived_the_telemetry_are_erased(store_url, drive):
    with Governor(PROTOCOL, store=store_url) as gov:
        serve(gov, drive, "zorblax")
        serve(gov, drive, "kept")
        gov._engine.store.delete_runs([each.id for each in gov.runs()])
        counts = forget(store_url, "zorblax", "--yes", "--json").json["counts"]
    assert [kind for kind in KINDS if not counts[kind]] == ["runs", "stop_requests"]
    assert traces(store_url) == [] and b"keptsecret" in raw_bytes(store_url)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_expired_rows_that_were_not_yet_deleted_are_erased(store_url):
    with closing(open_store(store_url)) as store:
        store.write([])
        store.write([run(steps=[step(1, output="zorblax")], labels={"tenant": "zorblax"}, retention=1e-6)])
        assert store.summaries(1) == [] and b"zorblax" in raw_bytes(store_url)
        forget(store_url, "zorblax", "--yes")
        assert b"zorblax" not in raw_bytes(store_url)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_bytes_that_a_reader_holds_on_to_are_an_error(store_url, monkeypatch):
    monkeypatch.setattr(connection, "_BUSY_TIMEOUT_SECONDS", 0.01)
    with closing(open_store(store_url)) as store, closing(sqlite3.connect("governor.db")) as reader:
        store.write([run(labels={"tenant": "zorblax"})])
        reader.executescript("BEGIN; SELECT * FROM runs;")
        assert forget(store_url, "zorblax", "--yes").code == 2
        reader.rollback()
        assert forget(store_url, "zorblax", "--yes").code == 0
        assert b"zorblax" not in raw_bytes(store_url)


@pytest.mark.parametrize("failing", ["put", "swap", "drop"])
@pytest.mark.parametrize("drive", ["sync"], indirect=True)
@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_an_erasure_that_failed_can_be_repeated(store_url, drive, failing):
    with Governor(PROTOCOL, store=store_url) as gov:
        serve(gov, drive, "zorblax")
        with Faults(gov).refusing([failing]), pytest.raises(StoreError):
            Erasure(gov._engine.store, {"tenant": "zorblax"}).apply()
        forget(store_url, "zorblax", "--yes")
    assert traces(store_url) == []


@pytest.mark.parametrize("saver", [InMemorySaver, lambda: None], ids=["checkpointed", "not checkpointed"])
def test_the_rules_of_an_erased_thread_fail_closed(drive, saver):
    rules = {"look": {"sets": {"seen": "true"}}, "pay": {"constraints": {"requires": "!has(vars.seen)"}}}
    model = ScriptedModel(lambda seen: call(seen[-1].text, text="a") if seen[-1].type == "human" else "ok")
    with Governor({"tools": rules}) as gov:
        agent = gov.wrap(create_agent(model, [look, pay], checkpointer=saver()))

        def say(text, thread):
            with gov.run(tenant="a"):
                return shop.tool_results(
                    drive.invoke(agent, {"messages": [("user", text)]}, shop.thread(thread))
                )

        say("look", "old")
        assert (
            run_command("forget", "--label", "tenant=a", "--yes", "--json").json["counts"]["thread_states"]
            == 1
        )
        assert json.loads(say("pay", "old")["pay"])["code"] == "TOOL_CALL_INVALID"
        assert say("pay", "new")["pay"] == "paid"


def test_a_thread_id_that_has_passed_to_another_customer_keeps_its_state():
    with Governor({"tools": {"look": {"sets": {"seen": "args.text"}}}}) as gov:
        for tenant in "zorblax", "kept":
            model = shop.scripted_model(call("look", text=tenant))
            with gov.run(tenant=tenant):
                gov.wrap(create_agent(model, [look], checkpointer=InMemorySaver())).invoke(
                    shop.QUESTION, shop.thread("t")
                )
        counts = run_command("forget", "--label", "tenant=zorblax", "--yes", "--json").json["counts"]
        assert (counts["runs"], counts["thread_states"], len(gov.runs())) == (1, 0, 1)


def test_a_run_that_is_under_way_is_reported_and_stays_stopped():
    with Governor() as gov, gov.run(id="r", tenant="a"):
        gov.report("r")
        run_command("stop", "--label", "tenant=a")
        assert "1 run had not ended" in run_command("forget", "--label", "tenant=a", "--yes").text
        assert len(gov._engine.store.get_all("stops")) == 1


@shared_stores
def test_the_first_releases_records_are_erased_and_its_balances_kept(store_url, tmp_path):
    with open_released_app(tmp_path, store_url if store_url.startswith("redis") else None) as app:
        balances = run_command("budget", "--json", "--store", app.store).json
        counts = forget(app.store, "north", "--yes", "--json").json["counts"]
        assert (counts["runs"], counts["recordings"], len(app.gov("sales").runs(100))) == (4, 1, 35)
        assert run_command("budget", "--json", "--store", app.store).json == balances


@pytest.mark.parametrize(
    "options", [[], ["--label", "tenant"], ["--label", "=a"], ["--label", "a=1", "--label", "a=2"]]
)
def test_it_needs_a_label(options):
    with Governor() as gov:
        with gov.run(a=1):
            pass
        assert (run_command("forget", "--yes", *options).code, len(gov.runs())) == (2, 1)
