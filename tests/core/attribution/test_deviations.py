import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.attribution.parts import Shop, sales, step_of, suspects


def test_a_query_that_returns_few_rows_is_named_above_the_steps_that_passed_them_on(drive):
    shop = Shop().warm()
    diagnosis = shop.gov.why(shop.run(sales(3), drive).id)
    assert suspects(diagnosis) == ["query#1", "fetch#1", "tally#1"]
    (evidence,) = diagnosis.suspects[0].evidence
    low, high = map(int, evidence.removeprefix("3 rows; usually ").split(" to "))
    assert 55 <= low < high <= 70
    assert (diagnosis.path, diagnosis.notes) == (("query#1", "fetch#1", "tally#1"), ())
    assert "comes after query#1" in diagnosis.suspects[2].evidence[-1]


@pytest.mark.parametrize(
    ("result", "evidence"),
    [
        ([], "0 rows; usually"),
        (None, "empty; usually not empty"),
        ("No results.", "text; usually a list"),
        (sales(price=None), "[].price: empty; usually not empty"),
        (sales(price="19.99"), "[].price: text; usually a number"),
        (sales(price=float("nan")), "[].price: text; usually a number"),
        (sales(price=2000), "times larger than usual"),
        (sales(price=0.2), "times smaller than usual"),
        (sales(price=0), "[].price: zero"),
        (sales(price=..., cost=20), "[].price: missing; usually there"),
        (json.dumps(sales(3)), "3 rows; usually"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_silent_fault_is_described_in_the_evidence(result, evidence):
    first = Shop().warm(10).why(result).suspects[0]
    assert first.step.id == "query#1"
    assert evidence in first.evidence[0]


def test_healthy_runs_a_new_key_many_rows_and_a_slow_call_have_no_suspect():
    def slow():
        # The tolerance grows with the square of the usual latency, which a loaded machine raises.
        time.sleep(0.6 * (1 + usual / 50) ** 2)
        return sales()

    shop = Shop()
    usual = sorted(step_of(shop.run(), "query#1").duration_ms for _ in range(20))[-2]
    assert [suspects(shop.why()) for _ in range(10)] == [[]] * 10
    for result, kind in [(sales(extra=1), "keys"), (sales(600), "rows"), (slow, "latency")]:
        report = shop.run(result)
        assert (kind, False) in [(each.kind, each.strong) for each in step_of(report, "query#1").deviations]
        assert shop.gov.why(report.id).suspects == ()


def test_a_repeated_result_is_stale_only_if_results_are_usually_new():
    shop, rows = Shop().warm(), sales()
    assert suspects(shop.why(rows)) == []
    assert shop.why(rows).suspects[0].evidence == ("the same result as before, for another input",)
    assert suspects(Shop().warm(result=rows).why(rows)) == []


def test_old_dates_are_stale():
    def dated(days):
        return lambda: sales(at=(datetime.now(UTC) - timedelta(days=days)).isoformat())

    (evidence,) = Shop().warm(10, dated(0)).why(dated(3)).suspects[0].evidence
    assert evidence == "[].at: its newest date is much older than usual"


def test_an_object_keyed_by_data_is_measured_as_rows():
    def by_id(size=None):
        return {row["id"]: row for row in sales(size)}

    shop = Shop().warm(10, by_id)
    assert suspects(shop.why(by_id)) == []
    assert shop.why(by_id(2)).suspects[0].evidence[0].startswith("2 rows; usually")


def test_a_payload_too_large_to_read_is_compared_by_size():
    shop = Shop().warm(10, lambda: [sales(1), "x" * 1_100_000])
    assert "bytes; usually 1,100," in shop.why([]).suspects[0].evidence[0]


@pytest.mark.slow
def test_any_json_is_analysed(caplog):
    shop = Shop().warm(10)
    atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12)
    keys = st.sampled_from(["price", "id", "at", "error", "a,b", ""]) | st.text(max_size=4)
    dates = st.sampled_from(["0001-01-01T00:00+23:00", "9999-12-31", "2024-13-45", "[1,", "1e999"])
    data = st.recursive(
        atoms | dates, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=12
    )

    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(data)
    def analysed(value):
        assert step_of(shop.run([value]), "query#1").baseline_runs is not None

    analysed()
    assert "could not be analysed" not in caplog.text
