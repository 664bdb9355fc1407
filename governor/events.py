"""What Governor passes to an application's callbacks: those of `Governor.on`, and the approver."""

from decimal import Decimal
from typing import Any, ClassVar

from pydantic import Field

from governor.records import CapBalance, Failure, Record


class ApprovalRequest(Record):
    """A question for `Governor(approver=...)`. The call waits for its answer."""

    name: str
    """The name of the tool, node or model that waits, or `raise_budget`."""
    args: dict[str, Any]
    """Those that the call will run with, defaults included."""
    description: str
    """Why a person is needed."""
    decisions: tuple[str, ...]
    """The types of decision that it takes."""
    run_id: str
    labels: dict[str, str]


class Event(Record):
    """Something that an operator may need to know at once."""

    name: ClassVar[str]
    """What `Governor.on` knows it by."""
    task: str
    run_id: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    """Those of the run in which it happened, if it did so in one."""


class ThresholdEvent(Event):
    """A shared cap is spent up to one of its thresholds. One process hears of it, once for each window."""

    name = "threshold"
    cap: Decimal
    """The limit, in the unit of the balance."""
    share: float
    """The threshold, from 0 to 1."""
    balance: CapBalance

    def __str__(self) -> str:
        balance = self.balance
        spent = f"{balance.spent:f} of {self.cap:f} {balance.unit}"
        return f"{balance.per} {balance.owner} has reached {self.share * 100:g}% of its cap: {spent}"


class RunStoppedEvent(Event):
    """A failure or an operator has stopped a run."""

    name = "run_stopped"
    failure: Failure

    def __str__(self) -> str:
        return f"stopped by {self.failure}"


class ApprovalWaitingEvent(Event):
    """A run has paused, and can be resumed with a person's answer."""

    name = "approval_waiting"
    thread: str | None
    interrupt_id: str
    step: str
    action: str
    """The name of the tool, node or model that waits, or `raise_budget`."""
    args: dict[str, Any]
    """As the person is shown them. They are left out of the log record."""

    def __str__(self) -> str:
        return f"{self.step} waits for a person"


class CircuitOpenedEvent(Event):
    """A circuit breaker has opened. One process hears of it, and a trial that fails does not repeat it."""

    name = "circuit_opened"
    kind: str
    """`tool` or `model`."""
    target: str
    """The tool's name, or the model's after its provider: `openai:gpt-4o`."""
    failures: int

    def __str__(self) -> str:
        return f"the circuit breaker of {self.target} has opened after {self.failures} failures in a row"


class CircuitClosedEvent(Event):
    """The trial call of an open circuit breaker has succeeded."""

    name = "circuit_closed"
    kind: str
    target: str

    def __str__(self) -> str:
        return f"the circuit breaker of {self.target} has closed"


class StoreDownEvent(Event):
    """This process cannot use the store."""

    name = "store_down"
    reason: str

    def __str__(self) -> str:
        return self.reason


class StoreRecoveredEvent(Event):
    """This process has used the store again, after a `StoreDownEvent`."""

    name = "store_recovered"

    def __str__(self) -> str:
        return "The store works again."


EVENT_NAMES = tuple(each.name for each in Event.__subclasses__())
