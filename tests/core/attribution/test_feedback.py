import re
from functools import partial
from pathlib import Path

import pytest
from langchain_core.tools import tool

from governor import Governor, GovernorError
from governor.attribution import feedback
from tests.core.attribution.parts import Shop, converse, sales, suspects

STORE = "sqlite:///governor.db"


def failing(name):
    return tool(name, description="It fails.")(lambda: 1 / 0)


def run_with_failures(gov, *names):
    """One run in which each of these tools raises, in this order."""
    with gov.run() as run:
        for name in names:
            with pytest.raises(ZeroDivisionError):
                gov.wrap(failing(name)).invoke({})
    return run.id


def test_feedback_is_kept_with_the_run_and_can_be_replaced(store_url):
    with Governor(store=store_url) as gov:
        report = converse(gov, ["Hello."], [])
        given = gov.feedback(report.steps[0].span_id, ok=False, note="Rude. password: hunter2")
        assert (given.ok, given.note) == (False, "Rude. password: [redacted]")
        assert gov.report(report.id).feedback == given
        again = gov.feedback("last", ok=True)
        assert gov.report(report.id).feedback == again


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ("last", {"ok": "no"}, "ok must be True or False"),
        ("last", {"ok": True, "note": 3}, "note must be text"),
        ("nothing", {"ok": True}, "no run or span 'nothing'"),
    ],
)
def test_bad_feedback_is_an_error_and_records_nothing(run, options, message):
    converse(gov := Governor(store="memory://"), ["Hello."], [])
    with pytest.raises(GovernorError, match=message):
        gov.feedback(run, **options)
    assert gov.report("last").feedback is None


def test_a_fault_that_lasts_does_not_become_normal_if_its_runs_are_marked_wrong(drive):
    shop, few = Shop().warm(12), partial(sales, 3)
    for _ in range(14):
        shop.gov.feedback(shop.run(few, drive).id, ok=False)
    first = shop.why(few).suspects[0].step
    assert (first.id, first.baseline_runs) == ("query#1", 12)


def test_the_command_takes_a_run_out_of_the_baselines_of_other_processes(cli):
    shop = Shop(store=STORE).warm(3)
    shop.gov.close()
    result = cli("feedback", "last", "--wrong", "--note", "Too few.", "--store", STORE)
    assert (result.code, "is marked wrong" in result.out) == (0, True)
    assert "Marked wrong: Too few." in cli("why", "last", "--store", STORE).out
    assert {step.baseline_runs for step in Shop(store=STORE).run().steps} == {2}
    assert cli("feedback", "last", "--ok", "--json", "--store", STORE).json["ok"] is True
    undecided = cli("feedback", "last", "--store", STORE)
    assert (undecided.code, "--ok or --wrong" in undecided.err) == (2, True)


def test_evidence_that_only_wrong_runs_show_comes_before_what_right_runs_show_too(cli):
    gov = Governor(store=STORE)
    run = run_with_failures(gov, "noisy", "fatal")
    assert suspects(gov.why(run)) == ["noisy#1", "fatal#1"]
    for _ in range(3):
        gov.feedback(run_with_failures(gov, "noisy"), ok=True)
        gov.feedback(run_with_failures(gov, "noisy", "fatal"), ok=False)
    diagnosis = gov.why(run)
    assert suspects(diagnosis) == ["fatal#1", "noisy#1"]
    assert diagnosis.notes[0].endswith("at fatal was seen in 3 of 3 wrong runs and 0 of 3 right runs.")
    assert "1. fatal#1" in cli("why", run, "--store", STORE).out
    drawn = cli("export", run, "--format", "dot", "--store", STORE).out
    assert ("fatal raised" in drawn, "noisy raised" in drawn) == (True, False)
    cli("export", run, "-o", "run.html", "--store", STORE)
    page = Path("run.html").read_text(encoding="utf-8")
    assert re.search(r'"suspects":\[\W*(?:\w+":")?fatal#1', page)
    other_task = Governor({"task": "other"}, store=STORE)
    assert suspects(other_task.why(run_with_failures(other_task, "noisy", "fatal")))[0] == "noisy#1"


def test_a_run_counts_once_and_only_the_latest_of_each_outcome_count(monkeypatch):
    monkeypatch.setattr(feedback, "MAX_RUNS", 2)
    gov = Governor(store="memory://")
    changed, *others, run = (run_with_failures(gov, "fatal") for _ in range(5))
    for each, ok in [(changed, True), (changed, False), (changed, False), *((each, True) for each in others)]:
        gov.feedback(each, ok=ok)
    assert gov.why(run).notes[0].endswith("1 of 1 wrong run and 2 of 2 right runs.")


def test_a_comparison_and_a_judge_are_told_of_feedback(openai_server):
    gov, server = Governor(store="memory://"), openai_server(['{"step": null}'])
    run = converse(gov, ["Hello."], []).id
    gov.feedback(run, ok=False, note="It was rude.")
    assert "The good run was marked wrong." in gov.why(run, against=run, judge=server.model()).notes
    assert '"feedback": "wrong: It was rude."' in server.requests[0]["messages"][1]["content"]


def test_a_run_or_its_report_stands_for_its_id():
    good = converse(gov := Governor(store="memory://"), ["Hello."], [])
    with gov.run() as run:
        gov.wrap(tool("greet", description="Greets.")(lambda: "Hello.")).invoke({})
    assert gov.feedback(run, ok=False) == gov.report(run.id).feedback
    assert gov.why(run, against=good).comparison.against == good.id
