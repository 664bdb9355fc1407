"""Checks on a step's data: schemas and types, conditions, and allowed domains."""

from governor.contracts.arguments import ArgumentParser, Arguments
from governor.contracts.contract import Contract

__all__ = ["ArgumentParser", "Arguments", "Contract"]
