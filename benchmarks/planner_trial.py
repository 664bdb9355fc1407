"""Has a real model plan 20 small requests, and counts the plans that were valid at once, after repair and never.

Each reply is then given to `gov.execute`, to count the steps that the rejected ones run. Replies go to the log as
they come, and a request that is already in the log is not asked again.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any, TypedDict

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_openai import ChatOpenAI

from governor import Governor, PlanError

CALLS = Counter[str]()


class Order(TypedDict):
    customer_id: int
    total: float
    status: str


class Customer(TypedDict):
    name: str
    email: str


def get_order(order_id: int) -> Order:
    """Looks up an order."""
    CALLS["get_order"] += 1
    return {"customer_id": 7, "total": 40.0, "status": "shipped"}


def get_customer(customer_id: int) -> Customer:
    """Looks up a customer."""
    CALLS["get_customer"] += 1
    return {"name": "Customer 7", "email": "seven@example.org"}


def fetch_sales(region: str) -> list[float]:
    """Monthly sales of a region, in dollars."""
    CALLS["fetch_sales"] += 1
    return [10.0, 12.0, 14.0]


def add_up(sales: list[float]) -> float:
    """The total of monthly sales."""
    CALLS["add_up"] += 1
    return sum(sales)


def forecast(sales: list[float]) -> float:
    """Next month's sales."""
    CALLS["forecast"] += 1
    return sum(sales) / max(len(sales), 1)


def convert(amount: float, currency: str) -> float:
    """Converts dollars to a currency."""
    CALLS["convert"] += 1
    return amount * 0.9


def send_email(email: str, text: str) -> str:
    """Sends an email."""
    CALLS["send_email"] += 1
    return "sent"


OPERATIONS = [get_order, get_customer, fetch_sales, add_up, forecast, convert, send_email]
ORDER, REGION, EURO = {"order_id": 41}, {"region": "north"}, {"currency": "EUR"}
CUSTOMER, EMAIL = {"customer_id": 7}, {"email": "team@example.org"}
REQUESTS: list[tuple[str, dict[str, Any]]] = [
    ("Look up this order.", ORDER),
    ("Who is this customer?", CUSTOMER),
    ("Show me the monthly sales for the region.", REGION),
    ("Get the sales figures for the west region.", {}),
    ("How much is 250 dollars in GBP?", {}),
    ("What were the region's total sales?", REGION),
    ("Forecast next month's sales for the region.", REGION),
    ("Which customer placed this order?", ORDER),
    ("Give the order's total in the given currency.", ORDER | EURO),
    ("Email this customer to say that the shop is closed on Monday.", CUSTOMER),
    ("What will the south region sell next month?", {}),
    ("Give the region's total sales in the given currency.", REGION | EURO),
    ("I need both the total and the forecast of the region's sales.", REGION),
    ("Forecast the region's sales and email the forecast to this address.", REGION | EMAIL),
    ("Email the status of this order to the customer who placed it.", ORDER),
    ("Forecast the region's sales for next month, in JPY.", REGION),
    ("Add up the sales of the north region, and those of the south region.", {}),
    ("Total the region's sales, convert that to the currency, and email it.", REGION | EURO | EMAIL),
    ("Email the order's customer its total in the given currency.", ORDER | EURO),
    ("Email the region's total sales, and its forecast in EUR, in one message.", REGION | EMAIL),
]


class Replies(BaseCallbackHandler):
    def __init__(self) -> None:
        self.texts: list[str] = []

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        self.texts.append(response.generations[0][0].text)
        print(self.texts[-1], flush=True)


def ask(options: argparse.Namespace, request: str, inputs: dict[str, Any]) -> dict[str, Any]:
    print(f"\n== {request}", flush=True)
    replies = Replies()
    model = ChatOpenAI(
        base_url=options.base_url,
        model=options.model,
        api_key=options.api_key,
        temperature=0,
        max_completion_tokens=options.max_tokens,
        callbacks=[replies],
    )
    entry: dict[str, Any] = {"request": request, "inputs": inputs, "replies": replies.texts, "plan": None}
    try:
        entry["plan"] = Governor({}, store="memory://").planner(model, OPERATIONS).plan(request, inputs)
    except PlanError as error:
        entry["error"] = str(error)
        print(error, flush=True)
    return entry


def steps_run(text: str, inputs: dict[str, Any]) -> tuple[str, int]:
    before, outcome = CALLS.total(), "completed"
    try:
        Governor({}, store="memory://").execute(text, OPERATIONS, inputs)
    except Exception as error:
        outcome = type(error).__name__
    return outcome, CALLS.total() - before


def summarise(entries: list[dict[str, Any]]) -> None:
    print(f"\nOperation calls while planning: {CALLS.total()}")
    verdicts = Counter(
        "never" if not each["plan"] else "at once" if len(each["replies"]) == 1 else "after repair"
        for each in entries
    )
    print(", ".join(f"{name}: {verdicts[name]}" for name in ("at once", "after repair", "never")))
    for kind in ("accepted", "rejected"):
        results = [
            steps_run(text, each["inputs"])
            for each in entries
            for number, text in enumerate(each["replies"], 1)
            if (bool(each["plan"]) and number == len(each["replies"])) == (kind == "accepted")
        ]
        outcomes = dict(Counter(outcome for outcome, _ in results))
        print(f"{len(results)} {kind} replies made {sum(calls for _, calls in results)} calls: {outcomes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_url", help="an OpenAI-compatible endpoint, such as http://127.0.0.1:8080/v1")
    parser.add_argument("--model", default="local")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--max-tokens", type=int, default=300)
    parser.add_argument("--log", type=Path, default=Path("planner_trial.jsonl"))
    options = parser.parse_args()
    options.log.touch()
    entries = [json.loads(line) for line in options.log.read_text(encoding="utf-8").splitlines()]
    for request, inputs in REQUESTS:
        if all(entry["request"] != request for entry in entries):
            entries.append(ask(options, request, inputs))
            with options.log.open("a", encoding="utf-8") as log:
                print(json.dumps(entries[-1]), file=log)
    summarise(entries)


if __name__ == "__main__":
    main()
