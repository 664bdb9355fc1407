"""A small agent that can be built in each way of wrapping, and read back in a line."""

import json
from collections import Counter

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from governor import Governor
from governor.testing import FakeClock, ScriptedModel

WAYS = ("wrap", "middleware", "graph")
"""A wrapped `create_agent`, the middleware, and a wrapped hand-built graph."""
ALL_WAYS = (*WAYS, "observed", "parts", "nested")
"""Also that graph with a bare model, an unwrapped one of wrapped parts, and an agent inside an unwrapped graph."""
THREAD = {"configurable": {"thread_id": "1"}}
DOWN = ConnectionError("no route")
APPROVE, REJECT = {"type": "approve"}, {"type": "reject"}


def edit(name, **args):
    return {"type": "edit", "edited_action": {"name": name, "args": args}}


def respond(message):
    return {"type": "respond", "message": message}


def limits(name, **constraints):
    return {"tools": {name: {"constraints": constraints}}}


def on_failure(name, code, **rule):
    return {"tools": {name: {"on_failure": [{"code": code, **rule}]}}}


def defining(code, **definition):
    return {"failure_states": {"definitions": [{"code": code, **definition}]}}


def merged(*protocols):
    whole = {}
    for protocol in protocols:
        for key, value in protocol.items():
            whole[key] = merged(whole.get(key, {}), value) if isinstance(value, dict) else value
    return whole


def make_tools(ran, **behaviours):
    """A behaviour is a function of the argument, or a list of results and exceptions whose last one repeats."""

    def act(name, value):
        ran.append((name, value))
        behaviour = behaviours.get(name, [f"{name} {value}"])
        if callable(behaviour):
            return behaviour(value)
        result = behaviour[min(sum(each == name for each, _ in ran), len(behaviour)) - 1]
        if isinstance(result, BaseException):
            raise result
        return result

    def look(key: str):
        return act("look", key)

    def backup(key: str):
        return act("backup", key)

    def pay(amount: int):
        return act("pay", amount)

    def escalate(reason: str):
        return act("escalate", reason)

    return [_to_tool(each) for each in (look, backup, pay, escalate)]


_SCHEMAS = {}  # by tool name, as inferring a schema is slow


def _to_tool(function):
    schema = _SCHEMAS.get(function.__name__)
    tool = StructuredTool.from_function(function, description="A tool.", args_schema=schema)
    _SCHEMAS[tool.name] = tool.args_schema
    return tool


def hand_built(model, tools, checkpointer=None, **tool_options):
    """One node calls the model, and one ToolNode makes all the calls of a turn."""
    bound = model.bind_tools(tools)

    def think(state):
        return {"messages": [bound.invoke(state["messages"])]}

    async def athink(state):
        return {"messages": [await bound.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState)
    builder.add_node("think", RunnableLambda(think, athink)).add_node(ToolNode(tools, **tool_options))
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge(
        "tools", "think"
    )
    return builder.compile(checkpointer)


def chain(*nodes, state=MessagesState, **options):
    """A graph that runs functions, or (name, node) pairs, one after another."""
    first = nodes[0][0] if isinstance(nodes[0], tuple) else nodes[0].__name__
    return StateGraph(state).add_sequence(nodes).add_edge(START, first).compile(**options)


def build(gov, way, model, tools, checkpointer):
    match way:
        case "wrap":
            return gov.wrap(create_agent(model, tools, checkpointer=checkpointer))
        case "middleware":
            return create_agent(model, tools, middleware=[gov.middleware()], checkpointer=checkpointer)
        case "graph":
            return gov.wrap(hand_built(gov.wrap(model), tools, checkpointer))
        case "observed":
            return gov.wrap(hand_built(model, tools, checkpointer))
        case "parts":
            return hand_built(gov.wrap(model), gov.wrap(tools), checkpointer)
        case "nested":
            return chain(("inner", gov.wrap(create_agent(model, tools))), checkpointer=checkpointer)
    return way(gov, model, tools, checkpointer)


class Agent:
    """`way` is one of `ALL_WAYS`, or a function that takes what `build` does. Other keywords are behaviours."""

    def __init__(self, drive, way, protocol, script, *, store="memory://", saver=None, more=(), **behaviours):
        self.drive, self.clock, self.ran = drive, FakeClock(), []
        self.gov = Governor(protocol, store=store, clock=self.clock)
        self.model = ScriptedModel(script, max_tokens=50) if isinstance(script, list) else script
        self.tools = [*make_tools(self.ran, **behaviours), *more]
        self.graph = build(self.gov, way, self.model, self.tools, InMemorySaver() if saver is None else saver)
        self.config, self.output = THREAD, {}

    def send(self, input):
        self.output = self.drive.invoke(self.graph, input, self.config)
        return self

    def say(self, text="hello"):
        return self.send({"messages": [("user", text)]})

    def decide(self, decision, question=None):
        answer = {"decisions": [decision]}
        return self.send(Command(resume=answer if question is None else {question.id: answer}))

    def decide_all(self, decide):
        """Answer, by `decide(action_request)`, one question after another until none is left."""
        for _ in range(30):
            if not self.questions:
                return self
            self.decide(decide(self.asked[0]), self.questions[0])
        raise AssertionError("the run never stops asking")

    @property
    def questions(self):
        return self.output.get("__interrupt__", [])

    @property
    def asked(self):
        return [question.value["action_requests"][0] for question in self.questions]

    @property
    def messages(self):
        return self.graph.get_state(self.config).values["messages"]

    @property
    def answers(self):
        """Each tool message on the thread: a failure's code, or else its content."""
        return [error_in(each).get("code", each.content) for each in self.messages if each.type == "tool"]

    @property
    def told(self):
        """The last failure that the model was told of."""
        return [text for each in self.messages if (text := error_in(each).get("error_message"))][-1]

    @property
    def report(self):
        return self.gov.report("last")

    @property
    def failures(self):
        return [(failure.code, failure.action) for failure in self.report.failures]


def error_in(message):
    ours = isinstance(message, ToolMessage) and message.status == "error" and message.content.startswith("{")
    return json.loads(message.content) if ours else {}


def assert_valid(messages):
    """Each tool call has exactly one answer, straight after the reply that made it."""
    unanswered = Counter()
    for message in messages:
        if isinstance(message, ToolMessage):
            assert unanswered[message.tool_call_id] > 0, f"an answer without a call: {message!r}"
            unanswered[message.tool_call_id] -= 1
            continue
        assert not +unanswered, f"calls without an answer: {+unanswered}"
        if isinstance(message, AIMessage):
            unanswered.update(call["id"] for call in (*message.tool_calls, *message.invalid_tool_calls))
    assert not +unanswered, f"calls without an answer: {+unanswered}"
