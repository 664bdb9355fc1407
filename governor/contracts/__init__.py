"""What a step's data must be like: schemas and types, conditions, and allowed domains."""

from governor.contracts.contract import Contract

__all__ = ["Contract"]
