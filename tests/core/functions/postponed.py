"""Tools whose annotations are text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field

if TYPE_CHECKING:
    from pydantic_ai import RunContext


class Address(BaseModel):
    city: str


def ship(to: Address, count: Annotated[int, Field(gt=0)], speed: Literal["slow", "fast"] = "slow") -> str:
    """Ship an order.

    Args:
        to: Where it goes.
        count: How many.
        speed: How soon.
    """
    return f"{count} to {to.city}, {speed}"


async def track(parcel: int, near: Address | None = None) -> dict[str, int]:
    """Find a parcel."""
    return {"parcel": parcel}


def count_in(ctx: RunContext[str], count: int) -> int:
    return count
