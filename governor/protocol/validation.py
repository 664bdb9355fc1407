"""Cross-field checks of a protocol."""

from collections.abc import Iterator

from governor.contracts.json_schema import find_schema_error
from governor.failures.codes import GROUPS, LEVELS
from governor.protocol.actions import ACTION_KINDS, ACTION_TARGETS, ACTIONS_WITH_ARGS, step_kinds_for
from governor.protocol.diagnostics import Diagnostics, Findings, KeyPath
from governor.protocol.model import ByLabel, FailureResponse, OnFailure, Protocol, StepConfig
from governor.util.error_text import did_you_mean, quoted


def validate_protocol(protocol: Protocol, problems: Diagnostics) -> None:
    for find in (_bad_entries, _bad_codes, _bad_actions, _bad_states, _bad_budget):
        for path, message in find(protocol, problems):
            if problems.full:
                return
            if problems.is_valid(path):
                problems.add(path, message)


def entries(protocol: Protocol) -> Iterator[tuple[KeyPath, str, StepConfig]]:
    for kind in ("tool", "node"):
        for name, entry in protocol.entries(kind).items():
            yield (f"{kind}s", name), kind, entry


def on_failure_lists(protocol: Protocol) -> Iterator[tuple[KeyPath, str, tuple[OnFailure, ...]]]:
    yield ("llm", "on_failure"), "model", protocol.llm.on_failure
    for path, kind, entry in entries(protocol):
        yield (*path, "on_failure"), kind, entry.on_failure


def entered_states(protocol: Protocol) -> set[str]:
    entered = {transition.to for transition in protocol.failure_states.transitions}
    return set(filter(None, {"RUNNING", *entered, *(entry.enters for _, _, entry in entries(protocol))}))


def _bad_entries(protocol: Protocol, problems: Diagnostics) -> Findings:
    for path, kind, entry in entries(protocol):
        for key in ("circuit_breaker", "slo", "read_only"):
            if kind == "node" and getattr(entry, key):
                yield (*path, key), "Only a tool can have this key. Remove it, or move it under `tools`."
        for side, schema in entry.spec:
            if schema is not None and (error := find_schema_error(schema)):
                yield (*path, "spec", side, *error.location), error.message


def _bad_codes(protocol: Protocol, problems: Diagnostics) -> Findings:
    states = protocol.failure_states
    responses: list[tuple[KeyPath, tuple[FailureResponse, ...]]]
    responses = [(path, items) for path, _, items in on_failure_lists(protocol)]
    responses.append((("failure_states", "definitions"), states.definitions))

    uses: dict[KeyPath, str] = {("rules", i, "raise"): rule.raise_ for i, rule in enumerate(protocol.rules)}
    uses |= {("failure_states", "transitions", i, "on"): t.on for i, t in enumerate(states.transitions)}
    for path, items in responses:
        seen = set()
        for index, response in enumerate(items):
            uses[(*path, index, "code")] = response.code
            if response.code in seen:
                yield (*path, index, "code"), f"{quoted(response.code)} is repeated. Join the two items."
            seen.add(response.code)

    known = dict.fromkeys(filter(None, (*LEVELS, *GROUPS, *(each.code for each in states.definitions))))
    for path, code in uses.items():
        if code and code not in known:
            hint = f"{did_you_mean(code, known)} A code of your own goes in `failure_states.definitions`."
            yield path, f"Unknown code {quoted(code)}. {hint}"
    for index, rule in enumerate(protocol.rules):
        if rule.raise_ in GROUPS:
            hint = f"Raise {' or '.join(GROUPS[rule.raise_])}."
            yield ("rules", index, "raise"), f"{rule.raise_} is a group of several codes. {hint}"


def _bad_actions(protocol: Protocol, problems: Diagnostics) -> Findings:
    for path, kind, items in on_failure_lists(protocol):
        for index, response in enumerate(items):
            action, key = response.fallback_action, (*path, index, "fallback_action")
            if not problems.is_valid(key):
                continue
            yield from _check_action(action, response, (kind,), key)
            if response.backoff_seconds is not None and action != "pause_and_continue":
                hint = "For the wait between attempts, move it under `retry_policy`."
                yield (*path, index, "backoff_seconds"), f"Only `pause_and_continue` uses this key. {hint}"
    for index, definition in enumerate(protocol.failure_states.definitions):
        key = ("failure_states", "definitions", index, "action")
        if problems.is_valid(key):
            yield from _check_action(definition.action, definition, step_kinds_for(definition.code), key)


def _check_action(
    action: str | None, response: FailureResponse, kinds: tuple[str, ...], key: KeyPath
) -> Findings:
    """Check the action at `key`, and the target and arguments beside it."""
    if action and set(kinds).isdisjoint(ACTION_KINDS[action]):
        allowed = ", ".join(name for name in ACTION_KINDS if not set(kinds).isdisjoint(ACTION_KINDS[name]))
        yield key, f"`{action}` does not fit the failure of a {' or '.join(kinds)}. Use one of: {allowed}."

    target, path = response.target, (*key[:-1], "target")
    if action not in ACTION_TARGETS:
        if target not in (None, ""):
            actions = ", ".join(ACTION_TARGETS)
            yield path, f"Only {actions} take a target. Remove it, or set `{key[-1]}` to one."
    elif action == "use_value":
        if "target" not in response.model_fields_set:
            yield path, f"`{action}` needs a target. Add {ACTION_TARGETS[action]}."
    elif not (isinstance(target, str) and target.strip()):
        yield path, f"`{action}` needs a target. Write {ACTION_TARGETS[action]}."

    if response.args and action not in ACTIONS_WITH_ARGS:
        yield (*key[:-1], "args"), f"Only {' and '.join(ACTIONS_WITH_ARGS)} take arguments. Remove them."


def _bad_states(protocol: Protocol, problems: Diagnostics) -> Findings:
    entered = entered_states(protocol)
    for index, transition in enumerate(protocol.failure_states.transitions):
        if transition.from_ != "*" and transition.from_ not in entered:
            message = f"Nothing enters the state {quoted(transition.from_)}."
            hint = did_you_mean(transition.from_, sorted(entered))
            yield ("failure_states", "transitions", index, "from"), f"{message} {hint}"


def _bad_budget(protocol: Protocol, problems: Diagnostics) -> Findings:
    def all_valid(path: KeyPath, *keys: str) -> bool:
        return all(problems.is_valid((*path, key)) for key in keys)

    credits, rates = protocol.budget.credits, ("per_1k_input", "per_1k_output")
    no_rates = credits is None or credits.model_fields_set.isdisjoint(rates)
    no_rates = no_rates and all_valid(("budget", "credits"), *rates)
    needs_rates = "Credits need rates. Set `per_1k_input` and `per_1k_output` under `budget.credits`."
    if no_rates and credits and credits.total is not None:
        yield ("budget", "credits"), needs_rates

    limits = ("total", "max_tokens", "credits")
    for index, cap in enumerate(protocol.budget.shared):
        path = ("budget", "shared", index)
        if all(getattr(cap, limit) is None for limit in limits) and all_valid(path, *limits):
            yield path, "This cap limits nothing. Add `total`, `max_tokens` or `credits`."
        if no_rates and cap.credits is not None:
            yield (*path, "credits"), needs_rates
        for limit in limits:
            table, values = getattr(cap, limit), (*path, limit, "values")
            dropped = any(each[:-1] == values for each in problems.invalid_paths)
            if isinstance(table, ByLabel) and table.values == {} and not dropped:
                yield values, "This has no values. Write them like {free: 1, pro: 20}."
        shares = [threshold.share for threshold in cap.at]
        for number, share in enumerate(shares):
            if share is not None and share in shares[:number]:
                yield (*path, "at", number, "share"), "An earlier threshold has this share. Merge the two."
