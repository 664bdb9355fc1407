import json

import orjson
import pytest
from langchain_core.tools import tool

from governor import Governor
from governor.attribution import sampling
from governor.attribution.long_texts import LongText
from governor.attribution.sampling import LARGE_BYTES, SampledRows, count_rows, load_sample
from governor.testing import call
from tests.core.attribution.parts import Shop, converse, sales, step_of

ROWS = [{"id": n, "lines": [{"cost": 1}, {"cost": 2}], "note": 'é "},{"id": ]'} for n in range(6000)]
FORMS = {
    "data": lambda value: value,
    "text": json.dumps,
    "indented text": lambda value: json.dumps(value, indent=2),
}


@pytest.fixture
def parsed(monkeypatch):
    """The size of each JSON text that is parsed."""
    sizes, loads = [], orjson.loads
    monkeypatch.setattr(orjson, "loads", lambda data: sizes.append(len(data)) or loads(data))
    return sizes


@pytest.mark.parametrize("form", FORMS)
def test_a_long_list_is_sampled_and_counted_with_all_that_is_around_it(form):
    value = {"filters": [{"by": "city"}, {"by": "day"}], "pages": [{"rows": ROWS}], "total": 7}
    found = load_sample(orjson.dumps(FORMS[form](value)))
    rows = found["pages"][0].pop("rows")
    assert found == value | {"pages": [{}]}
    assert (type(rows), count_rows(rows), rows[0], rows[-1]) == (SampledRows, 6000, ROWS[0], ROWS[-1])
    ids = [row["id"] for row in rows]
    assert ids == sorted(set(ids)) and rows == [ROWS[n] for n in ids]
    assert len(rows) < 700 and any(2000 < n < 4000 for n in ids)


@pytest.mark.parametrize(
    "value",
    [
        {"first": ROWS, "second": ROWS},
        [{"id": n, "parts": [{"id": 1}, {"id": 2}]} for n in range(9000)],
        [{"id" if n % 2 == 0 else "other": "x" * 50} for n in range(9000)],
        list(range(90_000)),
    ],
    ids=["two lists", "rows like their parts", "two kinds of row", "numbers"],
)
def test_what_cannot_be_sampled_is_read_whole(value):
    assert len(data := orjson.dumps(value)) > LARGE_BYTES
    assert load_sample(data) == value


@pytest.mark.parametrize("offset", range(8))
def test_a_long_text_keeps_its_start_and_about_its_length(offset):
    text = "x" * offset + "é\n\x01" * 50_000
    found = load_sample(orjson.dumps(text))
    assert found[:1000] == text[:1000] and len(found) == pytest.approx(len(text), rel=0.01)


def test_faults_in_a_sampled_result_are_found(monkeypatch):
    monkeypatch.setattr(sampling, "LARGE_BYTES", 20_000)
    shop = Shop().warm(11, lambda: sales(1000))
    assert shop.why(sales(1000)).suspects == ()
    assert "400 rows; usually 1,000" in shop.why(sales(400)).suspects[0].evidence
    assert "[].city: missing" in shop.why(sales(1000, city=...)).suspects[0].evidence[0]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("value", "found"),
    [
        ("ORD-55", True),
        ("ord-5", False),
        ("nord-55", False),
        ("Straße 9", True),
        ("a/b c", True),
        ("Q-123", True),
        ("ORD", False),
    ],
)
def test_large_json_is_searched_for_whole_values(form, value, found):
    data = orjson.dumps(FORMS[form]({"note": "see\nOrd-55, STRASSE 9 or a/b c, “Q-123”"}))
    assert LongText(data).has(value) is found


@pytest.mark.parametrize("result", ["word " * 100_000 + "ORD-5555", [*ROWS, {"id": "ORD-5555"}]], ids=type)
def test_a_large_result_is_a_source_without_being_parsed_again(result, parsed):
    @tool
    def read():
        """A long page."""
        return result

    @tool
    def act(known: str, invented: str, small: int) -> str:
        """Act."""
        return "done"

    replies = [call("read"), call("act", known="ORD-5555", invented="ORD-5556", small=777), "Done."]
    with Governor(store="memory://") as gov:
        report = converse(gov, replies, [read, act])
    assert step_of(report, "act#1").origins == {"known": ("read#1",), "invented": ("nowhere",)}
    assert max(parsed) < LARGE_BYTES // 4


def test_the_history_that_a_run_is_given_is_parsed_once(parsed):
    with Governor(store="memory://") as gov:
        converse(gov, ["Done."], [], "word " * 2000, system_prompt="Be brief.")
    assert sum(size > 10_000 for size in parsed) == 1
