"""What a replay needs from a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

Answers = Callable[[Mapping[str, Any]], Mapping[str, Any] | None]
"""Given the questions that an application has paused with, by id, returns the recorded answers to resume it with.

With no questions, it returns an empty mapping if the recorded run was resumed from a breakpoint. `None` means stop.
"""


class ReplayHost(ABC):
    @abstractmethod
    def is_application(self, app: Any) -> bool: ...

    @abstractmethod
    def intercept_all_calls(self, on_ungoverned_call: Callable[[str], None]) -> AbstractContextManager[None]:
        """While it lasts, calls that could only be observed are governed, so that they too can be answered."""

    @abstractmethod
    def invoke(self, app: Any, turn: Mapping[str, Any], thread: str | None, answers: Answers) -> Any:
        """Repeat one invocation and its resumes. `turn` is its `replay_input`, and says whether it was `async`."""
