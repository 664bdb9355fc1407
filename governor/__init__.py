"""Contracts, hard budgets and explanations for LangChain and LangGraph agents."""

from governor.api import Governor
from governor.errors import GovernorError, ProtocolError, RunStopped, StepFailed, StoreError
from governor.protocol import Protocol
from governor.records import Diagnosis, Failure, RunReport, Step, Suspect

__all__ = [
    "Diagnosis",
    "Failure",
    "Governor",
    "GovernorError",
    "Protocol",
    "ProtocolError",
    "RunReport",
    "RunStopped",
    "Step",
    "StepFailed",
    "StoreError",
    "Suspect",
]
