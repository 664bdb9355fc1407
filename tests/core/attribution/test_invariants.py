"""A tool's invariants, learnt from a few runs of a made-up billing API."""

import copy
import random
from itertools import count

import pytest
from langchain_core.tools import StructuredTool

from governor import Governor
from governor.stores import open_store

STORE = "sqlite:///governor.db"


def invoice(number, lines=None):
    rng = random.Random(number)
    rows = [
        {"id": f"L{number}-{at}", "cost": rng.randint(1001, 4999) / 100, "units": rng.randint(2, 9)}
        for at in range(lines or rng.randint(2, 4))
    ]
    cards = [f"card{rng.choice('ABCDEF')}{rng.choice('ghijkl')}" for _ in range(rng.randint(1, 3))]
    return {
        "invoice_id": f"INV-{number}",
        "owner": f"Owner {number}",
        "state": "open",
        "due": f"2031-03-{rng.randint(10, 28)}",
        "lines": rows,
        "largest": max(rows, key=lambda row: row["cost"])["id"],
        "total": round(sum(row["cost"] * row["units"] for row in rows), 2),
        "cards": {card: {"card": card, "bank": "North"} for card in cards},
    }


class Billing:
    """Each run is about a new invoice, and each call returns what the test says."""

    def __init__(self, protocol=None, store="memory://"):
        self.gov, self._numbers = Governor(protocol, store=store), count(1000)

    def run(self, calls, drive=None):
        """`calls` maps an invoice to (tool, arguments besides its id, result) for each call."""
        record = invoice(next(self._numbers))
        with self.gov.run() as run:
            for name, args, result in calls(copy.deepcopy(record)):
                tool = StructuredTool(
                    name=name, description=name, args_schema={"type": "object"}, func=lambda r=result, **_: r
                )
                tool, args = self.gov.wrap(tool), {"invoice_id": record["invoice_id"]} | args
                drive.invoke(tool, args) if drive else tool.invoke(args)
        return run.id

    def warm(self, runs, calls):
        assert [self.found(calls) for _ in range(runs)] == [[]] * runs
        return self

    def found(self, calls, drive=None):
        suspects = self.gov.why(self.run(calls, drive)).suspects
        return [f"{each.step.id} {line}" for each in suspects[:1] for line in each.evidence]


def read(change=dict):
    return lambda record: [("get", {}, change(record))]


def with_fields(**fields):
    return read(lambda record: record | fields)


def in_cents(record):
    return record | {"lines": [row | {"cost": round(row["cost"] * 100)} for row in record["lines"]]}


def renamed(record):
    record["status"] = record.pop("state")
    return record


def repeated_id(record):
    record["lines"][1]["id"] = record["lines"][0]["id"]
    return record


def one_row_without_units(record):
    del record["lines"][0]["units"]
    return record


FAULTS = {
    "another entity": (2, read(lambda _: invoice(7)), "invoice_id: does not match the call's argument"),
    "date format": (2, with_fields(due="03/14/2031"), "due: a date with slashes; usually an ISO date"),
    "null": (3, with_fields(owner=None), "owner: empty; usually not empty"),
    "renamed": (2, read(renamed), "state: missing; usually there"),
    "repeated rows": (2, read(lambda r: r | {"lines": r["lines"] * 2}), "rows repeated; usually unique"),
    "repeated id": (3, read(repeated_id), "lines[].id: repeated in 1 row; usually unique"),
    "lost row": (
        8,
        read(lambda record: record | {"lines": record["lines"][1:]}),
        "total = sum(lines[].cost * lines[].units): ",
    ),
    "reference": (10, with_fields(largest="L0-0"), "largest in lines[].id: the value not found"),
    "partial key": (10, read(one_row_without_units), "lines[].units: missing in 1 of"),
    "page": (2, read(lambda _: "<html><p>Back soon</p></html>"), "text; usually an object"),
}


@pytest.mark.parametrize(("runs", "calls", "evidence"), FAULTS.values(), ids=FAULTS)
def test_a_broken_invariant_says_what_was_seen_what_held_and_in_how_many_runs(runs, calls, evidence):
    found = Billing().warm(runs, read()).found(calls)
    assert any(evidence in line and line.endswith(f"({runs} of {runs} earlier runs)") for line in found), (
        found
    )


def test_another_unit_is_told_from_a_large_amount(drive):
    billing = Billing().warm(4, read())
    assert billing.found(with_fields(total=9_876.54)) == []
    assert "ends in more zeros than in 5 earlier runs" in billing.found(read(in_cents), drive)[0]


def test_a_large_customer_and_a_small_one_are_no_suspects():
    billing = Billing().warm(20, read())
    for lines in (300, 1):
        sized = read(lambda record, lines=lines: invoice(int(record["invoice_id"][4:]), lines))
        assert billing.found(sized) == []


@pytest.mark.parametrize("nothing", [[], "No invoices were found for this id.", {"message": "Not found"}])
def test_a_search_that_finds_nothing_is_no_suspect(nothing):
    Billing().warm(12, read(lambda record: record["lines"])).warm(2, read(lambda _: nothing))


def test_an_empty_search_is_no_suspect_for_its_size_either():
    def search(count):
        return read(lambda record: [{"owner": record["owner"], "text": "Paid in full. " * 20}] * count)

    assert Billing().warm(25, search(1)).found(search(0)) == []


def test_a_field_that_is_sometimes_null_makes_its_neighbours_need_more_runs():
    billing = Billing().warm(1, with_fields(note=None)).warm(5, with_fields(note="Paid late"))
    assert billing.found(with_fields(note="Paid late", owner=None)) == []


def test_a_tool_with_no_history_is_checked_against_one_that_returns_the_same_records():
    billing = Billing().warm(4, read())
    (line,) = billing.found(lambda record: [("copy", {}, record | {"due": "14.03.2031"})])
    assert line.startswith("copy#1 due: a date with dots")


def close(change):
    return lambda record: [("get", {}, record), ("close", {}, change(record))]


def closed(record):
    return record | {"state": "closed"}


def test_a_write_that_does_not_make_the_change_is_named_without_history(drive):
    def calls(state):
        return lambda record: [("get", {}, record), ("set", {"state": state}, record)]

    assert Billing().found(calls("open"), drive) == []
    assert Billing().found(calls("void"), drive) == [
        "set#1 the same record as in get#1, without the change asked for"
    ]


def test_a_read_that_shows_the_record_from_before_a_write_is_stale():
    def calls(last):
        return lambda record: [*close(closed)(record), ("get", {}, last(record))]

    assert Billing().found(calls(closed)) == []
    assert Billing().found(calls(dict)) == ["get#2 the record as it was before close#1 changed it"]


def test_a_read_is_checked_against_a_write_that_only_acknowledges():
    def calls(last):
        return lambda record: [
            ("get", {}, record),
            ("set", {"state": "closed"}, "OK"),
            ("get", {}, last(record)),
        ]

    (line,) = Billing().warm(2, calls(closed)).found(calls(dict))
    assert line.startswith("get#2 the record without the change that set#1 asked for")


def test_a_write_is_checked_for_what_it_always_changed_and_always_kept():
    billing = Billing().warm(6, close(closed))
    assert billing.found(close(lambda record: closed(record) | {"owner": "Eve"})) == [
        "close#1 owner: differs from the same record in get#1; usually the same (6 of 6 earlier runs)"
    ]
    assert billing.found(close(dict))[0].startswith("close#1 the same record as in get#1; usually changed")


def test_feedback_decides_whether_an_exception_ends_an_invariant():
    billing, odd = Billing().warm(12, read()), with_fields(owner=None)
    run_id = billing.run(odd)
    billing.gov.feedback(run_id, ok=False)
    assert billing.found(odd) == ["get#1 owner: empty; usually not empty (12 of 12 earlier runs)"]
    billing.gov.feedback(run_id, ok=True)
    assert billing.found(odd) == []


@pytest.mark.parametrize(
    ("capture", "space", "names"),
    [("preview", "named", []), ("none", "hashed", ["invoice", "lines", "cost"])],
)
def test_invariants_are_shared_through_the_store_and_hold_no_values(capture, space, names):
    protocol = {"telemetry": {"capture": capture}}
    Billing(protocol, STORE).warm(8, close(closed)).gov.close()
    kept = b" ".join(open_store(STORE).get_all(f"baselines 1 {space} default").values()).decode()
    values = [
        "INV-",
        "inv-",
        "Owner",
        "L1000",
        "North",
        "2031-",
        *invoice(1000)["cards"],
        f"{invoice(1000)['total']},",
    ]
    assert [word for word in (*values, *names) if word in kept] == []
    found = Billing(protocol, STORE).found(with_fields(total=123.45))
    assert found[0].endswith("apart; usually equal (8 of 8 earlier runs)")


def test_a_sample_stays_small_for_a_wide_and_long_result():
    names = [a + b for a in "abcdefgh" for b in "abcdefgh"]
    rows = [{name: at if name < "e" else f"x{at}" for name in names} for at in range(1000)]
    billing = Billing(store=STORE).warm(4, read(lambda _: rows))
    billing.gov.close()
    assert max(map(len, open_store(STORE).get_all("baselines 1 named default").values())) < 20_000


def test_a_repeated_row_that_the_total_includes_is_meant():
    def bought_twice(record):
        first = record["lines"][0]
        total = round(record["total"] + first["cost"] * first["units"], 2)
        return record | {"lines": [*record["lines"], first], "total": total}

    assert Billing().warm(4, read()).found(read(bought_twice)) == []


def test_a_full_page_need_not_have_all_the_rows_that_are_counted():
    def page(rows, total):
        return read(lambda record: {"total": total, "rows": invoice(record["total"], rows)["lines"]})

    billing = Billing()
    for rows in (2, 3, 4, 5, 6) * 2:
        billing.warm(1, page(rows, rows))
    assert "total = count(rows)" in billing.found(page(2, 5))[0]
    assert billing.found(page(7, 9)) == []


@pytest.mark.parametrize("blank", ["", None])
def test_a_field_that_a_call_cleared_may_be_empty(blank):
    def clear(record):
        after = record | {"owner": blank}
        return [("get", {}, record), ("set", {"owner": blank}, after), ("get", {}, after)]

    assert Billing().warm(4, read()).found(clear) == []


def test_what_a_write_keeps_is_learnt_for_each_set_of_arguments():
    def update(side_effect, **fields):
        return lambda record: [("get", {}, record), ("set", fields, record | fields | side_effect)]

    billing = Billing().warm(6, update({}, owner="Eve"))
    assert billing.found(update({"due": "2031-04-01"}, state="extended")) == []


def test_a_record_may_differ_after_a_call_that_only_acknowledges():
    def calls(name, change):
        return lambda record: [("get", {}, record), (name, {}, "OK"), ("get", {}, change(record))]

    assert Billing().warm(6, calls("remind", dict)).found(calls("close", closed)) == []


def test_a_write_that_selects_rows_must_change_the_record():
    def dispute(change):
        return lambda record: [
            ("get", {}, record),
            ("dispute", {"units": record["lines"][0]["units"]}, change(record)),
        ]

    (line,) = Billing().warm(2, dispute(closed)).found(dispute(dict))
    assert line.startswith("dispute#1 the same record as in get#1; usually changed")


@pytest.mark.parametrize(("between", "blamed"), [([], 0), ([("pay", {}, "OK")], 1)])
def test_a_bad_result_is_not_cleared_by_a_good_one_after_another_tool_has_acted(between, blamed):
    found = Billing().warm(3, read()).found(lambda r: [("get", {}, invoice(7)), *between, ("get", {}, r)])
    assert sum(line.startswith("get#1 invoice_id") for line in found) == blamed


@pytest.mark.parametrize(
    "declined", [{"success": False, "message": "It is paid."}, "Unable to close a paid invoice."]
)
def test_a_declined_call_is_no_suspect_however_it_is_worded_but_an_outage_is(declined):
    billing = Billing().warm(3, close(closed)).warm(2, close(lambda _: declined))
    outage = close(lambda _: {"success": False, "message": "Something went wrong."})
    assert billing.found(outage) == ["close#1 its result says that the service failed"]


def test_errors_that_are_each_corrected_are_no_suspect():
    def calls(record):
        return [("get", {}, "Error: no such invoice")] * 3 + [("get", {}, record)] * 3

    assert Billing().found(calls) == []


def test_names_that_are_keys_stay_out_of_baselines():
    maps = with_fields(hours={"Ada Berg": 3, "Bo": 4}, spent_by_user={"cyd": 5})
    Billing(store=STORE).warm(2, maps).gov.close()
    kept = b" ".join(open_store(STORE).get_all("baselines 1 named default").values()).decode()
    assert [word for word in ("hours", "Ada", "Bo", "cyd") if word in kept] == ["hours"]
