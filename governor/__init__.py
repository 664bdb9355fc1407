"""Contracts, hard budgets and explanations for LangChain and LangGraph agents."""

from governor.api import Governor
from governor.errors import (
    GovernorError,
    PlanError,
    PlanFailed,
    PlanPaused,
    ProtocolError,
    RunStopped,
    StepFailed,
    StoreError,
)
from governor.health import ToolVerdict
from governor.protocol import Protocol
from governor.records import Diagnosis, Failure, RunReport, Step, Suspect
from governor.replay.result import Replay

__all__ = [
    "Diagnosis",
    "Failure",
    "Governor",
    "GovernorError",
    "PlanError",
    "PlanFailed",
    "PlanPaused",
    "Protocol",
    "ProtocolError",
    "Replay",
    "RunReport",
    "RunStopped",
    "Step",
    "StepFailed",
    "StoreError",
    "Suspect",
    "ToolVerdict",
]
