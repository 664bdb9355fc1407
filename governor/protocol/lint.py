"""Warnings about settings that are valid but probably unintended."""

import re
from decimal import Decimal
from fnmatch import fnmatchcase

from governor.failures.codes import GROUPS, LEVELS
from governor.protocol.actions import ACTION_KINDS, ENDING_ACTIONS, step_kinds_for
from governor.protocol.base import is_glob
from governor.protocol.dead_rules import dead_rule_warnings
from governor.protocol.diagnostics import Findings, KeyPath, format_path
from governor.protocol.model import Protocol
from governor.protocol.validation import entered_states, on_failure_lists
from governor.util.error_text import nearest, quoted


def warnings_for(protocol: Protocol) -> list[str]:
    """Return each warning as `key.path: message`."""
    finders = (_retry_warnings, _pool_warnings, _failure_state_warnings, _target_warnings, dead_rule_warnings)
    return [f"{format_path(path)}: {message}" for find in finders for path, message in find(protocol)]


def text_warnings(text: str) -> list[str]:
    """A file that was pasted as one line can still be valid, with most of it inside a comment."""
    comment = "" if len(text.strip().splitlines()) > 1 else text.partition(" #")[2]
    if hidden := [key for key in re.findall(r"\b(\w+):\s", comment) if key in Protocol.model_fields]:
        return [f"The file is one line, and `{hidden[0]}` is inside its comment. Restore its line breaks."]
    return []


def _retry_warnings(protocol: Protocol) -> Findings:
    for path, _, responses in on_failure_lists(protocol):
        for index, response in enumerate(responses):
            if response.retry_policy and response.retry_policy.max_attempts == 1:
                message = "`max_attempts: 1` never retries: the first attempt counts. Write 2 for one retry."
                yield (*path, index, "retry_policy"), message

    idempotent = [name for name, entry in protocol.tools.items() if entry.is_idempotent()]
    for glob, entry in protocol.tools.items():
        retries = is_glob(glob) and any(response.retry_policy for response in entry.on_failure)
        if retries and not any(fnmatchcase(name, glob) or fnmatchcase(glob, name) for name in idempotent):
            message = "A glob's retry policy is only for idempotent tools, and none is marked here."
            yield ("tools", glob), f"{message} Add `idempotent: true` to those that are safe to repeat."


def _pool_warnings(protocol: Protocol) -> Findings:
    budget, path = protocol.budget, ("budget", "allocations")
    llm = budget.allocations.llm
    pools: dict[KeyPath, tuple[Decimal | None, str, Decimal | None]]
    pools = {(*path, "llm"): (llm.total, "max_per_call", llm.max_per_call)}
    for name in budget.allocations.tool:
        pool = protocol.tool_pool(name)
        pools[(*path, "tool", name)] = (pool.total, "cost_per_call", pool.cost_per_call)
        if pool.total is not None and not pool.cost_per_call and not is_glob(name):
            message = "Its calls cost nothing, so `total` is never reached. Add their cost."
            yield (*path, "tool", name), message
    for pool_path, (total, key, per_call) in pools.items():
        if total is not None and budget.total is not None and total > budget.total:
            message = f"{total} is above `budget.total`, {budget.total}, which is reached first."
            yield (*pool_path, "total"), message
        cap = min((limit for limit in (total, budget.total) if limit is not None), default=None)
        if cap is not None and per_call is not None and per_call > cap:
            yield (*pool_path, key), f"{per_call} for one call is above the {cap} that all calls may spend."


def _failure_state_warnings(protocol: Protocol) -> Findings:
    raised = {rule.raise_ for rule in protocol.rules}
    for index, definition in enumerate(protocol.failure_states.definitions):
        code, action, path = definition.code, definition.action, ("failure_states", "definitions", index)
        if code not in LEVELS and code not in GROUPS:
            if code not in raised:
                suggestion = nearest(code, (*LEVELS, *GROUPS))
                hint = f"Did you mean `{suggestion}`?" if suggestion else "Add a rule that does."
                yield (*path, "code"), f"{quoted(code)} is not built in, and no rule raises it. {hint}"
        elif code == "MAX_ITERATIONS_REACHED" and action not in (None, *ENDING_ACTIONS):
            yield (*path, "action"), f"{code} always ends the run. Use one of: {', '.join(ENDING_ACTIONS)}."
        elif action and (others := [k for k in step_kinds_for(code) if k not in ACTION_KINDS[action]]):
            message = f"`{action}` does not fit a {' or '.join(others)}, which can fail with {code} too."
            yield (*path, "action"), f"{message} Consider moving it to an `on_failure` list."

    entered = entered_states(protocol)
    for state in protocol.failure_states.states:
        if state not in entered:
            yield ("failure_states", "states", state), "No transition and no `enters` leads to this state."


def _target_warnings(protocol: Protocol) -> Findings:
    if protocol.unlisted_tools == "allow":
        return
    uses = [(each.action, each.target) for each in protocol.failure_states.definitions]
    for *_, responses in on_failure_lists(protocol):
        uses += [(each.fallback_action, each.target) for each in responses]
    for tool in dict.fromkeys(target for action, target in uses if action in ("use_tool", "call_tool")):
        if not protocol.lists("tool", tool):
            message = f"{quoted(tool)} is an action's target, but is denied. Add it to `tools`."
            yield ("unlisted_tools",), message
