"""Warnings about rules that can never apply, because of a misspelt name or because another rule replaces them."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter
from typing import Any, Literal

from governor.contracts import conditions, domains
from governor.protocol.actions import BUDGET_LOW_ACTIONS, step_kinds_for
from governor.protocol.base import is_glob, matching
from governor.protocol.diagnostics import Findings, KeyPath, format_path
from governor.protocol.model import Protocol, StepConfig
from governor.protocol.scalars import BUILT_IN_SOURCES, CONTENT_KINDS
from governor.protocol.validation import entered_states, entries, on_failure_lists
from governor.util.error_text import did_you_mean, nearest, quoted

_STEP_KINDS: tuple[Literal["tool", "node"], ...] = ("tool", "node")


def dead_rule_warnings(protocol: Protocol) -> Findings:
    undefined = (_unset_variables, _never_tainted, _unknown_states, _misspelt_steps, _unknown_sources)
    for find in (*undefined, _replaced_rules, _unused_settings, _ignored_actions):
        yield from dict.fromkeys(find(protocol))


# Names that nothing defines


def _expressions(protocol: Protocol) -> Iterator[tuple[KeyPath, str]]:
    found: dict[KeyPath, str | None] = {("rules", i, "when"): r.when for i, r in enumerate(protocol.rules)}
    for path, _, entry in entries(protocol):
        for key in ("requires", "ensures", "approval"):
            found[(*path, "constraints", key)] = getattr(entry.constraints, key)
        found[(*path, "error_when")] = entry.error_when
        found |= {(*path, "sets", name): source for name, source in entry.sets.items()}
    responses: list[tuple[KeyPath, Any]] = [(path, items) for path, _, items in on_failure_lists(protocol)]
    for path, items in [*responses, (("failure_states", "definitions"), protocol.failure_states.definitions)]:
        for index, response in enumerate(items):
            found |= {(*path, index, "args", name): source for name, source in response.args.items()}
    return ((path, source) for path, source in found.items() if source)


def _unset_variables(protocol: Protocol) -> Findings:
    known = {name for _, _, entry in entries(protocol) for name in entry.sets}
    for path, source in _expressions(protocol):
        for name in conditions.keys_read(source, "vars"):
            if name not in known:
                suggestion = nearest(name, known)
                hint = f"Did you mean {quoted(suggestion)}?" if suggestion else "Add it to a step's `sets`."
                yield path, f"Nothing sets the variable {quoted(name)}. {hint}"


def _never_tainted(protocol: Protocol) -> Findings:
    for path, source in (
        () if any(entry.untrusted for *_, entry in entries(protocol)) else _expressions(protocol)
    ):
        if "tainted" in conditions.Condition(source, conditions.ACTION_VARIABLES).names:
            yield path, "`tainted` is never true. Add `untrusted: true` to the tools that read from outside."


def _unknown_sources(protocol: Protocol) -> Findings:
    known = [*BUILT_IN_SOURCES, *(name for name in protocol.tools if not is_glob(name))]
    for path, _, entry in entries(protocol):
        for source in entry.constraints.grounding_sources():
            if source not in known and not protocol.lists("tool", source):
                near = nearest(source, known)
                hint = f"Did you mean {quoted(near)}?" if near else "If it is a tool, list it under `tools`."
                message = f"The source {quoted(source)} is not `user`, `prompt` or a listed tool. {hint}"
                yield (*path, "constraints", "grounded"), message


def _unknown_states(protocol: Protocol) -> Findings:
    known = entered_states(protocol)
    for path, source in _expressions(protocol):
        for state in conditions.texts_compared_with(source, "state"):
            if state not in known:
                yield path, f"Nothing enters the state {quoted(state)}. {did_you_mean(state, sorted(known))}"


def _misspelt_steps(protocol: Protocol) -> Findings:
    """A protocol need not list every step, so only a name that is nearly a listed one is reported."""
    uses: list[tuple[KeyPath, str]] = [(("rules", i, "after"), r.after) for i, r in enumerate(protocol.rules)]
    for path, _, entry in entries(protocol):
        uses += [((*path, "constraints", "after"), name) for name in entry.constraints.after]
    for path, source in _expressions(protocol):
        uses += [(path, name) for each in ("calls", "results") for name in conditions.keys_read(source, each)]
    listed = {name.lower(): name for name in (*protocol.tools, *protocol.nodes) if not is_glob(name)}
    for path, name in uses:
        if name in protocol.tools or name in protocol.nodes:
            continue
        if close := difflib.get_close_matches(name[:100].lower(), listed, n=1, cutoff=0.85):
            hint = f"Did you mean {quoted(listed[close[0]])}? If not, list it under `tools` or `nodes`."
            yield path, f"{quoted(name)} is not a listed step. {hint}"


# Rules under a glob that a more specific entry replaces


def _includes_condition(operator: str, *constants: str) -> Callable[[str, str], bool]:
    def includes(own: str, inherited: str) -> bool:
        others = conditions.operands(own, operator)
        parts = conditions.operands(inherited, operator)
        return own in ("true", "false") or inherited in constants or parts <= others

    return includes


def _includes_items(own: Collection[Any], inherited: Collection[Any]) -> bool:
    return not own or all(item in own for item in inherited)


def _includes_sources(own: Collection[str], inherited: Collection[str]) -> bool:
    """A list allows any source, so it does not keep a rule that names some."""
    keeps_sources = isinstance(own, dict) or not isinstance(inherited, dict) or not own
    return keeps_sources and _includes_items(own, inherited)


def _allows_no_more(own: Collection[str], inherited: Collection[str]) -> bool:
    def is_allowed(pattern: str) -> bool:
        return domains.allows(tuple(inherited), f"https://{pattern.replace('*', 'any-subdomain')}/")

    return "*" in own or all(map(is_allowed, own))


def _includes_schema(own: Any, inherited: Any) -> bool:
    return own is True or own == inherited or (isinstance(own, dict) and inherited in own.get("allOf", ()))


_LIST_FIX = "Repeat its items here, or write `[]` for no rule."
_RULES: dict[str, tuple[Callable[[Any, Any], bool], str]] = {
    "constraints.requires": (_includes_condition("&&", "true"), "Repeat it here, joined with `&&`."),
    "constraints.ensures": (_includes_condition("&&", "true"), "Repeat it here, joined with `&&`."),
    "constraints.approval": (_includes_condition("||", "false"), "Repeat it here, joined with `||`."),
    "error_when": (_includes_condition("||", "false"), "Repeat it here, joined with `||`."),
    "constraints.after": (_includes_items, _LIST_FIX),
    "constraints.grounded": (_includes_sources, _LIST_FIX),
    "constraints.deny_content": (_includes_items, _LIST_FIX),
    "constraints.allowed_domains": (_allows_no_more, "Allow the extra hosts there too."),
    "spec.input": (_includes_schema, "Repeat it here, under `allOf`."),
}
"""For each key: whether a value keeps the rule that it replaces or plainly turns it off, and the fix if not.

A number, such as a timeout, is not here: under a glob it is a default that is meant to be overridden.
"""


def _replaced_rules(protocol: Protocol) -> Findings:
    for kind in _STEP_KINDS:
        table = protocol.entries(kind)
        globs = {name: entry for name, entry in table.items() if is_glob(name)}
        for name, entry in table.items() if globs else ():
            layers = matching(globs | {name: entry}, name)
            for key, (keeps, fix) in _RULES.items():
                values = [
                    (each, attrgetter(key)(layer)) for each, layer in layers.items() if _sets(layer, key)
                ]
                for glob, inherited in values[:-1]:
                    winner, own = values[-1]
                    if not keeps(own, inherited):
                        replaced = quoted(format_path((f"{kind}s", glob, key)))
                        message = f"This replaces {replaced}, which then does not apply to {quoted(name)}."
                        yield (f"{kind}s", winner, *key.split(".")), f"{message} {fix} Or narrow the glob."


def _sets(entry: StepConfig, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return name in (getattr(entry, section) if section else entry).model_fields_set


# Settings that nothing uses


def _ignored_actions(protocol: Protocol) -> Findings:
    uses: list[tuple[KeyPath, str, list[str | None]]] = [
        (("failure_states", "definitions", index), each.code, [each.action])
        for index, each in enumerate(protocol.failure_states.definitions)
    ]
    for at, _, responses in on_failure_lists(protocol):
        for index, each in enumerate(responses):
            uses.append(
                ((*at, index), each.code, [each.fallback_action, "retry" if each.retry_policy else None])
            )
    is_raised = any(rule.raise_ == "BUDGET_LOW" for rule in protocol.rules)
    for path, code, actions in uses:
        if code == "MODEL_SWITCHED" and any(actions):
            yield path, f"{code} is only recorded, so this has no effect. Remove it."
        elif code == "BUDGET_LOW" and not is_raised and {*actions} - {None, *BUDGET_LOW_ACTIONS}:
            allowed = ", ".join(BUDGET_LOW_ACTIONS)
            yield path, f"{code} never repeats a call or replaces its result. Use only one of: {allowed}."


def _unused_settings(protocol: Protocol) -> Findings:
    actions = {each.action for each in protocol.failure_states.definitions}
    for path, kind, responses in on_failure_lists(protocol):
        for index, response in enumerate(responses):
            actions.add(response.fallback_action)
            if kind not in step_kinds_for(response.code):
                yield (
                    (*path, index, "code"),
                    f"A {kind} never fails with {response.code}. Move or remove this.",
                )

    for path, _, entry in entries(protocol):
        if entry.cache.model_fields_set and "use_cached_if_available" not in actions:
            yield (*path, "cache"), "Only `use_cached_if_available` reads the cache, and no failure has it."
        for index, item in enumerate(entry.constraints.deny_content):
            if item not in CONTENT_KINDS and re.fullmatch(r"[a-z_]+", item):
                hint = f"Write `{{pattern: {item}}}` if so, or use one of: {', '.join(CONTENT_KINDS)}."
                yield (
                    (*path, "constraints", "deny_content", index),
                    f"This denies only the word itself. {hint}",
                )

    first: dict[tuple[str, str], int] = {}
    for index, transition in enumerate(protocol.failure_states.transitions):
        if (earlier := first.setdefault((transition.from_, transition.on), index)) != index:
            message = f"`transitions[{earlier}]` has the same `from` and `on`, so this one never fires."
            yield ("failure_states", "transitions", index), message
