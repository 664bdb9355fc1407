"""What an adapter supplies to run the suite: a subclass of `Harness`, listed in `conftest.py`."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

REPLY_TOKENS = 20
"""What each scripted reply reports that it used, half as input and half as output."""


class ToolRequest(NamedTuple):
    """A scripted reply that calls a tool. Any other reply is text."""

    name: str
    args: dict


class Turn(NamedTuple):
    answer: str | None
    """The model's last reply, or `None` if the turn paused."""
    questions: dict[str, Any]


class Harness(ABC):
    """One conversation with a tool-calling agent in the adapter's framework, on a scripted model."""

    @abstractmethod
    def __init__(self, drive, gov, replies, tools):
        """The agent is wrapped with `gov`, unless that is `None`. `tools` are plain functions."""

    @abstractmethod
    def say(self, text) -> Turn: ...

    @abstractmethod
    def resume(self, answer) -> Turn: ...

    @abstractmethod
    def tool_results(self) -> list[str | None]:
        """For each tool call in the saved conversation, the text of its answer, or `None` if it has none."""

    @abstractmethod
    def output_limits(self) -> list[int | None]:
        """The limit on output that each request to the model had."""
