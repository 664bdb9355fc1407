"""`governor budget set`, `adjust` and `log`, and `governor spend`."""

import csv
import io
import shlex
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from governor import Governor
from governor.stores import base
from governor.testing import FakeClock
from tests.integration.fleet.support import given, outcome, pay_tool, protocol

QUOTA = {"per": "tenant", "window": "month", "total": 2}


@pytest.fixture
def run(cli):
    def run(command, code=0):
        result = cli(*shlex.split(command))
        assert result.code == code, result
        return result

    return run


@pytest.fixture
def shop():
    """`shop(caps)` makes a Governor with a `pay`, which returns how many calls of $1 were admitted."""
    made = []

    def make(*shared, task="shop", **options):
        made.append(gov := Governor(protocol(*shared) | {"task": task}, **options))
        tool = gov.wrap(pay_tool())
        gov.pay = lambda n=1, **labels: [outcome(tool.invoke, {}, given(**labels)) for _ in range(n)].count(
            "ok"
        )
        return gov

    yield make
    for gov in made:
        gov.close()


def spent(gov, tenant):
    return [each.spent for each in gov.balances(tenant=tenant)]


def reported(run, options=""):
    return {row["tenant"]: row["usd"] for row in run(f"spend --by tenant --json {options}").json}


def test_an_override_applies_to_one_tenant_until_it_is_cleared(run, shop):
    gov = shop(QUOTA)
    gov.pay(3, tenant="a")
    assert "$4.00 (override)" in run("budget set --label tenant=a --total 4 --reason trial").out
    run("budget set --label tenant=new --total 0")
    assert (gov.pay(9, tenant="a"), gov.pay(9, tenant="b"), gov.pay(tenant="new")) == (2, 2, 0)
    assert gov.balances(tenant="a")[0].total == 4
    assert [(each["limit"], each["overridden"]) for each in run("budget --label tenant=a --json").json] == [
        ("4", True)
    ]
    run("budget set --label tenant=new --clear")
    assert gov.pay(9, tenant="new") == 2
    log = [
        (each["action"], each["owner"], each["amount"], each["reason"])
        for each in run("budget log --json").json
    ]
    assert log == [("set", "a", "4", "trial"), ("set", "new", "0", ""), ("clear", "new", None, "")]
    assert "Set the cap of tenant=a to $4 for each month  trial" in run("budget log --label tenant=a").out


def test_an_override_asks_which_of_several_caps(run, shop):
    gov = shop(QUOTA, QUOTA | {"window": None}, QUOTA | {"ledger": "company"})
    gov.pay(tenant="a")
    command = "budget set --label tenant=a --total 9"
    assert "--ledger 'company' or 'shop'" in run(command, 2).err
    assert "--window none or month" in run(f"{command} --ledger shop", 2).err
    run(f"{command} --ledger shop --window none")
    assert [each.total for each in gov.balances(tenant="a")] == [2, 9, 2]


def test_a_cap_that_nobody_has_used_can_be_named(run, shop):
    gov = shop(QUOTA)
    gov.runs()  # This creates the store.
    assert "--ledger and --window" in run("budget set --label tenant=a --total 3", 2).err
    run("budget set --label tenant=a --total 3 --ledger shop --window month")
    assert gov.pay(9, tenant="a") == 3


def test_an_adjustment_changes_each_of_the_tenants_caps_and_the_report_once(run, shop):
    gov = shop(QUOTA, QUOTA | {"window": None}, {"per": "task", "total": 9})
    gov.pay(2, tenant="a")
    assert "Refunded $1.000000001 to tenant=a" in run("budget adjust --label tenant=a --usd -1.000000001").out
    run("budget adjust --label tenant=new --usd 0.000000001 --reason setup")
    assert spent(gov, "a") == [Decimal("0.999999999")] * 2 + [2]
    assert gov.balances(tenant="new")[0].total == 2
    assert reported(run) == {"a": "0.999999999", "new": "0.000000001"}
    assert {row["task"]: row["usd"] for row in run("spend --json").json} == {"shop": "2", None: "-1"}
    assert [row["adjusted_usd"] for row in run("spend --by day --json").json] == ["-1"]
    assert gov.pay(9, tenant="a") == 1


def test_a_refund_of_more_than_was_spent_changes_nothing(run, shop):
    gov = shop(QUOTA)
    gov.pay(tenant="a")
    assert (
        "has spent $1, and a refund cannot be more"
        in run("budget adjust --label tenant=a --usd -1.01", 2).err
    )
    assert (spent(gov, "a"), reported(run), run("budget log --json").json) == ([1], {"a": "1"}, [])


def test_a_month_that_has_ended_is_refunded_in_its_report_only(run, shop):
    shop(QUOTA, clock=FakeClock(datetime(2024, 2, 29, tzinfo=UTC).timestamp())).pay(2, tenant="a")
    gov = shop(QUOTA)
    gov.pay(tenant="a")
    run("budget adjust --label tenant=a --usd -1.5 --month 2024-02")
    run("budget adjust --label tenant=a --usd -0.6 --month 2024-02", 2)
    assert (reported(run, "--month 2024-02"), reported(run), spent(gov, "a")) == (
        {"a": "0.5"},
        {"a": "1"},
        [1],
    )
    assert reported(run, "--since 2024-02-29") == {"a": "1.5"}
    assert reported(run, "--until 2024-02-28") == {}


def test_a_tenant_without_a_cap_can_be_refunded(run, shop):
    gov = shop()
    gov.pay(2, tenant="a")
    gov.close()
    run("budget adjust --label tenant=a --usd -0.5")
    assert reported(run) == {"a": "1.5"}


def test_labels_stay_text_in_a_spreadsheet_and_a_terminal(run, shop):
    changed = ["=1+1", "+a", "-a", "@a", " =a", "'a", "007", "1e5", "3/4", "Mar 1", "TRUE", "1" * 20]
    kept = ["acme", "42", 'é, "x"', "3f9c", "march", "a=b"]
    gov = shop(QUOTA)
    for tenant in (*changed, *kept, "\x1b[2J\n=a"):
        gov.pay(tenant=tenant)
    rows = list(csv.DictReader(io.StringIO(run("spend --by tenant --csv").out)))
    assert {row["tenant"] for row in rows} == {*(f"'{each}" for each in changed), *kept, r"\x1b[2J\n=a"}
    assert {row["usd"] for row in rows} == {"1"}
    assert set(reported(run)) == {*changed, *kept, "\x1b[2J\n=a"}
    assert "\x1b" not in run("spend --by tenant").out


def test_a_label_can_have_the_name_of_a_column(run, shop):
    shop(QUOTA).pay(tenant="a", model="mine", usd="text")
    (row,) = run("spend --by model --by label:model --json").json
    assert (row["model"], row["label:model"]) == (None, "mine")
    (row,) = run("spend --by usd --json").json
    assert (row["label:usd"], row["usd"]) == ("text", "1")


def test_spend_warns_of_two_labels_that_were_not_kept_together(run, shop):
    shop(QUOTA).pay(tenant="a", team="x", feature="chat")
    assert run("spend --label tenant=a --by feature").err == ""
    assert "team and feature were not kept together" in run("spend --label team=x --by feature").err


def test_spend_warns_of_a_label_with_too_many_values(run, shop, monkeypatch):
    monkeypatch.setattr(base, "MAX_BOUNDED_ROWS", 1)
    gov = shop(QUOTA)
    for number in range(2):
        gov.pay(tenant="a", request=number)
    result = run("spend --by request")
    assert "(none)" in result.out and "budget.spend_labels" in result.err
    assert result.out.splitlines()[-1].split()[:2] == ["Total", "$2.00"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("budget set --label tenant=a", "Give one of"),
        ("budget set --label tenant=a --total 1 --clear", "Give one of"),
        ("budget set --label tenant=a --total -1", "negative"),
        ("budget set --label tenant=a --total 1,5", "must be a number"),
        ("budget set --label tenant=a --total nan", "must be a number"),
        ("budget set --label tenant=a --total 1e99", "above the limit"),
        ("budget set --label tenant=a --max-tokens 1.5", "steps of 1"),
        ("budget set --label tenant=a --max-tokens 5", "No cap per tenant in tokens"),
        ("budget set --label tenant=a --total 1 --window year", "one of none, month"),
        ("budget set --label tenant= --total 1", "has no value"),
        ("budget set --label tennant=a --total 1", "No cap per tennant"),
        ("budget set --label tenant=a --label plan=b --total 1", "one label"),
        ("budget set --label tenant=a --clear", "no override"),
        ("budget --store memory:// set --label tenant=a --total 1", "options after"),
        ("budget adjust --label tenant=a --usd 0", "changes nothing"),
        ("budget adjust --label tenant=a --usd 1e-10", "steps of 0.000000001"),
        ("budget adjust --label tenant=a --usd 1 --ledger other", "No cap per tenant"),
        ("budget adjust --label tenant=a --usd 1 --month 2999-01", "has not begun"),
        ("spend --month 2026-13", "YYYY-MM"),
        ("spend --since yesterday", "YYYY-MM-DD"),
        ("spend --since 2026-02-02 --until 2026-02-01", "is after"),
        ("spend --month 2026-01 --since 2026-01-02", "either"),
        ("spend --csv --json", "Choose one"),
        ("spend --by a --by b --label c=d", "2 labels"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(run, shop, command, message):
    shop(QUOTA).pay(tenant="a")
    assert message in run(command, 2).err
    assert run("budget log --json").json == []
