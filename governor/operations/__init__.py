"""Atomic operations: steps with a contract on their input, their output and how they are run."""

from governor.operations.base import AtomicOperation

__all__ = ["AtomicOperation"]
