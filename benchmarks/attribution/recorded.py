"""Loads the recorded tau-bench airline conversations, and plays them as governed runs."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import StructuredTool

from governor import Governor, RunReport
from governor.testing import ScriptedModel, call

Message = dict[str, Any]


class RecordedCall(NamedTuple):
    name: str
    args: dict[str, Any]
    result: str


@dataclass(frozen=True)
class Conversation:
    task: int
    customer: str
    ok: bool
    messages: Sequence[Message]
    """In OpenAI's chat format."""

    @property
    def calls(self) -> list[RecordedCall]:
        """Calls are paired with results by position, since their ids repeat."""
        asked = [each["function"] for message in self.messages for each in message.get("tool_calls") or ()]
        results = [message["content"] for message in self.messages if message["role"] == "tool"]
        return [
            RecordedCall(each["name"], json.loads(each["arguments"]), result)
            for each, result in zip(asked, results, strict=True)
        ]

    def with_result(self, index: int, result: str) -> Self:
        """A copy in which the call at `index` has another result."""
        messages = list(self.messages)
        at = [at for at, message in enumerate(messages) if message["role"] == "tool"][index]
        messages[at] = messages[at] | {"content": result}
        return replace(self, messages=messages)


def data_folder() -> Path:
    """The folder that GOVERNOR_TEST_DATA names. Without it, the benchmark exits."""
    if not (folder := os.environ.get("GOVERNOR_TEST_DATA")):
        sys.exit("Skipped: set GOVERNOR_TEST_DATA to the folder that holds tau-bench.")
    return Path(folder)


def load_conversations(folder: Path) -> list[Conversation]:
    return [
        Conversation(each["task_id"], each["info"]["task"]["user_id"], each["reward"] == 1, each["traj"])
        for each in json.loads((folder / "tau-bench" / "gpt-4o-airline.json").read_bytes())
    ]


def load_tools(folder: Path) -> list[dict[str, Any]]:
    """Each tool's `name`, `description` and `parameters`."""
    tools = json.loads((folder / "tau-bench" / "airline-tools.json").read_bytes())
    return [tool["function"] for tool in tools]


def split(conversations: Sequence[Conversation]) -> dict[str, list[Conversation]]:
    """Alternate customers go to `development`, which may be used for tuning, and to `blind`, which may not."""
    development = list(dict.fromkeys(each.customer for each in conversations))[::2]
    return {
        "development": [each for each in conversations if each.customer in development],
        "blind": [each for each in conversations if each.customer not in development],
    }


class ConversationPlayer:
    """A real `create_agent` graph whose scripted model and tools give what was recorded.

    With `direct`, only the tools are called, as by a loop of the user's own. That is ten times as fast.
    """

    def __init__(self, tools: Sequence[dict[str, Any]], *, direct: bool = False) -> None:
        self._direct = direct
        self._tools = {each["name"]: self._tool(each) for each in tools}
        self._messages: Sequence[Message] = ()
        self._results: Iterator[str] = iter(())
        self._model = ScriptedModel(self._reply)
        self._agent = create_agent(self._model, list(self._tools.values()))
        self._wrapped: tuple[Governor, Any] | None = None

    def play(self, gov: Governor, conversation: Conversation) -> RunReport:
        """Play all of a conversation's turns as one run."""
        if self._wrapped is None or self._wrapped[0] is not gov:
            self._wrapped = gov, gov.wrap(self._agent)
        self._messages = conversation.messages
        self._results = (each.result for each in conversation.calls)
        self._model.requests.clear()
        history = [self._messages[0]]
        with gov.run() as run:
            for each in conversation.calls if self._direct else ():
                gov.wrap(self._tools[each.name]).invoke(each.args)
            for message in () if self._direct else self._messages[:-1]:
                if message["role"] == "user":
                    history = self._wrapped[1].invoke({"messages": [*history, message]})["messages"]
        return run.report

    def _tool(self, definition: dict[str, Any]) -> StructuredTool:
        return StructuredTool(
            name=definition["name"],
            description=definition["description"],
            args_schema=definition["parameters"],
            func=lambda **_: next(self._results),
        )

    def _reply(self, history: list[BaseMessage]) -> AIMessage:
        if len(history) >= len(self._messages):
            return AIMessage("Goodbye.")
        message = self._messages[len(history)]
        asked = (each["function"] for each in message.get("tool_calls") or ())
        calls = [call(each["name"], **json.loads(each["arguments"])) for each in asked]
        return AIMessage(message["content"] or "", tool_calls=calls)
