"""Tells a model what its run has left, so that it can plan to end in time."""

from collections.abc import Sequence

from governor.budget.caps import format_units
from governor.budget.holds import topped_up
from governor.engine.guards.call_limits import calls_left
from governor.engine.guards.permissions import allowed_in_state, is_unlisted
from governor.engine.run import Run


def briefing(run: Run, tools: Sequence[str]) -> str | None:
    """`None` where there is no limit to tell of."""
    if not run.rulebook.enforces:
        return None
    left, usable = _budget_left(run), [note for name in tools if (note := _usable(run, name)) is not None]
    if not left and usable == list(tools):
        return None
    lines = ["[Status of this run, added automatically. It is not from the user, and needs no reply.]"]
    if left:
        lines.append(f"Left: {', '.join(left)}. Give your answer before any of it runs out.")
    if tools:
        lines.append(f"Tools that you can use now: {', '.join(usable) or 'none'}.")
    return "\n".join(lines)


def _budget_left(run: Run) -> list[str]:
    protocol = run.rulebook.protocol
    room: dict[str, int] = {}
    for cap in topped_up(run, run.rulebook.policy("model", "").caps.own):
        left = cap.limit - run.ledger.used(cap.key)
        room[cap.unit] = min(left, room.get(cap.unit, left))
    found = [format_units(unit, left) for unit, left in room.items()]
    limits = [
        each for each in (protocol.execution.max_steps, protocol.budget.allocations.llm.max_calls) if each
    ]
    if limits:
        found.append(f"{min(limits) - run.tally['taken model']} model calls, this one included")
    if protocol.execution.timeout_seconds is not None:
        found.append(f"{max(run.seconds_left(), 0):.0f} seconds")
    return found


def _usable(run: Run, name: str) -> str | None:
    policy = run.rulebook.policy("tool", name)
    left = calls_left(run, policy)
    if run.engine.health.withholds(name, run.rulebook):
        return None
    if is_unlisted(policy) or not allowed_in_state(run, name) or (left is not None and left <= 0):
        return None
    notes = [] if left is None else [f"{left} calls left"]
    if policy.caps.per_call:
        notes.append(f"{format_units('usd', policy.caps.per_call)} a call")
    return f"{name} ({', '.join(notes)})" if notes else name
