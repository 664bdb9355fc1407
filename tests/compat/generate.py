"""Writes the snapshots and stores in `data/` by running a released version of Governor.

From the root of the repository, with a checkout of the release in $RELEASE and redis-server on PATH:

    PYTHONPATH=$RELEASE:$RELEASE/adapters:. python tests/compat/generate.py

The present files come from commit dc8791a. Never write them with unreleased code: they are what it is held to.
"""

import tempfile
from contextlib import chdir, suppress
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.types import Command

import governor
from governor import PlanFailed, PlanPaused, RunStopped
from governor.testing import call
from tests.compat import app as shop
from tests.compat.app import APPROVE, BROKEN, QUESTION, thread
from tests.compat.dumps import open_app, save_redis, save_sqlite
from tests.compat.outputs import COMMANDS, describe_output, describe_routes, run_command
from tests.compat.snapshots import write_snapshot
from tests.compat.surface import SURFACES
from tests.support.redis import RedisServer


def write_baselines(app):
    for number in range(12):
        with app.gov("sales").run(id=f"sales-{number}"):
            app.sales().invoke({})
    BROKEN.add("read_sales")
    with app.gov("sales").run(id="sales-bad"):
        app.sales().invoke({})


def write_shared_limits(app):
    app.charge("north")
    app.charge("north")
    with app.gov("billing").run(tenant="north"):
        app.gov("billing").wrap(shop.notify).invoke({"customer": "c1"})


def pause(app, task, name, graph, input):
    """Starts the run `name` on the thread `name`, and leaves it waiting for a person."""
    with app.gov(task).run(id=name):
        assert graph.invoke(input, thread(name))["__interrupt__"]


def write_questions(app):
    pause(app, "approvals", "in-node", app.refund_in_node(), {})
    pause(app, "approvals", "in-tool-node", app.refund_in_tool_node(), QUESTION)
    pause(app, "approvals", "in-agent", app.refund_in_agent(), QUESTION)
    pause(app, "top_up", "top-up", app.over_budget_agent(), QUESTION)
    pause(app, "waivers", "waived", app.refund_against_the_rules(), {})
    for _ in ("after", "grounded", "requires", "approval"):
        state = app.refund_against_the_rules().invoke(Command(resume=APPROVE), thread("waived"))
    assert state["__interrupt__"][0].value["action_requests"][0]["name"] == "raise_budget"


def write_run_progress(app):
    pause(app, "follow_ups", "forced-call", app.escalating_agent(), QUESTION)
    for name, agent in {
        "before-forced-call": app.escalating_agent(),
        "before-review": app.reviewed_agent(),
    }.items():
        with app.gov("follow_ups").run(id=name):
            agent.invoke(QUESTION, thread(name), interrupt_after=["tools"])
    BROKEN.add("search")
    pause(app, "progress", "repeating", app.repeating_agent(), QUESTION)


def write_stops(app):
    for name in ("stopped", "told-to-stop"):
        pause(app, "approvals", name, app.refund_in_node(), {})
        app.close()
        assert run_command("stop", name, "--reason", "audit", "--store", app.store).code == 0
    with suppress(RunStopped):
        app.refund_in_node().invoke(Command(resume=APPROVE), thread("stopped"))


def write_thread_state(app):
    graph = app.calls("threads", (shop.find_order, {"order": "A-17"}), (shop.search, {"query": "returns"}))
    graph.invoke({}, thread("customer"))


def write_pushed_protocol(app):
    def push(max_searches, note):
        Path("support.yaml").write_text(shop.pushed_protocol(max_searches))
        assert run_command("protocol", "push", "support.yaml", "--note", note, "--store", app.store).code == 0

    push(2, "first")
    pause(app, "support", "under-version-1", app.refund_and_search_twice(), {})
    app.close()
    push(1, "tighter")
    gov = app.gov("support")
    request = call("request_protocol_change", key="search.max_calls", value=3, reason="One is too few.")
    model = shop.scripted_model([call("search", query="returns"), call("search", query="fees")], request)
    with gov.run(id="asks-for-more"):
        gov.wrap(create_agent(model, [shop.search, gov.amendment_tool()])).invoke(QUESTION)


def write_tool_health(app):
    @tool("find_order")
    def renamed_argument(number: str) -> dict:
        """Looks an order up."""

    gov = app.gov("health")
    gov.check_tools([shop.find_order, shop.refund])
    gov.check_tools([renamed_argument])
    BROKEN.update(["search", "notify"])
    for each, arguments in [*[(shop.search, {"query": "fees"})] * 2, (shop.notify, {"customer": "c1"})]:
        with suppress(ConnectionError):
            gov.wrap(each).invoke(arguments)


def write_recordings(app):
    gov = app.gov("recordings")
    with gov.run(id="recorded-agent", tenant="north"):
        gov.wrap(shop.recorded_agent()).invoke(QUESTION)
    BROKEN.add("notify")
    with gov.run(id="recorded-graph"):
        gov.wrap(shop.recorded_graph()).invoke({})
    with gov.run(id="recorded-plan"):
        gov.execute(shop.PLAN, shop.OPERATIONS, {"item": "mug"})


def write_plans(app):
    with suppress(PlanFailed), app.gov("checked_plans").run(id="rejected-result"):
        app.gov("checked_plans").execute(shop.PLAN, shop.OPERATIONS, {"item": "mug"})
    BROKEN.add("ship")
    for task, name in {"plans": "failed-plan", "approved_plans": "paused-plan"}.items():
        with suppress(PlanFailed, PlanPaused), app.gov(task).run(id=name):
            app.gov(task).execute(shop.PLAN, shop.OPERATIONS, {"item": "mug"})


def write_store(kind, store):
    """Fills the store, and saves the LangGraph checkpoints that go with it."""
    for write in (
        write_baselines,
        write_shared_limits,
        write_questions,
        write_run_progress,
        write_stops,
        write_thread_state,
        write_pushed_protocol,
        write_tool_health,
        write_recordings,
        write_plans,
    ):
        with open_app(store, f"{kind}-checkpoints.db") as app:
            write(app)
    with open_app(store, f"{kind}-checkpoints.db") as app, app.checkpointer.cursor() as cursor:
        for table in ("writes", "checkpoints"):  # A resume reads only a thread's newest checkpoint.
            cursor.execute(
                f"DELETE FROM {table} WHERE checkpoint_id NOT IN "
                "(SELECT max(checkpoint_id) FROM checkpoints GROUP BY thread_id)"
            )
    save_sqlite(f"{kind}-checkpoints.db", f"{kind}/checkpoints.sql")


def main():
    if Path(governor.__file__).resolve().parents[1] == Path(__file__).resolve().parents[2]:
        raise SystemExit("This would pin the working copy. Put a release first on PYTHONPATH.")
    for name, describe in SURFACES.items():
        write_snapshot(name, describe())
    with tempfile.TemporaryDirectory() as folder, chdir(folder), RedisServer() as server:
        write_store("sqlite", "sqlite:///governor.db")
        save_sqlite("governor.db", "sqlite/store.sql")
        write_store("redis", server.url)
        save_redis(server.url, "redis/store.jsonl")
    write_snapshot("outputs", {command: describe_output(command) for command in COMMANDS})
    write_snapshot("routes", describe_routes())


if __name__ == "__main__":
    main()
