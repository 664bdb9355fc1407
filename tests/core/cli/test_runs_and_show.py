import re
from decimal import Decimal

import pytest
from langchain_core.tools import tool

from governor import Governor, RunReport, Step
from governor.stores import open_store
from governor.stores.base import RunWrite
from governor.testing import call, inject
from governor.util.formatting import format_duration, format_usd
from tests.core.cli.agents import HOSTILE, HOSTILE_SHOWN, PRICES, adder, ask, line_with


@pytest.fixture
def corrected():
    """A run whose first call is refused."""
    gov = Governor({"task": "sums", "budget": {"prices": PRICES}})
    return ask(gov, adder(gov, call("add", a="x", b=2), call("add", a=1, b=2), "3"), tenant="acme")


@pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)
def test_runs_are_listed_newest_first(cli, store_url):
    for task, name in ("a", "first"), ("b", "second"), ("a", "third"):
        ask(Governor({"task": task}, store=store_url), id=name)

    def listed(*args):
        return [run["id"] for run in cli("runs", "--json", "--store", store_url, *args).json]

    assert listed() == ["third", "second", "first"]
    assert listed("--task", "a") == ["third", "first"]
    assert listed("-n", 1) == ["third"]
    assert "older runs" in cli("runs", "-n", 2, "--store", store_url).out
    assert "older runs" not in cli("runs", "-n", 3, "--store", store_url).out


def test_a_row_has_status_cost_and_failures(cli, corrected):
    row = line_with(corrected.id, cli("runs").out)
    assert row[:3] + row[-2:] == [corrected.id, "sums", "completed", f"${corrected.spent.usd}", "1"]


def test_a_failure_filter_takes_a_code_as_a_protocol_spells_it(cli):
    gov = Governor({"tools": {"add": {"on_failure": [{"code": "TIMEOUT"}]}}})
    with inject(gov, "add", TimeoutError()):
        run = ask(gov, adder(gov, call("add", a=1, b=2), "3"))

    for code in "TIMEOUT", "timeout", "tool_call_timeout":
        assert [each["id"] for each in cli("runs", "--failure", code, "--json").json] == [run.id]
    code, _, err = cli("runs", "--failure", "BUDGET_EXCEEDED")
    assert code == 2 and "BUDGET_EXCEEDED_LLM or BUDGET_EXCEEDED_TOOL" in err


def test_an_empty_list_of_runs_is_not_an_error(cli, corrected):
    assert "governor demo" in cli("runs", "--store", "memory://").out
    assert "no runs of the task 'other'" in cli("runs", "--task", "other").out
    assert cli("runs", "--task", "other", "--json") == (0, "[]\n", "")


def test_show_draws_steps_inside_their_nodes_with_edges_and_failures(cli, corrected):
    code, out, _ = cli("show", corrected.id[:6])
    assert code == 0 and "tenant=acme" in out
    assert re.search(
        r"\ntools#1 .*\n└ add#1 +refused .* scripted#1\n +TOOL_CALL_INVALID: .*retry_or_degrade", out
    )
    assert line_with("└ scripted#2", out)[-3:] == [f"${corrected.steps[5].cost.usd}", "scripted#1", "add#1"]


def test_show_can_list_only_failures(cli, corrected):
    assert re.findall(r"^\w+#\d+", cli("show", "--failures").out, re.M) == ["add#1"]


def test_one_step_by_its_id_or_its_span(cli, corrected):
    step = next(step for step in corrected.steps if step.id == "add#2")
    for args in ["--step", "add#2"], [step.span_id]:
        out = cli("show", *args).out
        assert step.input_hash in out and step.output_hash in out and '{"a":1,"b":2}' in out
        assert Step.model_validate(cli("show", *args, "--json").json) == step


def test_json_is_the_report(cli, corrected):
    assert RunReport.model_validate(cli("show", "--json").json) == corrected


@pytest.mark.parametrize(
    ("args", "hint"), [(["nope"], "governor runs"), (["--step", "ad#2"], "add#2"), (["\udcff"], "no run")]
)
def test_an_unknown_run_or_step_is_wrong_usage(cli, corrected, args, hint):
    code, out, err = cli("show", *args)
    assert (code, out) == (2, "") and hint in err


@pytest.mark.parametrize(
    ("limit", "shown"), [(4, [0, 1, 298, 299]), (1, [299]), (0, range(300)), (300, range(300))]
)
def test_a_long_run_is_shown_from_both_ends(cli, corrected, limit, shown):
    # Their parent is not stored, as in a run that is still going.
    steps = [corrected.steps[1].model_copy(update={"id": f"s#{n}", "number": n}) for n in range(300)]
    open_store().write(
        [RunWrite(open_store().summary(corrected.id).model_copy(update={"id": "long"}), steps, 60)]
    )
    out = cli("show", "long", "--limit", limit).out
    assert re.findall(r"^s#(\d+)", out, re.M) == [str(n) for n in shown]
    assert (f"{300 - len(shown)} more steps" in out) == (len(shown) < 300)


@pytest.mark.parametrize("terminal", ["0", "1"], ids=["pipe", "terminal"])
@pytest.mark.parametrize(
    "args", [["runs"], ["show"], ["show", "--step", HOSTILE], ["show", HOSTILE + "?"]], ids=repr
)
def test_control_characters_in_user_text_are_escaped(cli, monkeypatch, terminal, args):
    @tool(HOSTILE)
    def echo(text: str) -> str:
        """Echo."""
        return text

    gov = Governor()
    ask(gov, adder(gov, call(HOSTILE, text=HOSTILE), "done", tools=[echo]), id=HOSTILE, tenant=HOSTILE)
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("COLUMNS", "300")
    _, out, err = cli(*args)
    assert HOSTILE_SHOWN in out + err
    assert all(line.isprintable() for line in re.sub(r"\x1b\[[\d;]*m", "", out + err).split("\n"))
    assert cli("show", "--json").out.isascii()


@pytest.mark.parametrize(
    ("usd", "shown"),
    [
        ("0", "$0.00"),
        ("2", "$2.00"),
        ("0.5", "$0.50"),
        ("1234.567", "$1,234.57"),
        ("0.0123456", "$0.0123"),
        ("1e-9", "$0.000000001"),
    ],
)
def test_money(usd, shown):
    assert format_usd(Decimal(usd)) == shown


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [
        (0.00042, "0.4 ms"),
        (0.25, "250 ms"),
        (0.9999, "1.0 s"),
        (59.99, "1m"),
        (125, "2m 5s"),
        (93700, "1d 2h"),
    ],
)
def test_durations(seconds, shown):
    assert format_duration(seconds) == shown
