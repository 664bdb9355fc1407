"""Tool health: changed definitions, circuit breakers, probes and service levels."""

from governor.health.definitions import ToolVerdict
from governor.health.summary import ToolHealth, overview

__all__ = ["ToolHealth", "ToolVerdict", "overview"]
