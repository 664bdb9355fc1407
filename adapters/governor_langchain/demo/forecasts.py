"""An agent that asks for too much, of a service that drops a request, on a budget that runs out."""

import itertools
import random
from contextlib import closing, suppress
from decimal import ROUND_CEILING, Context
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage
from langchain_core.tools import BaseTool, tool

from governor import Governor, RunReport, RunStopped
from governor.budget.caps import from_units
from governor.budget.prices import Prices, Usage
from governor_langchain.testing import ScriptedModel, call

CITIES = ("Lisbon", "Oslo", "Cairo", "Lima", "Hanoi", "Perth")
QUESTION = f"Get the 14-day forecast for {', '.join(CITIES)}, one city at a time. Which is warmest?"
MOST_DAYS = 7
ATTEMPTS = 3
_ALLOWANCE = Usage(input=2000, output=400)
"""What a real model may use: a few calls, which fit a small context."""


def scripted_model() -> ScriptedModel:
    corrected = [call("get_forecast", city=city, days=MOST_DAYS) for city in CITIES]
    return ScriptedModel([call("get_forecast", city=CITIES[0], days=14), *corrected, "That is all of them."])


def budget_for(model: BaseChatModel) -> dict[str, Any]:
    """In dollars where the model has a price, else in tokens."""
    if isinstance(model, ScriptedModel):
        return {"total": "0.002", "prices": {model.model: {"input": 2.5, "output": 10}}, **_output(most=20)}
    named = model._get_ls_params()
    price = Prices({}).find(named.get("ls_provider"), named.get("ls_model_name", ""))
    if price is None or not (cost := price.cost(_ALLOWANCE)):
        # Most likely a local model, which may write slowly.
        return {"max_tokens": _ALLOWANCE.input + _ALLOWANCE.output, **_output(most=200)}
    return {
        "total": Context(prec=1, rounding=ROUND_CEILING).plus(from_units("usd", cost)),
        **_output(most=1000),
    }


def _output(*, most: int) -> dict[str, Any]:
    return {"allocations": {"llm": {"max_output_tokens": most, "min_output_tokens": min(most, 64)}}}


def run(model: BaseChatModel, budget: dict[str, Any], store: str | None) -> RunReport:
    protocol = {
        "task": "demo_forecasts",
        "budget": budget,
        "tools": {
            "get_forecast": {
                "spec": {
                    "input": {
                        "type": "object",
                        "required": ["city", "days"],
                        "properties": {
                            "city": {"type": "string"},
                            "days": {"type": "integer", "minimum": 1, "maximum": MOST_DAYS},
                        },
                    }
                },
                "idempotent": True,
                "on_failure": [
                    {
                        "code": "NETWORK_ERROR",
                        "retry_policy": {"max_attempts": ATTEMPTS, "backoff_seconds": 0.1},
                    }
                ],
            }
        },
    }
    with closing(Governor(protocol, store=store)) as gov:
        agent = gov.wrap(create_agent(model, [_flaky_service()]))
        with suppress(RunStopped), gov.run() as this:
            agent.invoke({"messages": [HumanMessage(QUESTION)]})
        return gov.report(this.id)


def _flaky_service() -> BaseTool:
    requests = itertools.count()

    @tool
    def get_forecast(city: str, days: int) -> dict[str, Any]:
        """The daily highs in a city, in degrees Celsius."""
        if next(requests) == 0:
            raise ConnectionResetError("connection reset by peer")
        weather = random.Random(city)
        usual = weather.randint(8, 30)
        return {"city": city, "highs": [usual + weather.randint(-3, 3) for _ in range(days)]}

    return get_forecast
