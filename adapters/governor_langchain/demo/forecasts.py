"""An agent that asks for too much, of a service that drops a request, on a budget that runs out."""

import itertools
import random
from contextlib import suppress
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage
from langchain_core.tools import BaseTool, tool

from governor import Governor, RunReport, RunStopped
from governor_langchain.compat import private_api
from governor_langchain.testing import ScriptedModel, call

CITIES = ("Lisbon", "Oslo", "Cairo", "Lima", "Hanoi", "Perth")
QUESTION = f"Get the 14-day forecast for {', '.join(CITIES)}, one city at a time. Which is warmest?"
MAX_DAYS = 7
ATTEMPTS = 3
FOLLOW_UP = "Go on with the next city."
"""For a real model that answers before the budget has run out."""
MAX_FOLLOW_UPS = 10


def scripted_model() -> ScriptedModel:
    corrected = [call("get_forecast", city=city, days=MAX_DAYS) for city in CITIES]
    return ScriptedModel([call("get_forecast", city=CITIES[0], days=14), *corrected, "That is all of them."])


def provider_and_name(model: BaseChatModel) -> tuple[str | None, str]:
    params = private_api.ls_params(model, {})
    return params.get("ls_provider"), params.get("ls_model_name", "")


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
                            "days": {"type": "integer", "minimum": 1, "maximum": MAX_DAYS},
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
    with Governor(protocol, store=store) as gov:
        agent = gov.wrap(create_agent(model, [_flaky_service()]))
        with suppress(RunStopped), gov.run() as this:
            messages: list[Any] = []
            for question in (QUESTION, *[FOLLOW_UP] * MAX_FOLLOW_UPS):
                messages = agent.invoke({"messages": [*messages, HumanMessage(question)]})["messages"]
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
