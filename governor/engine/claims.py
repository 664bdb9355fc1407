"""What one invocation's calls that are not idempotent leave for a resume or a retry."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from governor.engine.state import RunState


@dataclass(slots=True)
class InvocationClaims:
    positions: dict[str, str | None] = field(default_factory=dict)
    """By step, the position of each call that it has claimed."""
    raised: dict[str, BaseException] = field(default_factory=dict)
    """By journal key, what those calls have raised."""
    unhandled: list[BaseException] = field(default_factory=list)
    """What its outermost steps have raised."""
    running: dict[str, object] = field(default_factory=dict)
    """By journal key, the tool calls that are being made."""
    results: dict[str, Any] = field(default_factory=dict)
    """By journal key, the results that a retry of their node gets as they are, JSON data or not."""
    has_called_model: bool = False
    follows_model: bool = False
    """A claim came after a model call. Asked again, the model would make another request of it."""

    def close(self, stored: RunState, error: BaseException | None) -> None:
        """Resuming a failed run asks for the calls that failed it to be made again, as it does unwrapped."""
        if error is None:  # After an error, the resume may be sent again from the checkpoint that it left.
            stored.positions.remove(*filter(None, list(self.positions.values())))
        if not isinstance(error, Exception):
            return
        causes = {id(cause) for each in (error, *self.unhandled) for cause in _causes(each)}
        for key in [key for key, raised in list(self.raised.items()) if id(raised) in causes]:
            if (entry := stored.journal.get(key, {})).get("in_doubt"):
                stored.journal[key] = {"step": entry["step"], "ended": False}
            elif "raised" in entry:
                allow_repeat(stored, key)


def allow_repeat(stored: RunState, key: str) -> None:
    """Let a call that raised be made again."""
    stored.journal.remove(key)
    stored.questions.remove(key)  # A person has approved one call, not two.


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and all those that it groups or was raised from."""
    todo, seen = [error], set()
    while todo:
        if id(each := todo.pop()) not in seen:
            seen.add(id(each))
            yield each
            todo += filter(None, (each.__cause__, each.__context__))
            todo += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
