"""Some days at a support desk, so that each page of the viewer has something to show.

The runs are real and the models scripted. A clock that is set back spreads them over the past days.
"""

import itertools
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from governor import Governor, RunReport, RunStopped
from governor.clock import BackdatedClock
from governor_langchain.demo import shop
from governor_langchain.testing import ScriptedModel, call

DAYS = 6
_SECONDS_PER_DAY = 24 * 3600
_PROMPT = "You answer for a shop. Look up a customer's orders before you act on one."


class _Ticket(NamedTuple):
    tenant: str
    question: str
    replies: list[Any]
    model: str = shop.SMALL_MODEL
    dropped_requests: int = 0
    sends_cents: bool = False
    ok: bool | None = None
    """The customer's feedback, with its `note`."""
    note: str | None = None


class _Desk:
    """An agent for each model, which gives the replies of the ticket that is being served."""

    def __init__(self, gov: Governor) -> None:
        self._gov, self._services = gov, shop.Services()
        self._replies: Iterator[Any] = iter(())
        lookups = [tool(self._services.find_orders), tool(self._services.track_parcel), shop.search_help]
        self._agents = {
            name: gov.wrap(
                create_agent(
                    ScriptedModel(lambda _: next(self._replies), model=name),
                    [*lookups, shop.refund, gov.amendment_tool()],
                    system_prompt=_PROMPT,
                    checkpointer=InMemorySaver(),
                )
            )
            for name in (shop.SMALL_MODEL, shop.LARGE_MODEL)
        }

    def serve(self, ticket: _Ticket) -> str:
        """Return the id of the ticket's run."""
        self._replies = iter(ticket.replies)
        self._services.dropped_requests = ticket.dropped_requests
        self._services.sends_cents = ticket.sends_cents
        thread: RunnableConfig = {"configurable": {"thread_id": f"ticket-{uuid.uuid4().hex[:8]}"}}
        with (
            suppress(RunStopped),
            self._gov.run(tenant=ticket.tenant, plan=shop.PLANS[ticket.tenant]) as this,
        ):
            self._agents[ticket.model].invoke({"messages": [HumanMessage(ticket.question)]}, thread)
        if ticket.ok is not None:
            self._gov.feedback(this.id, ok=ticket.ok, note=ticket.note)
        return this.id


def run(store: str | None) -> list[RunReport]:
    """Serve every ticket, and return the runs, oldest first."""
    tickets, reports = [*_ordinary_tickets(), *_latest_tickets()], []
    clock = BackdatedClock(DAYS * _SECONDS_PER_DAY)
    with Governor(shop.PROTOCOL, store=store, clock=clock) as gov:
        gov.check_tools([shop.search_help])
        desk = _Desk(gov)
        for place, ticket in enumerate(tickets, 1):
            # Traffic grows, and the last ticket is of this moment.
            clock.seconds_ago = DAYS * _SECONDS_PER_DAY * (1 - place / len(tickets)) ** 2
            reports.append(gov.report(desk.serve(ticket)))
        gov.check_tools([shop.changed_search_help])
    return reports


def _ordinary_tickets() -> Iterator[_Ticket]:
    tenants = itertools.cycle(["acme", "globex", "acme", "initech", "hooli"])
    for customer, tenant in zip(range(101, 125), tenants, strict=False):
        if customer % 4 == 0 and tenant != "hooli":
            yield _refund(tenant, customer, "lamp")
        else:
            yield _tracking(tenant, customer, dropped_requests={0: 1, 3: 2}.get(customer % 7, 0))


def _latest_tickets() -> Iterator[_Ticket]:
    for tenant, customer in ("globex", 201), ("initech", 202):
        replies = [call("find_orders", customer=customer), "Your orders come to $40,000."]
        yield _tracking(tenant, customer)._replace(replies=replies, sends_cents=True)
    yield _tracking("acme", 205, dropped_requests=2)._replace(ok=False, note="It never found my parcel.")
    yield _refund("acme", 206, "mug")._replace(ok=True, note="Quick and right.")
    wrong = _refund("acme", 206, "lamp")._replace(question=_refund("acme", 206, "mug").question)
    yield wrong._replace(ok=False, note="I asked about the mug, and it refunded the lamp.")
    searches = [call("search_help", query=query) for query in ("gift wrap", "wrapping", "presents")]
    request = call(
        "request_protocol_change", key="search_help.max_calls", value=4, reason="Two searches found nothing."
    )
    yield _Ticket("globex", "Do you wrap gifts?", [*searches, request, "I could not find that out."])
    # These cost more than the free plan has for a day.
    yield from (_tracking("hooli", customer, dropped_requests=1) for customer in (203, 204))
    yield _refund("globex", 207, "desk")  # It waits for an approval.


def _tracking(tenant: str, customer: int, dropped_requests: int = 0) -> _Ticket:
    order = shop.orders_of(customer)[0]["order"]
    answer = "I cannot reach the carrier just now." if dropped_requests > 1 else "Your mug is on its way."
    replies = [call("find_orders", customer=customer), call("track_parcel", order=order), answer]
    question = f"I am customer {customer}. Where is my mug?"
    return _Ticket(tenant, question, replies, dropped_requests=dropped_requests)


def _refund(tenant: str, customer: int, item: str) -> _Ticket:
    order = next(each for each in shop.orders_of(customer) if each["item"] == item)
    replies = [
        call("find_orders", customer=customer),
        call("refund", order=order["order"], usd=order["usd"]),
        f"I have refunded ${order['usd']}. Sorry about that.",
    ]
    question = f"I am customer {customer}. My {item} arrived broken, please refund it."
    return _Ticket(tenant, question, replies, shop.LARGE_MODEL)
