"""The signature of an operation, for plan execution."""

from governor.plan_format.binding import Signature

__all__ = ["Signature"]
