"""Conformance: run graphs."""

from decimal import Decimal

from governor.records import Amounts, Feedback, RunReport, Spent
from tests.conformance.stores.samples import AWKWARD, START, full_step, run, span_of, step


def ids(summaries):
    return [summary.id for summary in summaries]


def test_an_empty_store_finds_nothing(store):
    store.write([])
    assert [store.summary("r"), store.report("r"), store.find_run_by_span("s")] == [None] * 3
    assert (store.summaries(5), store.balances()) == ([], {})


def test_a_run_comes_back_as_it_was_written(store):
    spent = Spent(usd=Decimal("0.100000001"), tokens=7, pools={"llm": Amounts(tokens=7)})
    written = run(steps=[full_step(2), step(1)], labels={"tenant": "é"}, spent=spent, ended_at=START)
    store.write([written])
    assert store.summary("r") == written.summary
    assert store.report("r") == RunReport.of(written.summary, [step(1), full_step(2)])


def test_later_writes_add_steps_and_replace_the_summary(store):
    store.write([run(steps=[step(1)], thread="t")])
    last = run(steps=[step(2)], status="completed")
    store.write([last])
    store.write([last])
    assert store.report("r") == RunReport.of(last.summary, [step(1), step(2)])
    assert store.summaries(5) == [last.summary]


def test_a_step_written_again_keeps_nothing_of_the_old_one(store):
    store.write([run(steps=[full_step(1)])])
    store.write([run(steps=[step(1)])])
    assert store.report("r").steps == (step(1),)


def test_a_long_run_is_whole(store):
    steps = tuple(step(number) for number in range(800))
    store.write([run(steps=steps)])
    assert store.report("r").steps == steps


def test_summaries_are_paged_newest_first_and_by_task(store):
    store.write([run(f"r{n}", second=n, task="odd" if n % 2 else "even") for n in (3, 0, 4, 1, 2)])
    assert ids(store.summaries(10)) == ["r4", "r3", "r2", "r1", "r0"]
    assert ids(store.summaries(2, offset=1)) == ["r3", "r2"]
    assert ids(store.summaries(5, task="even", offset=1)) == ["r2", "r0"]
    assert store.summaries(0) == store.summaries(5, offset=5) == store.summaries(5, task="other") == []


def test_an_id_used_again_leaves_its_old_task(store):
    store.write([run(task="old")])
    store.write([run(task="new")])
    assert (ids(store.summaries(5, task="old")), ids(store.summaries(5, task="new"))) == ([], ["r"])


def test_a_run_is_found_by_span_id(store):
    store.write([run("a", [step(1)]), run("b", [step(2)])])
    spans = map(span_of, ["run a", "step 1", "step 2", "step 3"])
    assert [store.find_run_by_span(span) for span in spans] == ["a", "a", "b", None]


def test_special_characters_in_names_are_preserved(store):
    steps = tuple(step(n, id=f"{name}:status", name=name) for n, name in enumerate(AWKWARD))
    store.write([run(name, steps, task=name) for name in AWKWARD])
    assert ids(store.summaries(99)) == sorted(AWKWARD, reverse=True)
    for name in AWKWARD:
        assert store.report(name).steps == steps
        assert ids(store.summaries(99, task=name)) == [name]
        assert store.find_run_by_span(span_of(f"run {name}")) == name


def test_an_expired_run_is_gone_and_leaves_no_gap_in_a_page(store, advance_past):
    store.write([run("kept", second=1), run("oldest"), run("brief", [step(1)], second=2, retention=0.02)])
    advance_past(0.02)
    assert [store.summary("brief"), store.report("brief"), store.find_run_by_span(span_of("step 1"))] == [
        None
    ] * 3
    assert ids(store.summaries(1, offset=1)) == ["oldest"]
    assert ids(store.summaries(1, task="brief")) == ["kept"]
    store.write([run("brief", [step(2)])])
    assert store.report("brief").steps == (step(2),)


def test_the_last_write_sets_the_retention(store, advance_past):
    store.write([run(steps=[step(1)])])
    store.write([run(retention=0.02)])
    advance_past(0.02)
    assert (store.report("r"), store.find_run_by_span(span_of("step 1")), store.summaries(5)) == (
        None,
        None,
        [],
    )


def test_feedback_outlasts_later_writes_and_ends_with_its_run(store, advance_past):
    good, bad = Feedback(ok=True, at=START), Feedback(ok=False, note="é\n", at=START)
    assert not store.set_feedback("r", good)
    store.write([run()])
    assert store.summary("r").feedback is None
    assert store.set_feedback("r", good) and store.set_feedback("r", bad)
    store.write([run(steps=[step(1)], feedback=good)])
    assert [store.summary("r").feedback, store.report("r").feedback, store.summaries(1)[0].feedback] == [
        bad
    ] * 3
    store.write([run(retention=0.02)])
    advance_past(0.02)
    assert not store.set_feedback("r", good)
    store.write([run()])
    assert store.summary("r").feedback is None


def test_a_closed_store_opens_again(store):
    store.write([run()])
    store.close()
    store.close()
    assert store.summary("r") == run().summary
