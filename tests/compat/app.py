"""A small application. A release runs it to write the stores, and the tests continue what it left there.

Stored records refer to its names, arguments and results, so change it only together with `data/`.
"""

import operator
from collections import Counter
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from governor import Governor
from governor.operations import AtomicOperation
from governor.testing import ScriptedModel, call

CALLS = Counter()
"""How often each tool's body has run, counted apart from Governor."""
BROKEN = set()
"""The names of the tools that misbehave."""

DECADES = "1500 weeks"
"""For every period in the protocols, so that nothing in the stores expires."""
APPROVE = {"decisions": [{"type": "approve"}]}
QUESTION = {"messages": [("user", "Please help.")]}


def count_call(name):
    CALLS[name] += 1
    if name in BROKEN:
        raise ConnectionError(f"{name} is down")


@tool
def notify(customer: str) -> dict:
    """Sends a message."""
    count_call("notify")
    return {"ticket": 71}


@tool
def refund(order: str) -> str:
    """Refunds an order."""
    count_call("refund")
    return f"refunded {order}"


@tool
def find_order(order: str) -> dict:
    """Looks an order up."""
    count_call("find_order")
    return {"status": "open", "parcel": "P-9931"}


@tool
def recall_parcel(parcel: str) -> str:
    """Calls a parcel back."""
    count_call("recall_parcel")
    return f"recalled {parcel}"


@tool
def search(query: str) -> list:
    """Searches the help pages."""
    count_call("search")
    return [f"All about {query}"]


@tool
def read_sales(region: str) -> list:
    """Reads a region's sales. When it is broken, most rows are missing and nothing raises."""
    return [{"units": 5 + row % 3} for row in range(2 if "read_sales" in BROKEN else 40)]


@dataclass
class Quote:
    price: Decimal
    until: date


@tool
def get_quote(item: str) -> Quote:
    """Quotes a price."""
    count_call("get_quote")
    return Quote(Decimal("12.50"), date(2031, 5, 6))


class Reserve(AtomicOperation):
    """Sets an item aside."""

    name = "reserve"
    input_schema = {"properties": {"item": {"type": "string"}}, "required": ["item"]}  # noqa: RUF012
    output_schema = {"type": "object"}  # noqa: RUF012

    def run(self, item):
        count_call("reserve")
        return {"item": item, "shelf": 4}

    def undo(self, result, item):
        count_call(f"release {item} from shelf {result['shelf']}")


def ship(shelf: int, quote: Quote) -> str:
    count_call("ship")
    return f"shipped from shelf {shelf} for {quote.price} until {quote.until}"


OPERATIONS = [Reserve(), get_quote, ship]
PLAN = r"""digraph {
  A [label="reserve\ninput: {item}\noutput: reserved"];
  B [label="get_quote\ninput: {item}\noutput: quote"];
  C [label="ship\ninput: reserved.shelf, quote\noutput: parcel"];
}"""

_CACHED = [{"code": "NETWORK_ERROR", "fallback_action": "use_cached_if_available"}]
_TOP_UP = {"definitions": [{"code": "BUDGET_EXCEEDED", "action": "ask_human"}]}
_RULES = {
    "sales": {},
    "billing": {
        "budget": {
            "allocations": {"tool": {"search": {"cost_per_call": 0.3}}},
            "shared": [{"per": "tenant", "total": 1}, {"window": "month", "total": 1.6}],
        },
        "tools": {"notify": {"constraints": {"rate_limit": {"calls": 1, "period": DECADES}}}},
    },
    "approvals": {
        "budget": {"allocations": {"tool": {"*": {"cost_per_call": 0.25}}}},
        "tools": {"refund": {"constraints": {"approval": True}}, "notify": {"constraints": {"max_calls": 1}}},
    },
    "top_up": {"budget": {"max_tokens": 100}, "failure_states": _TOP_UP},
    "waivers": {
        "budget": {"total": 0.1, "allocations": {"tool": {"refund": {"cost_per_call": 0.25}}}},
        "failure_states": _TOP_UP,
        "tools": {
            "refund": {
                "constraints": {
                    "after": "find_order",
                    "grounded": "order",
                    "requires": False,
                    "approval": True,
                },
                "on_failure": [{"code": "TOOL_CALL_INVALID", "fallback_action": "ask_human"}],
            }
        },
    },
    "progress": {
        "tools": {
            "find_order": {"enters": "FOUND"},
            "search": {
                "on_failure": [{"code": "NETWORK_ERROR", "fallback_action": "mark_unreachable_and_continue"}]
            },
            "notify": {"constraints": {"max_repeats": 1}},
            "refund": {"constraints": {"approval": True}},
        },
        "failure_states": {"states": {"FOUND": {"allow_tools": ["search", "notify", "refund"]}}},
    },
    "follow_ups": {
        "tools": {"refund": {"constraints": {"approval": True}}},
        "rules": [{"after": "search", "raise": "ESCALATE"}, {"after": "notify", "raise": "REVIEW"}],
        "failure_states": {
            "definitions": [
                {"code": "ESCALATE", "action": "call_tool", "target": "refund", "args": {"order": "'A-17'"}},
                {"code": "REVIEW", "action": "ask_human"},
            ]
        },
    },
    "threads": {
        "tools": {
            "find_order": {
                "sets": {"order": "args.order"},
                "cache": {"max_age_seconds": DECADES},
                "on_failure": _CACHED,
            },
            "search": {"cache": {"scope": "task", "max_age_seconds": DECADES}, "on_failure": _CACHED},
            "notify": {"constraints": {"after": "find_order"}},
            "refund": {
                "constraints": {"requires": 'vars.order == args.order && results.find_order.status == "open"'}
            },
            "recall_parcel": {"constraints": {"grounded": "parcel"}},
        }
    },
    "health": {"tools": {"*": {"circuit_breaker": {"failures": 2, "reset_seconds": DECADES}}}},
    "recordings": {"telemetry": {"capture": "full"}, "tools": {"refund": {"constraints": {"max_calls": 0}}}},
    "plans": {"budget": {"allocations": {"tool": {"reserve": {"cost_per_call": 0.25}}}}},
    "checked_plans": {"tools": {"ship": {"constraints": {"ensures": False}}}},
    "approved_plans": {"tools": {"ship": {"constraints": {"approval": True}}}},
}


def protocol(task):
    rules = _RULES[task]
    return {**rules, "task": task, "telemetry": {**rules.get("telemetry", {}), "retention": DECADES}}


def pushed_protocol(max_searches):
    return f"""# Kept with its comments.
task: support
telemetry: {{retention: {DECADES}}}
tools:
  refund:
    constraints: {{approval: true}}
  search:
    constraints: {{max_calls: {max_searches}}}
"""


def thread(name):
    return {"configurable": {"thread_id": name}}


class State(TypedDict):
    results: Annotated[list, operator.add]


def scripted_model(*turns):
    """Makes each turn's tool calls and then says "Done.", going by the history so that it can be resumed."""

    def reply(messages):
        taken = sum(message.type == "ai" for message in messages)
        return turns[taken] if taken < len(turns) else "Done."

    return ScriptedModel(reply)


def tool_results(state):
    return {each.name: each.content for each in state["messages"] if isinstance(each, ToolMessage)}


class App:
    """Builds the application's graphs on one store and one checkpointer."""

    def __init__(self, store, checkpointer):
        self.store, self.checkpointer = store, checkpointer
        self._governors = {}

    def gov(self, task):
        if task not in self._governors:
            self._governors[task] = (
                Governor.from_store(task, store=self.store)
                if task == "support"
                else Governor(protocol(task), store=self.store)
            )
        return self._governors[task]

    def close(self):
        while self._governors:
            self._governors.popitem()[1].close()

    def calls(self, task, *calls, checkpointed=True):
        """A graph whose one node makes `calls` in order. Each is a tool and its arguments."""
        gov = self.gov(task)

        def work(state):
            return {"results": [gov.wrap(each).invoke(arguments) for each, arguments in calls]}

        builder = StateGraph(State).add_node(work).add_edge(START, "work")
        return gov.wrap(builder.compile(checkpointer=self.checkpointer if checkpointed else None))

    def sales(self):
        return self.calls("sales", (read_sales, {"region": "north"}), checkpointed=False)

    def charge(self, tenant):
        gov = self.gov("billing")
        with gov.run(tenant=tenant):
            return gov.wrap(search).invoke({"query": "fees"})

    def refund_in_node(self, *more):
        return self.calls("approvals", (notify, {"customer": "c1"}), (refund, {"order": "A-17"}), *more)

    def refund_in_tool_node(self):
        model = scripted_model([call("notify", customer="c1"), call("refund", order="A-17")])

        def think(state):
            return {"messages": [model.invoke(state["messages"])]}

        steps = [("think", think), ("tools", ToolNode([notify, refund])), ("answer", think)]
        builder = StateGraph(MessagesState).add_sequence(steps).add_edge(START, "think")
        return self.gov("approvals").wrap(builder.compile(checkpointer=self.checkpointer))

    def refund_in_agent(self):
        model = scripted_model([call("notify", customer="c1"), call("refund", order="A-17")])
        return self.gov("approvals").wrap(
            create_agent(model, [notify, refund], checkpointer=self.checkpointer)
        )

    def agent(self, task, *turns):
        tools = [find_order, search, notify, refund]
        return self.gov(task).wrap(
            create_agent(scripted_model(*turns), tools, checkpointer=self.checkpointer)
        )

    def repeating_agent(self):
        """Makes the same three calls before and after a refund that needs approval."""
        calls = [call("search", query="fees"), call("notify", customer="c1")]
        find = call("find_order", order="A-17")
        return self.agent("progress", calls, find, call("refund", order="A-17"), [*calls, find])

    def escalating_agent(self):
        return self.agent("follow_ups", call("search", query="fees"))

    def reviewed_agent(self):
        return self.agent("follow_ups", call("notify", customer="c1"))

    def over_budget_agent(self):
        return self.gov("top_up").wrap(create_agent(scripted_model(), checkpointer=self.checkpointer))

    def refund_against_the_rules(self):
        return self.calls("waivers", (refund, {"order": "A-17"}))

    def refund_and_search_twice(self):
        searches = ((search, {"query": query}) for query in ("returns", "fees"))
        return self.calls("support", (refund, {"order": "A-17"}), *searches)


def recorded_agent():
    """Its first tool call gives a result, and its second is refused."""
    model = scripted_model(call("search", query="returns"), call("refund", order="A-17"))
    return create_agent(model, [search, refund])


def recorded_graph():
    """Passes a typed result and an exception from tools to the application's own code."""

    def work(state):
        quote = get_quote.invoke({"item": "mug"})
        try:
            notify.invoke({"customer": "c1"})
        except ConnectionError as error:
            return {"results": [quote, str(error)]}
        return {"results": [quote]}

    return StateGraph(State).add_node(work).add_edge(START, "work").compile()
