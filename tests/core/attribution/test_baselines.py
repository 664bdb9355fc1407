import subprocess
import sys

import pytest

from governor import Governor
from governor.attribution.baseline import MAX_DEVIATION_STREAK
from governor.attribution.baselines import WINDOW
from governor.attribution.verdicts import store_verdict
from governor.stores import open_store
from governor.testing import FakeClock
from tests.core.attribution.parts import Shop, sales, step_of, suspects
from tests.support.paths import ROOT

STORE = "sqlite:///governor.db"


def stored(shop, keys="named"):
    shop.gov.close()
    return open_store(STORE).get_all(f"baselines 1 {keys} {shop.gov.report('last').task}")


def test_a_baseline_with_few_runs_is_noted():
    diagnosis = Shop().warm(4).why(sales(3))
    assert diagnosis.suspects == ()
    assert diagnosis.notes == (
        "The baselines had 4 earlier runs, and 20 are needed: silent faults may be missed.",
    )


def test_fifty_steps_of_one_run_are_one_sample():
    gov = Governor(store="memory://")
    query = gov.node(lambda size: sales(size), name="query")
    with gov.run():
        for _ in range(50):
            query(60)
    query(3)
    (step,) = gov.report("last").steps
    assert (step.baseline_runs, step.deviations) == (1, ())


@pytest.mark.parametrize("bad", [sales(3), sales(price=...), sales(price="x")], ids=["rows", "keys", "type"])
def test_one_bad_run_does_not_skew_a_baseline(bad):
    shop = Shop()
    shop.run(bad)
    assert suspects(shop.warm(12).why(bad))[0] == "query#1"


def test_a_repeated_fault_is_reported_until_it_counts_as_normal():
    shop = Shop().warm()
    found = [bool(shop.why(sales(3)).suspects) for _ in range(MAX_DEVIATION_STREAK + 2)]
    assert found == [True] * MAX_DEVIATION_STREAK + [False] * 2


@pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)
def test_baselines_are_shared_by_task(store_url):
    first, second = (Shop({"task": "shop"}, store=store_url) for _ in range(2))
    for _ in range(6):
        first.run(), second.run()
    first.gov.close(), second.gov.close()
    assert step_of(Shop({"task": "shop"}, store=store_url).run(), "query#1").baseline_runs == 12
    assert step_of(Shop({"task": "other"}, store=store_url).run(), "query#1").baseline_runs == 0


@pytest.mark.slow
def test_baselines_are_stored_when_a_process_exits():
    script = f"from tests.core.attribution.parts import Shop; shop = Shop(store={STORE!r}).warm(11)"
    root = ROOT
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[0] = {str(root)!r}; {script}"], check=True)
    assert suspects(Shop(store=STORE).why(sales(3)))[0] == "query#1"


def test_a_running_process_reads_the_samples_of_others():
    clock = FakeClock()
    shop = Shop(store=STORE, clock=clock).warm(1)
    Shop(store=STORE, clock=clock).warm(10).gov.close()
    clock.advance(60)
    shop.warm(1).gov.close()
    assert step_of(shop.run(), "query#1").baseline_runs == 12


@pytest.mark.slow
def test_baselines_are_bounded_and_expire_with_retention():
    clock = FakeClock()
    shop = Shop({"telemetry": {"retention": "1 day"}}, store=STORE, clock=clock).warm(WINDOW + 5)
    assert len(stored(shop)) == 3 * WINDOW
    clock.advance(2 * 86_400)
    assert step_of(shop.run(), "query#1").baseline_runs == 0
    assert len(stored(shop)) == 3


@pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)
def test_a_run_that_another_process_marks_wrong_leaves_the_baselines_until_it_is_marked_right(store_url):
    clock = FakeClock()
    shop = Shop(store=store_url, clock=clock)
    marked = shop.run()
    for ok, expected in [(False, 1), (True, 4)]:
        store_verdict(open_store(store_url), marked.task, marked.id, ok=ok, retention=3600)
        clock.advance(60)
        shop.warm(1).gov.close()
        assert step_of(shop.run(), "query#1").baseline_runs == expected


def test_a_replay_adds_no_sample():
    shop = Shop({"telemetry": {"capture": "full"}}, store=STORE)
    shop.gov.replay(shop.run().id, shop.graph)
    assert step_of(shop.run(), "query#1").baseline_runs == 1


def test_a_corrupt_sample_is_skipped():
    shop = Shop(store=STORE).warm(3)
    key = next(key for key in stored(shop) if "query" in key)
    open_store(STORE).put(f"baselines 1 named {shop.gov.report('last').task}", {key: b'{"at": "'})
    assert step_of(Shop(store=STORE).run(), "query#1").baseline_runs == 2


def test_a_baseline_holds_no_text_no_exact_number_and_nothing_under_a_secret_key():
    rows = sales(salary=87_654, api_key={"pin": 4_400}, seen={"ann@example.org": 1}, user_id=5_500)
    kept = b" ".join(stored(Shop(store=STORE).warm(1, rows)).values()).decode()
    assert '"value [].salary":[88000.0,88000.0]' in kept
    assert [word for word in ("Oslo", "87654", "pin", "4400.0", "ann@", "5500.0") if word in kept] == []


def test_with_no_capture_a_baseline_holds_no_key_or_number_and_still_sees_a_fault():
    shop = Shop({"telemetry": {"capture": "none"}}, store=STORE).warm(10)
    diagnosis = shop.why(sales(price=...))
    assert diagnosis.suspects[0].evidence == ("missing; usually there (10 of 10 earlier runs)",)
    kept = b" ".join(stored(shop, "hashed").values()).decode() + diagnosis.model_dump_json()
    assert [word for word in ("price", "city", "value ") if word in kept] == []
