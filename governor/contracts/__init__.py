"""Checks on a step's data: schemas and types, conditions, and allowed domains."""

from governor.contracts.arguments import ArgumentParser, Arguments
from governor.contracts.contract import Contract, lenient_contract
from governor.contracts.scalars import coerce_scalars

__all__ = ["ArgumentParser", "Arguments", "Contract", "coerce_scalars", "lenient_contract"]
