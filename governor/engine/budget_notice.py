"""Tells a model what its run has left, so that it can plan to end in time."""

from collections.abc import Sequence

from governor.engine.guards.budget import caps_with_top_ups
from governor.engine.guards.call_limits import MODEL_CALLS, calls_left
from governor.engine.guards.health import is_hidden
from governor.engine.guards.permissions import allowed_in_state
from governor.engine.run import Run
from governor.util.units import format_units


def budget_notice(run: Run, tools: Sequence[str]) -> str | None:
    """`None` where there is no limit to report."""
    if not run.protocol.enforces:
        return None
    left, usable = _remaining(run), [note for name in tools if (note := _describe_if_usable(run, name))]
    if not left and usable == list(tools):
        return None
    lines = ["[Status of this run, added automatically. It is not from the user, and needs no reply.]"]
    if left:
        lines.append(f"Left: {', '.join(left)}. Give your answer before any of it runs out.")
    if tools:
        lines.append(f"Tools that you can use now: {', '.join(usable) or 'none'}.")
    return "\n".join(lines)


def _remaining(run: Run) -> list[str]:
    config = run.protocol.config
    by_unit: dict[str, int] = {}
    for cap in caps_with_top_ups(run, run.protocol.policy("model", "").caps.per_run):
        left = cap.limit - run.ledger.used(cap.key)
        by_unit[cap.unit] = min(left, by_unit.get(cap.unit, left))
    found = [format_units(unit, left) for unit, left in by_unit.items()]
    if limits := [
        each for each in (config.execution.max_steps, config.budget.allocations.llm.max_calls) if each
    ]:
        found.append(f"{min(limits) - run.counters[MODEL_CALLS]} model calls, this one included")
    if config.execution.timeout_seconds is not None:
        found.append(f"{max(run.seconds_left(), 0):.0f} seconds")
    return found


def _describe_if_usable(run: Run, name: str) -> str | None:
    policy = run.protocol.policy("tool", name)
    left = calls_left(run, policy)
    if is_hidden(run, name) or policy.is_unlisted or not allowed_in_state(run, name):
        return None
    if left is not None and left <= 0:
        return None
    notes = [] if left is None else [f"{left} calls left"]
    if policy.caps.per_call:
        notes.append(f"{format_units('usd', policy.caps.per_call)} a call")
    return f"{name} ({', '.join(notes)})" if notes else name
