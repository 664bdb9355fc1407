"""`gov.runs` and `governor runs`, on the runs of real agents."""

import threading
from datetime import UTC, datetime, timedelta

import pytest
from langchain.agents import create_agent

from governor import Governor, GovernorError
from governor.queries import backfill, terms
from governor.telemetry import run_writer
from governor.testing import ScriptedModel, call
from tests.compat.dumps import open_released_app
from tests.compat.outputs import run_command


def search(query: str) -> str:
    """Search."""
    return "<html><title>502 Bad Gateway</title></html>" if query == "broken" else "found"


def ask(gov, drive, run_id, *queries, **labels):
    model = ScriptedModel([*(call("search", query=query) for query in queries), "Done."])
    with gov.run(id=run_id, **labels):
        config = {"configurable": {"thread_id": f"thread of {run_id}"}}
        drive.invoke(gov.wrap(create_agent(model, [search])), {"messages": [("user", "Go.")]}, config)


def ids(runs):
    return [run.id for run in runs]


def test_runs_are_filtered_and_paged(store_url, drive):
    with Governor({"task": "support"}, store=store_url) as gov:
        ask(gov, drive, "plain", tenant=7)
        ask(gov, drive, "broken", "broken", tenant="acme")
        ask(gov, drive, "fine", "fine", tenant="acme")
        assert gov._engine.store.index.pending(9) == []
        assert ids(gov.runs(labels={"tenant": "acme"})) == ids(gov.runs(tool="search")) == ["fine", "broken"]
        assert ids(gov.runs(labels={"tenant": 7})) == ids(gov.runs(thread="thread of plain")) == ["plain"]
        assert gov.runs(suspect=True, since="1h", task="support", status="completed") == [
            gov.report("broken")
        ]
        assert (
            gov.runs(until=timedelta(hours=1))
            == gov.runs(since=datetime.now(UTC))
            == gov.runs(0, tool="search")
            == []
        )
        today = datetime.now().astimezone().date()
        assert len(gov.runs(since=today - timedelta(1), until=today + timedelta(1))) == 3
        assert gov.runs(since=today + timedelta(1)) == []
        first = gov.runs(2, order="oldest")
        assert ids(first + gov.runs(2, order="oldest", after=first[-1])) == ["plain", "broken", "fine"]
        assert ids(gov.runs(after="broken")) == ["plain"]


def test_the_terms_are_worked_out_off_the_callers_thread(drive, monkeypatch):
    threads, diagnose = set(), terms.diagnose
    monkeypatch.setattr(
        terms, "diagnose", lambda report: threads.add(threading.current_thread().name) or diagnose(report)
    )
    with Governor() as gov:
        ask(gov, drive, "r", "broken")
        assert ids(gov.runs(suspect=True)) == ["r"]
    assert threads == {"governor-steps"}


def test_a_run_that_cannot_be_diagnosed_is_still_found(monkeypatch, caplog):
    monkeypatch.setattr(terms, "diagnose", lambda report: 1 / 0)
    with Governor() as gov:
        with gov.run(id="odd", tenant="acme"):
            gov.tool(search).invoke({"query": "broken"})
        assert ids(gov.runs(labels={"tenant": "acme"})) == ["odd"]
    assert "Run odd could not be diagnosed" in caplog.text


def test_a_start_that_is_too_short_is_not_reported_as_a_missing_run():
    with Governor() as gov:
        with gov.run(id="ticket-7"):
            gov.tool(search).invoke({"query": "fine"})
        with pytest.raises(GovernorError, match=r"there is 'ticket-7'\. Give at least 4 characters"):
            gov.report("tic")


def test_a_long_run_is_found_while_it_runs_and_is_indexed_when_it_ends(monkeypatch):
    monkeypatch.setattr(run_writer, "MAX_STEPS_INDEXED_AT_EACH_WRITE", 0)
    with Governor() as gov:
        with gov.run(id="long"):
            gov.tool(search).invoke({"query": "broken"})
            assert ids(gov.runs(suspect=True, status="running")) == ["long"]
        gov.runs()
        assert gov._engine.store.index.pending(9) == []
        assert ids(gov.runs(suspect=True, status="completed")) == ["long"]


@pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)
def test_the_first_releases_runs_are_found(store_url, tmp_path, monkeypatch):
    monkeypatch.setattr(backfill, "BATCH_SIZE", 5)
    with open_released_app(tmp_path, store_url if store_url.startswith("redis") else None) as app:
        gov = app.gov("sales")
        assert gov.report("sales-b").id == "sales-bad"
        runs = gov.runs(100)
        suspected = [run for run in runs if gov.why(run.id).suspects]
        assert gov.runs(100, suspect=True) == suspected and "sales-bad" in ids(suspected)
        north = [run for run in runs if run.labels.get("tenant") == "north"]
        assert gov.runs(100, labels={"tenant": "north"}) == north != []
        assert (gov.runs(100, order="oldest"), gov.report("sales-b").id) == (runs[::-1], "sales-bad")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"status": "done"}, "Use one of 'running'"),
        ({"feedback": False}, "'good', 'bad'"),
        ({"suspect": "yes"}, "True, False"),
        ({"tool": ["a", "b"]}, "one name"),
        ({"order": "cost"}, "'costliest'"),
        ({"labels": "tenant=a"}, "must be a mapping"),
        ({"labels": {"tenant": None}}, "cannot be None"),
        ({"after": "nothing"}, "no run or span"),
        *(({"since": text}, "such as 90m") for text in ("yesterday", "", "5", "-1d", "9" * 30 + "d", 5)),
    ],
    ids=str,
)
def test_a_bad_filter_says_what_to_give(given, message):
    with Governor(store="memory://") as gov, pytest.raises(GovernorError, match=message):
        gov.runs(**given)


def test_the_command_has_the_same_filters(drive):
    with Governor({"task": "support"}) as gov:
        for run_id, query in ("a", "broken"), ("b", "fine"), ("c", "broken"):
            ask(gov, drive, run_id, query, tenant="other" if run_id == "c" else "x=1 é")

    def listed(*args):
        return [run["id"] for run in run_command("runs", "--json", *args).json]

    assert listed("--label", "tenant=x=1 é", "--since", "1d", "--suspect") == ["a"]
    assert "--since is not earlier" in run_command("runs", "--since", "1d", "--until", "7d").text
    assert listed("--no-suspect") == listed("--thread", "thread of b") == ["b"]
    assert listed("--tool", "search", "--status", "completed", "--order", "oldest", "--after", "a") == [
        "b",
        "c",
    ]
    assert (
        listed("--failure", "TIMEOUT") == listed("--feedback", "bad") == listed("--until", "2020-01-01") == []
    )
