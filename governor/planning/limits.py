"""Finds, before a plan starts, the protocol limits that it would exceed while running."""

from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal

from governor.errors import PlanProblem
from governor.plan_format.model import PlanStep
from governor.protocol import Protocol
from governor.util.error_text import quoted
from governor.util.formatting import format_usd


def plan_cost(steps: Sequence[PlanStep], protocol: Protocol) -> Decimal:
    """Return the cost of one attempt at each step."""
    calls = Counter(step.operation for step in steps)
    return sum((protocol.tool_pool(name).cost_per_call * count for name, count in calls.items()), Decimal(0))


def limit_problems(steps: Sequence[PlanStep], protocol: Protocol, spent: Decimal) -> Iterator[PlanProblem]:
    if len(steps) > (max_steps := protocol.planning.max_steps):
        message = f"The plan has {len(steps):,} steps, and `planning.max_steps` is {max_steps:,}. Use fewer."
        yield PlanProblem(message)
    cost, budget = plan_cost(steps, protocol), protocol.budget
    totals = [(budget.total, "budget.total"), *((each.total, "budget.shared") for each in budget.shared)]
    for total, setting in totals:
        if isinstance(total, Decimal) and cost and cost > total - spent:
            cap = f"{format_usd(max(total - spent, Decimal(0)))} {'left ' if spent else ''}of `{setting}`"
            yield PlanProblem(
                f"The plan costs {format_usd(cost)}, above the {cap}. Use fewer or cheaper steps."
            )
    by_operation: dict[str, list[PlanStep]] = {}
    for step in steps:
        by_operation.setdefault(step.operation, []).append(step)
    for name, uses in by_operation.items():
        if name and not is_operation_allowed(protocol, name):
            yield uses[0].problem(f"The protocol does not list {quoted(name)}, and `unlisted_tools` is deny.")
        limit = protocol.entry("tool", name).constraints.max_calls_per_task
        if limit is not None and len(uses) > limit:
            yield uses[limit].problem(
                f"The plan has {len(uses):,} calls of {quoted(name)}, and its `max_calls_per_task` is {limit:,}."
            )
        pool = protocol.tool_pool(name)
        if pool.total is not None and (price := pool.cost_per_call * len(uses)) > pool.total:
            yield uses[int(pool.total / pool.cost_per_call)].problem(
                f"The calls of {quoted(name)} cost {format_usd(price)}, above its `total` of {format_usd(pool.total)}."
            )


def is_operation_allowed(protocol: Protocol, operation: str) -> bool:
    return protocol.unlisted_tools == "allow" or protocol.lists("tool", operation)
