"""Conformance: the index of runs, through the queries that use it."""

import random
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest

from governor.queries import backfill
from governor.queries.filters import RunFilter
from governor.queries.finder import RunFinder
from governor.queries.terms import SUSPECT, Cause, index_terms
from governor.records import Deviation, Failure, Feedback, RunReport, Spent
from governor.stores.run_index import BLOCK_SIZE
from tests.conformance.stores.samples import AWKWARD, DAY, START, run, step

GOOD, BAD = Feedback(ok=True, at=START), Feedback(ok=False, at=START)
EMPTY = Deviation(kind="empty", strength=0.9, message="it is empty")
TIMED_OUT = step(
    1,
    status="failed",
    failures=(Failure(code="TIMEOUT", level="ERROR", message="", step="search#1", action="raise"),),
)


def indexed(*args, **fields):
    """As this version writes a run. `run` alone writes it as the first release does."""
    write = run(*args, **fields)
    return replace(write, terms=index_terms(RunReport.of(write.summary, list(write.steps))))


# The other kinds of store differ from these only in how they connect.
pytestmark = pytest.mark.parametrize(
    "store", ["sqlite", "valkey", "redis", "cluster", "resp3-client"], indirect=True
)
writers = pytest.mark.parametrize("written", [indexed, run], ids=["with terms", "without"])


def found(store, **wanted):
    finder = RunFinder(store)
    ids = [each.summary.id for each in finder.page(RunFilter(**wanted), 100).runs]
    assert finder.count(RunFilter(**wanted)) == len(ids)
    return ids


def at(second):
    return START + timedelta(seconds=second)


@writers
def test_each_filter_finds_its_runs(store, written):
    store.write(
        [
            written("a", [step(1)], labels={"tenant": "x", "plan": "pro"}, status="completed", thread="t"),
            written("b", [TIMED_OUT], second=1, labels={"tenant": "x"}, status="failed"),
            written("c", [step(1, name="read", deviations=(EMPTY,))], second=2, task="other"),
        ]
    )
    assert found(store) == ["c", "b", "a"]
    assert found(store, labels={"tenant": "x"}) == found(store, tool="search") == ["b", "a"]
    assert found(store, labels={"tenant": "x", "plan": "pro"}) == found(store, thread="t") == ["a"]
    assert found(store, status="failed") == found(store, failure="TIMEOUT") == ["b"]
    assert found(store, task="other") == found(store, cause=Cause(SUSPECT, "read")) == ["c"]
    assert (found(store, suspect=True), found(store, suspect=False)) == (["c", "b"], ["a"])
    assert found(store, since=at(1), until=at(2)) == found(store, suspect=True, tool="search") == ["b"]
    assert found(store, labels={"plan": "x"}) == found(store, status="failed", task="other") == []
    assert [each.suspect for each in RunFinder(store).page(RunFilter(), 3).runs] == ["read", "search", None]


@writers
def test_any_text_is_a_label_and_the_start_of_an_id(store, written):
    texts = [*AWKWARD, "a" * 100_000, '["run"]', '\n["feedback","bad"]']
    store.write([written(f"{text[:20]}|{n}", labels={text: text, "v": text}) for n, text in enumerate(texts)])
    for number, text in enumerate(texts):
        assert store.run_ids(f"{text[:20]}|", 5) == [f"{text[:20]}|{number}"]
    for number, text in enumerate(texts):
        assert (
            found(store, labels={text: text}) == found(store, labels={"v": text}) == [f"{text[:20]}|{number}"]
        )
    assert RunFinder(store).values("label", "v") == sorted(texts)
    assert RunFinder(store).values("label", "v", starting_with="é 世") == ["é 世界 🙂"]
    assert (len(store.run_ids("a", 3)), found(store, feedback="bad")) == (3, [])


@pytest.mark.parametrize("first", [indexed, run])
@writers
def test_a_later_write_replaces_the_terms_and_keeps_the_feedback(store, first, written):
    store.write([first("a"), first("b", second=1)])
    store.set_feedback("a", GOOD)
    store.set_feedback("a", BAD)
    store.write([written("a", status="completed")])
    assert (found(store, status="running"), found(store, status="completed")) == (["b"], ["a"])
    assert (found(store, feedback="bad"), found(store, feedback="good")) == (["a"], [])
    store.set_feedback("a", GOOD)
    store.write([written("a", status="failed")])
    assert (found(store, feedback="bad"), found(store, feedback="good", status="failed")) == ([], ["a"])


@pytest.mark.parametrize("change", ["write", "feedback"])
def test_a_run_that_changes_while_it_is_being_indexed_is_indexed_again(store, change):
    store.write([run()])
    (pending,) = store.index.pending(9)
    stale = backfill._entry_of(store, "r")
    if change == "write":
        store.write([run(status="completed", retention=2 * DAY)])
    else:
        store.set_feedback("r", BAD)
    store.index.add([(pending, stale)])
    assert found(store, **({"status": "completed"} if change == "write" else {"feedback": "bad"})) == ["r"]


@writers
def test_an_expired_or_deleted_run_leaves_nothing_in_the_index(store, written, advance_past):
    store.write([indexed(name, labels={"tenant": name}) for name in ("brief", "deleted", "kept")])
    store.write([written("brief", labels={"tenant": "brief"}, retention=0.02)])
    store.delete_runs(["deleted", "unknown"])
    advance_past(0.02)
    assert found(store) == store.run_ids("", 9) == RunFinder(store).values("label", "tenant") == ["kept"]
    store.delete_runs(["kept"])
    assert (store.index.terms("", 9), store.index.bounds(), store.summaries(9)) == ([], {}, [])


def test_a_write_without_terms_prolongs_an_indexed_run(store, clock):
    store.write([indexed(retention=DAY)])
    store.write([run(retention=3 * DAY)])
    clock.time += 2 * DAY
    assert found(store) == [each.id for each in store.summaries(9)] == ["r"]


def test_runs_are_grouped_by_cause_tool_and_label(store):
    store.write([indexed(f"t{n}", [TIMED_OUT], second=n, labels={"tenant": "xxy"[n]}) for n in range(3)])
    store.write([indexed("s", [step(1, name="read", deviations=(EMPTY,))], second=9), indexed("fine")])
    finder = RunFinder(store)
    edges = [at(1).timestamp(), at(5).timestamp()]

    assert list(finder.histograms(RunFilter(has_cause=True), edges, "cause").items()) == [
        (Cause("TIMEOUT", "search"), [1, 2, 0]),
        (Cause(SUSPECT, "read"), [0, 0, 1]),
    ]
    assert finder.histogram(RunFilter(failed_tool="search"), edges) == [1, 2, 0]
    assert finder.histogram(RunFilter(failed_tool="read"), edges) == [0, 0, 0]
    assert finder.counts(RunFilter(since=at(2)), "tool") == {"read": 1, "search": 1}
    assert list(finder.counts(RunFilter(), "label", "tenant").items()) == [("x", 2), ("y", 1)]
    assert (finder.values("label name"), finder.values("tool", limit=1)) == (["tenant"], ["read"])


def test_a_cursor_outlasts_new_runs_and_its_own(store):
    store.write([indexed(f"r{n}", second=n) for n in range(4)])
    first = RunFinder(store).page(RunFilter(), 2)
    store.write([indexed("new", second=9)])
    store.delete_runs(["r2"])
    second = RunFinder(store).page(RunFilter(), 2, after=first.next)
    assert ([each.summary.id for each in first.runs + second.runs], second.next) == (
        ["r3", "r2", "r1", "r0"],
        None,
    )


def test_pages_over_several_blocks_agree_with_sorting_all_runs(store):
    rng = random.Random(1)
    writes = [
        (indexed if n % 9 else run)(
            f"r{n}",
            second=n // 3 - (rng.randrange(600) if n % 400 == 0 else 0),
            labels={"tenant": rng.choice("abc"), "plan": "pro" if rng.random() < 0.02 else "free"},
            spent=Spent(usd=Decimal(rng.choice([0, 40, rng.randrange(400)])) / 100),
        )
        for n in range(2 * BLOCK_SIZE + 200)
    ]
    store.write(writes)
    finder = RunFinder(store)
    keys = {
        "newest": lambda each: (each.started_at, each.id),
        "oldest": lambda each: (START - each.started_at, each.id),
        "costliest": lambda each: (each.spent.usd, each.started_at, each.id),
    }
    for labels, since, until in [
        ({"tenant": "a"}, -999, 999),
        ({"tenant": "b", "plan": "pro"}, 9, 999),
        ({}, 300, 500),
    ]:
        wanted = RunFilter(labels=labels, since=at(since), until=at(until))
        matching = [
            each.summary
            for each in writes
            if labels.items() <= each.summary.labels.items()
            and at(since) <= each.summary.started_at < at(until)
        ]
        assert finder.count(wanted) == len(matching) > 0
        for order, key in keys.items():
            pages = [finder.page(wanted, len(matching) // 4, order=order)]
            while pages[-1].next:
                pages.append(finder.page(wanted, len(matching) // 4, order=order, after=pages[-1].next))
            assert [each.summary for page in pages for each in page.runs] == sorted(
                matching, key=key, reverse=True
            )
