"""Mistakes that no single value shows."""

from collections.abc import Iterator

from governor.contracts.json_schema import schema_fault
from governor.failures.codes import GROUPS, LEVELS
from governor.protocol.actions import ACTION_KINDS, TAKE_ARGS, TARGETS, arises_on
from governor.protocol.diagnostics import Found, KeyPath, Problems
from governor.protocol.model import OnFailure, Protocol, Response, StepConfig
from governor.util.messages import did_you_mean, quoted

_FOR_TOOLS_ALONE = ("circuit_breaker", "slo")


def check(protocol: Protocol, problems: Problems) -> None:
    for find in (_entries, _codes, _fallbacks, _definitions, _states, _budget):
        for path, message in find(protocol, problems):
            if problems.full:
                return
            if problems.was_read(path):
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


def _entries(protocol: Protocol, problems: Problems) -> Found:
    for path, kind, entry in entries(protocol):
        for key in _FOR_TOOLS_ALONE:
            if kind == "node" and getattr(entry, key) is not None:
                yield (*path, key), "Only a tool can have this key. Remove it, or move it under `tools`."
        for side, schema in entry.spec:
            if schema is not None and (fault := schema_fault(schema)):
                inner, message = fault
                yield (*path, "spec", side, *inner), message


def _codes(protocol: Protocol, problems: Problems) -> Found:
    states = protocol.failure_states
    responses: list[tuple[KeyPath, tuple[Response, ...]]]
    responses = [(path, listed) for path, _, listed in on_failure_lists(protocol)]
    responses.append((("failure_states", "definitions"), states.definitions))

    uses: dict[KeyPath, str] = {("rules", i, "raise"): rule.raise_ for i, rule in enumerate(protocol.rules)}
    uses |= {("failure_states", "transitions", i, "on"): t.on for i, t in enumerate(states.transitions)}
    for path, listed in responses:
        seen = set()
        for index, response in enumerate(listed):
            uses[(*path, index, "code")] = response.code
            if response.code in seen:
                yield (*path, index, "code"), f"{quoted(response.code)} is repeated. Join the two items."
            seen.add(response.code)

    known = dict.fromkeys(filter(None, (*LEVELS, *GROUPS, *(each.code for each in states.definitions))))
    for path, code in uses.items():
        if code and code not in known:
            mend = f"{did_you_mean(code, known)} A code of your own goes in `failure_states.definitions`."
            yield path, f"Unknown code {quoted(code)}. {mend}"
    for index, rule in enumerate(protocol.rules):
        if rule.raise_ in GROUPS:
            mend = f"Raise {' or '.join(GROUPS[rule.raise_])}."
            yield ("rules", index, "raise"), f"{rule.raise_} stands for several codes. {mend}"


def _fallbacks(protocol: Protocol, problems: Problems) -> Found:
    for path, kind, listed in on_failure_lists(protocol):
        for index, response in enumerate(listed):
            action, place = response.fallback_action, (*path, index, "fallback_action")
            if not problems.was_read(place):
                continue
            yield from _action(action, response, (kind,), place)
            if response.backoff_seconds is not None and action != "pause_and_continue":
                mend = "For the wait between attempts, move it under `retry_policy`."
                yield (*path, index, "backoff_seconds"), f"Only `pause_and_continue` uses this key. {mend}"


def _definitions(protocol: Protocol, problems: Problems) -> Found:
    for index, definition in enumerate(protocol.failure_states.definitions):
        place = ("failure_states", "definitions", index, "action")
        if problems.was_read(place):
            yield from _action(definition.action, definition, arises_on(definition.code), place)


def _action(action: str | None, response: Response, kinds: tuple[str, ...], place: KeyPath) -> Found:
    """Check the action at `place`, and the target and arguments beside it."""
    if action and set(kinds).isdisjoint(ACTION_KINDS[action]):
        fitting = ", ".join(other for other, fits in ACTION_KINDS.items() if not set(kinds).isdisjoint(fits))
        yield place, f"`{action}` does not fit the failure of a {' or '.join(kinds)}. Use one of: {fitting}."

    target, path = response.target, (*place[:-1], "target")
    if action not in TARGETS:
        if target not in (None, ""):
            yield path, f"Only {', '.join(TARGETS)} take a target. Remove it, or set `{place[-1]}` to one."
    elif action == "use_value":
        if "target" not in response.model_fields_set:
            yield path, f"`{action}` needs a target. Add {TARGETS[action]}."
    elif not (isinstance(target, str) and target.strip()):
        yield path, f"`{action}` needs a target. Write {TARGETS[action]}."

    if response.args and action not in TAKE_ARGS:
        yield (*place[:-1], "args"), f"Only {' and '.join(TAKE_ARGS)} take arguments. Remove them."


def _states(protocol: Protocol, problems: Problems) -> Found:
    entered = entered_states(protocol)
    for index, transition in enumerate(protocol.failure_states.transitions):
        if transition.from_ != "*" and transition.from_ not in entered:
            message = f"Nothing enters the state {quoted(transition.from_)}."
            mend = did_you_mean(transition.from_, sorted(entered))
            yield ("failure_states", "transitions", index, "from"), f"{message} {mend}"


def _budget(protocol: Protocol, problems: Problems) -> Found:
    def all_read(path: KeyPath, *keys: str) -> bool:
        return all(problems.was_read((*path, key)) for key in keys)

    credits, rates = protocol.budget.credits, ("per_1k_input", "per_1k_output")
    no_rates = credits is None or credits.model_fields_set.isdisjoint(rates)
    no_rates = no_rates and all_read(("budget", "credits"), *rates)
    needs_rates = "Credits need rates. Set `per_1k_input` and `per_1k_output` under `budget.credits`."
    if no_rates and credits and credits.total is not None:
        yield ("budget", "credits"), needs_rates

    limits = ("total", "max_tokens", "credits")
    for index, cap in enumerate(protocol.budget.shared):
        path = ("budget", "shared", index)
        if all(getattr(cap, limit) is None for limit in limits) and all_read(path, *limits):
            yield path, "This cap limits nothing. Add `total`, `max_tokens` or `credits`."
        if no_rates and cap.credits is not None:
            yield (*path, "credits"), needs_rates
