"""Protocols, scripts and faults generated from a seed, and a real agent that runs them."""

import contextlib
import time
from dataclasses import dataclass
from random import Random

from langchain.agents import create_agent
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver

from governor import GovernorError
from governor.testing import ScriptedModel, call

ORDERS = ["A-1", "A-2", "B-7", "Z-9"]
FAULTS = ["text", "reported", "shape", "raised"]
ACTIONS = ["stop_and_report", "finish", "continue_with_log", "ask_human", "retry_or_degrade"]


@dataclass
class Case:
    protocol: dict
    conversations: list
    """Each is a list of turns, and a turn is what the user says with the replies that follow."""
    faults: dict


def draw(seed):
    pick = Random(seed)
    protocol = {
        "task": "shop",
        "telemetry": {"capture": "full"},
        "budget": {"prices": {"scripted": {"input": 10, "output": 40}}},
    }
    for rule in pick.sample(_rules(pick), pick.randint(2, 7)):
        _merge(protocol, rule)
    conversations = [[_turn(pick) for _ in range(pick.randint(1, 3))] for _ in range(pick.randint(1, 2))]
    faults = {order: pick.choice(FAULTS) for order in ORDERS if pick.random() < 0.3}
    return Case(protocol, conversations, faults)


def _turn(pick):
    def one():
        order = pick.choice(ORDERS)
        return pick.choice(
            [
                *[call("lookup", order=order)] * 5,
                *[call("refund", order=order, amount=pick.choice([5, 40, 400]))] * 2,
                call("fetch", url=pick.choice(["https://example.org/a", "https://example.net/b"])),
                call("search", query="delays"),
                call("handoff"),
            ]
        )

    replies = [[one(), one()] if pick.random() < 0.08 else one() for _ in range(pick.randint(0, 5))]
    return f"About {' and '.join(pick.sample(ORDERS, 2))}, please.", [
        *replies,
        "Done. " * pick.choice([1, 60]),
    ]


def _rules(pick):
    def limit(name, **constraints):
        return {"tools": {name: {"constraints": constraints}}}

    def defined(code, **fields):
        return {"failure_states": {"definitions": [{"code": code, **fields}]}}

    def llm(**keys):
        return {"budget": {"allocations": {"llm": keys}}}

    action, number = pick.choice(ACTIONS), pick.randint
    priced = {"allocations": {"tool": {"lookup": {"cost_per_call": 0.01, "total": number(1, 3) / 100}}}}
    output = {"spec": {"output": {"type": "object", "required": ["total"]}}}
    recovery = pick.choice(
        [
            {"retry_policy": {"backoff_seconds": 0}},
            {"fallback_action": "use_value", "target": {"total": 0}},
            {"fallback_action": "use_tool", "target": "handoff"},
            {"fallback_action": "mark_unreachable_and_continue"},
        ]
    )
    return [
        {"execution": {"max_steps": number(2, 6)}},
        {"budget": {"total": number(20, 60) / 1000}},
        {"budget": {"max_tokens": number(1300, 2200)}},
        {"budget": {"max_tokens": number(500, 1200), "estimate": "typical"}},
        {"budget": {"credits": {"total": number(14, 30) / 10, "per_1k_input": 1, "per_1k_output": 2}}},
        {
            "budget": {
                "shared": [
                    {"per": pick.choice(["task", "thread", "tenant"]), "max_tokens": number(1500, 3000)}
                ]
            }
        },
        {"budget": {"shared": [{"per": pick.choice(["task", "team"]), "window": "month", "total": 0.04}]}},
        {"budget": priced},
        llm(max_calls=number(2, 6)),
        llm(max_output_tokens=60),
        llm(max_per_call=number(120, 150) / 10000),
        llm(total=number(20, 60) / 1000),
        limit("lookup", max_calls=number(1, 3)),
        limit("*", max_repeats=1),
        limit("refund", after="lookup"),
        limit(pick.choice(["refund", "lookup"]), grounded=["order"]),
        limit("refund", requires="args.amount <= results.lookup.total"),
        limit("search", requires="calls.lookup > 0 && spent.tokens < 900"),
        limit("handoff", requires='labels.tenant == "t0"'),
        limit("lookup", ensures='result.status == "open"'),
        limit(pick.choice(["fetch", "search"]), allowed_domains=["example.org"]),
        limit("lookup", rate_limit=f"{number(1, 4)} calls per 1 day", max_wait_seconds=1),
        limit("fetch", timeout_seconds=0.005),
        {"tools": {"lookup": output}},
        {"tools": {"lookup": {**output, "on_failure": [{"code": "OUTPUT_INVALID", **recovery}]}}},
        {"tools": {"refund": {"spec": {"input": {"properties": {"amount": {"maximum": 100}}}}}}},
        {"tools": {"lookup": {"error_when": 'text.startsWith("Error")'}}},
        {"tools": {"lookup": {"circuit_breaker": {"failures": 1, "reset_seconds": 86400}}}},
        {
            "tools": {
                "refund": {"sets": {"paid": "args.order"}, "constraints": {"requires": "!has(vars.paid)"}}
            }
        },
        {
            "tools": {"handoff": {"enters": "AWAY"}},
            "failure_states": {"states": {"AWAY": {"allow_tools": ["lookup"]}}},
        },
        {"nodes": {"tools": {"constraints": {"max_calls": number(1, 4)}}}},
        {
            "unlisted_tools": "deny",
            "tools": {name: {"idempotent": True} for name in ("lookup", "refund", "fetch")},
        },
        {
            "rules": [
                {
                    "after": "refund",
                    "when": "args.amount > 10",
                    "consecutive": number(1, 2),
                    "raise": "GENEROUS",
                }
            ]
        }
        | defined("GENEROUS", level="ERROR", action=action),
        defined("TOOL_CALL_INVALID", action=action),
        defined("OUTPUT_INVALID", level="FATAL"),
        defined(pick.choice(["EXECUTION_ERROR", "NETWORK_ERROR"]), level="FATAL"),
        {
            "failure_states": {
                "transitions": [{"on": "EXECUTION_ERROR", "to": "HURT"}],
                "states": {"HURT": {"allow_tools": ["handoff"]}},
            }
        },
    ]


def _merge(into, more):
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(into[key], value)
        elif isinstance(value, list) and key == "definitions":
            into[key] = into.get(key, []) + value
        else:
            into[key] = value


def _tools(faults, fetch_seconds):
    @tool
    def lookup(order: str) -> object:
        """Find an order."""
        match faults.get(order):
            case "text":
                return "Error: no such order"
            case "reported":
                raise ToolException("Error: the order is locked")
            case "shape":
                return {"order": order}
            case "raised":
                raise ConnectionError("the line is down")
        return {"order": order, "total": 50, "status": "shipped" if order == "B-7" else "open", "next": "Z-9"}

    @tool
    def refund(order: str, amount: int) -> str:
        """Pay back."""
        return f"refunded {amount}"

    @tool
    def fetch(url: str) -> str:
        """Read a page."""
        time.sleep(fetch_seconds)
        return "a page"

    @tool
    def search(query: str) -> list:
        """Find pages."""
        return [{"url": "https://example.org/a"}, {"url": "https://example.net/b"}]

    @tool
    def handoff() -> str:
        """Call a person."""
        return "handed off"

    lookup.handle_tool_error = True
    return [lookup, refund, fetch, search, handoff]


def act(case, gov, drive, *, per_turn, fetch_seconds=0.01):
    """Returns each conversation's last messages. One call runs at a time, so that no verdict is a race."""
    tools, histories = _tools(case.faults, fetch_seconds), []
    for number, turns in enumerate(case.conversations):
        script = []
        model = ScriptedModel(lambda messages, script=script: script.pop(0) if script else "Done.")
        agent = gov.wrap(create_agent(model, tools, checkpointer=InMemorySaver()))
        config = {"configurable": {"thread_id": f"chat{number}"}, "max_concurrency": 1}
        groups = [[turn] for turn in turns] if per_turn else [turns]
        with contextlib.suppress(ConnectionError, GovernorError):
            for group in groups:
                with gov.run(tenant=f"t{number}"):
                    for said, replies in group:
                        script[:] = replies
                        drive.invoke(agent, {"messages": [("user", said)]}, config)
        histories.append(agent.get_state(config).values["messages"])
    return histories
