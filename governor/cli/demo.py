"""`governor demo`. Everything that it prints about a run comes from that run's report."""

from collections import Counter
from decimal import ROUND_CEILING, Context, Decimal
from typing import Annotated, Any

import typer

from governor.budget.prices import PriceTable, Usage
from governor.cli.options import StoreOption
from governor.cli.output import print_line, print_table
from governor.errors import GovernorError
from governor.records import RunReport, Step
from governor.util.formatting import format_usd, pluralize, styled_status
from governor.util.units import from_units

_MAX_USAGE = Usage(input=2000, output=400)
"""What a real model may use: a few calls, which fit a small context."""
_ACTION_DESCRIPTIONS = {
    "retry": "Governor tried again.",
    "retry_or_degrade": "Governor told the model what to change.",
    "stop_and_report": "Governor stopped the run.",
}


def demo(
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="A real model, such as openai:gpt-4o-mini.")
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible server that has --model.")
    ] = None,
    key_env: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The variable that holds the key. --base-url is sent no other."),
    ] = None,
    store: StoreOption = None,
) -> None:
    """See Governor at work, with no key and no network."""
    if model == "":
        raise GovernorError("--model is empty. Write provider:name, or leave it out for a scripted model.")
    if model is None and (base_url is not None or key_env is not None):
        raise GovernorError("Name the model too, with --model NAME.")
    if base_url is not None and not base_url.lower().startswith(("http://", "https://")):
        raise GovernorError("--base-url must start with http:// or https://, as in http://127.0.0.1:8080/v1.")
    report = _show_forecasts(model, base_url, key_env, store)
    if model is None:
        _show_support(store)
        _show_sales(store)  # Last, since its last run is the one that `why last` is to explain.
    print_line()
    print_line(("What to type next", "bold"), "" if store is None else " (with the same --store)")
    commands = {
        "why last": "where the last run first went wrong",
        f"show {report.id}": "each step of the forecast run",
        "runs": "the newest of these runs",
        "ui --open": "all of it, in a browser",
        "init": "a protocol for your own agent",
    }
    print_table(("", ""), [((f"  governor {command}", "cyan"), what) for command, what in commands.items()])


def _show_forecasts(
    name: str | None, base_url: str | None, key_env: str | None, store: str | None
) -> RunReport:
    from governor_langchain.demo import forecasts, models

    model = forecasts.scripted_model() if name is None else models.real_model(name, base_url, key_env)
    budget = _budget_for(*forecasts.provider_and_name(model), scripted=name is None)
    priced = "total" in budget
    cap = format_usd(Decimal(budget["total"])) if priced else pluralize(budget["max_tokens"], "token")
    print_line(("An agent with a bad argument, a flaky tool and a budget", "bold"))
    print_line()
    print_line(f'A LangGraph agent on {name or "a scripted model"} is asked: "{forecasts.QUESTION}"')
    print_line(
        f"Its protocol allows {forecasts.MAX_DAYS} days in a forecast, "
        f"{forecasts.ATTEMPTS} attempts on a network error, and {cap} in all."
    )
    print_line()
    try:
        report = forecasts.run(model, budget, store)
    except Exception as error:
        if name is None or isinstance(error, GovernorError):
            raise
        raise GovernorError(
            f"The model {name} failed: {type(error).__name__}: {error}\n"
            "Check its name and --base-url. If the server needs a key, name its variable with --key-env."
        ) from error
    for step in report.steps:
        if step.kind == "tool" or step.failures:
            _print_step(step)
    print_line()
    spent = format_usd(report.spent.usd) if priced else f"{report.spent.tokens:,}"
    print_line("The run is ", styled_status(report.status), f", having spent {spent} of its {cap}.")
    return report


def _budget_for(provider: str | None, model: str, *, scripted: bool) -> dict[str, Any]:
    """In dollars where the model has a price, else in tokens."""
    caps: dict[str, Any]
    if scripted:
        caps, output = {"total": "0.002", "prices": {model: {"input": 2.5, "output": 10}}}, 20
    elif (price := PriceTable({}).find(provider, model)) and (cost := price.cost(_MAX_USAGE)):
        caps, output = {"total": Context(prec=1, rounding=ROUND_CEILING).plus(from_units("usd", cost))}, 1000
    else:  # Most likely a local model, which may write slowly.
        caps, output = {"max_tokens": _MAX_USAGE.input + _MAX_USAGE.output}, 200
    allocation = {"max_output_tokens": output, "min_output_tokens": min(output, 64)}
    return {**caps, "allocations": {"llm": allocation}}


def _print_step(step: Step) -> None:
    status, style = styled_status(step.status)
    is_tool = step.kind == "tool"
    print_line((f"{status:8}", style), (step.id, "bold"), f" {step.input}" if is_tool else "", indent=2)
    for failure in step.failures:
        print_line((failure.code, "red"), f": {failure.message}", indent=10)
        # Only a tool's failure goes to the model.
        if failure.action in _ACTION_DESCRIPTIONS and (is_tool or failure.action != "retry_or_degrade"):
            print_line((_ACTION_DESCRIPTIONS[failure.action], "cyan"), indent=10)


def _show_support(store: str | None) -> None:
    from governor_langchain.demo import support

    reports = support.run(store)
    tenants = pluralize(len({report.labels["tenant"] for report in reports}), "tenant")
    statuses = Counter(report.status for report in reports)
    print_line()
    print_line(("A support desk, to look at in the viewer", "bold"))
    print_line()
    print_line(
        f"A scripted agent serves {tenants}, in runs that are dated over the past {support.DAYS} days: "
        f"{', '.join(f'{count} {status}' for status, count in statuses.most_common())}."
    )


def _show_sales(store: str | None) -> None:
    from governor_langchain.demo import sales

    print_line()
    print_line(("A run goes wrong, and nothing raises", "bold"))
    print_line()
    print_line(
        f"A third scripted agent reports the day's sales, {sales.DAYS} days in a row. The last of them:"
    )
    print_line()
    days, diagnosis = sales.run(store)
    for day in days[-3:]:
        failures = pluralize(len(day.report.failures), "failure")
        print_line(
            f"day {day.number}  ", styled_status(day.report.status), f", {failures}  {day.answer}", indent=2
        )
    print_line()
    if not diagnosis.suspects:
        print_line("`governor why` finds no suspect in the last run.")
    for suspect in diagnosis.suspects[:1]:
        print_line(
            "`governor why` compares the last run with the others, and names ", (suspect.step.id, "bold"), ":"
        )
        for evidence in suspect.evidence:
            print_line((evidence, "cyan"), indent=2)
