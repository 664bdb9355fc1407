import json

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool

from governor.testing import ScriptedModel

TEXT = {"type": "string"}
QUESTION = {"messages": [("user", "Go.")]}


def obj(required=(), /, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


class Service:
    """What is behind a tool. It counts calls, and raises `error` while that is set."""

    def __init__(self, error=None):
        self.calls, self.error, self.during = 0, error, lambda: None

    def __call__(self, **args):
        self.calls += 1
        self.during()
        if self.error:
            raise self.error
        return "found"

    def tool(self, parameter="query", description="Searches.", name="search", **more):
        """A tool with a dict for its schema, as a server's has."""
        schema = obj([parameter], **{parameter: TEXT}, **more)
        return StructuredTool(name=name, description=description, args_schema=schema, func=self.__call__)


def request(tool, **args):
    return {"type": "tool_call", "id": "1", "name": tool.name, "args": args or {"query": "a"}}


def answer(drive, tool, **args):
    """The result's text, or the error that the model would read, or else the name of what was raised."""
    try:
        message = drive.invoke(tool, request(tool, **args))
    except Exception as error:
        return {"code": type(error).__name__}
    return json.loads(message.content) if message.status == "error" else {"code": message.text}


def code(drive, tool, **args):
    return answer(drive, tool, **args)["code"]


def offered(drive, gov, tools):
    """The tools that a governed agent's model is told of."""
    model = ScriptedModel(["Done."])
    drive.invoke(gov.wrap(create_agent(model, tools)), QUESTION)
    return [tool["function"]["name"] for tool in model.requests[0].kwargs.get("tools", ())]


def failures(gov, code):
    return [each for run in gov.runs(1000)[::-1] for each in run.failures if each.code == code]
