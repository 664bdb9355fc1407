"""Contracts, hard budgets and explanations for LLM agents."""

from typing import TYPE_CHECKING, Any

from governor.api import Governor
from governor.clock import Clock
from governor.engine.run_block import RunBlock
from governor.errors import (
    GovernorError,
    PlanError,
    PlanFailed,
    PlanPaused,
    PlanProblem,
    ProtocolError,
    ResumeConflict,
    RunStopped,
    StepFailed,
    StoreError,
)
from governor.events import (
    ApprovalRequest,
    ApprovalWaitingEvent,
    CircuitClosedEvent,
    CircuitOpenedEvent,
    Event,
    RunStoppedEvent,
    StoreDownEvent,
    StoreRecoveredEvent,
    ThresholdEvent,
)
from governor.health import ToolVerdict
from governor.health.check_tools import Probes
from governor.protocol import Protocol
from governor.records import (
    Amounts,
    CallPair,
    CapBalance,
    Comparison,
    Cost,
    Deviation,
    Diagnosis,
    Failure,
    Feedback,
    Opinion,
    RunOrder,
    RunReport,
    RunStatus,
    RunSummary,
    Spent,
    Step,
    Suspect,
)
from governor.replay.result import Change, Replay

if TYPE_CHECKING:
    from governor.planning.planner import Planner

__all__ = [
    "Amounts",
    "ApprovalRequest",
    "ApprovalWaitingEvent",
    "CallPair",
    "CapBalance",
    "Change",
    "CircuitClosedEvent",
    "CircuitOpenedEvent",
    "Clock",
    "Comparison",
    "Cost",
    "Deviation",
    "Diagnosis",
    "Event",
    "Failure",
    "Feedback",
    "Governor",
    "GovernorError",
    "Opinion",
    "PlanError",
    "PlanFailed",
    "PlanPaused",
    "PlanProblem",
    "Planner",
    "Probes",
    "Protocol",
    "ProtocolError",
    "Replay",
    "ResumeConflict",
    "RunBlock",
    "RunOrder",
    "RunReport",
    "RunStatus",
    "RunStopped",
    "RunStoppedEvent",
    "RunSummary",
    "Spent",
    "Step",
    "StepFailed",
    "StoreDownEvent",
    "StoreError",
    "StoreRecoveredEvent",
    "Suspect",
    "ThresholdEvent",
    "ToolVerdict",
]

if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> Any:
        """Planning is imported only when it is used."""
        if name != "Planner":
            raise AttributeError(f"module 'governor' has no attribute {name!r}")
        from governor.planning.planner import Planner

        return Planner
