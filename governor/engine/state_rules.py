"""What a protocol's rules record in a thread's state, so that a later protocol can tell what earlier turns did not.

A fact is what a condition can read: `tainted`, `vars.<name>` or `results.<name>`.
"""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import NotRequired, TypedDict

from governor.contracts.conditions import all_keys_read
from governor.protocol import Protocol
from governor.protocol.base import matching
from governor.protocol.model import StepConfig

TAINTED, ANY_RESULT = "tainted", "results.*"


class StepRules(TypedDict):
    sets: list[str]
    untrusted: NotRequired[bool]


class StateRules(TypedDict):
    """It is stored with each thread."""

    steps: dict[str, dict[str, StepRules]]
    """By kind, and by name or glob."""
    results: list[str]
    """The conditions that read `results`."""


NO_RULES = StateRules(steps={}, results=[])


def rules_of(config: Protocol, reading_results: Collection[str]) -> StateRules:
    def of_step(step: StepConfig) -> StepRules:
        rules = StepRules(sets=sorted(step.sets))
        if "untrusted" in step.model_fields_set:
            rules["untrusted"] = step.untrusted
        return rules

    steps = {
        kind: {name: of_step(step) for name, step in entries.items() if of_step(step) != {"sets": []}}
        for kind, entries in (("tool", config.tools), ("node", config.nodes))
    }
    return StateRules(steps=steps, results=sorted(reading_results))


def keeps_result(conditions: Collection[str], name: str) -> bool:
    return any(name in source or "results[" in source for source in conditions)


def facts_of(rules: StateRules, kind: str, name: str) -> set[str]:
    """Those that a good result of this step records."""
    layers = matching(rules["steps"].get(kind, {}), name).values()
    facts = {f"vars.{variable}" for each in layers for variable in each["sets"]}
    if next((each["untrusted"] for each in reversed(layers) if "untrusted" in each), False):
        facts.add(TAINTED)
    return facts | {f"results.{name}"} if keeps_result(rules["results"], name) else facts


def new_facts(rules: StateRules, earlier: StateRules, kind: str, name: str) -> set[str]:
    return facts_of(rules, kind, name) - facts_of(earlier, kind, name)


def new_facts_beyond(rules: StateRules, earlier: StateRules, tools: Collection[str]) -> Iterator[str]:
    """Those that `earlier` did not record, of the steps that are none of these tools."""
    for kind, entries in rules["steps"].items():
        for pattern in entries:
            if kind != "tool" or not any(name == pattern or fnmatchcase(name, pattern) for name in tools):
                yield from (
                    each
                    for each in new_facts(rules, earlier, kind, pattern)
                    if not each.startswith("results.")
                )
    for source in set(rules["results"]) - set(earlier["results"]):
        if (names := all_keys_read(source, "results")) is None:
            yield from () if tools else [ANY_RESULT]
        else:
            unseen = (name for name in names if name not in tools)
            yield from (f"results.{name}" for name in unseen if not keeps_result(earlier["results"], name))


def adds_to(rules: StateRules, earlier: StateRules) -> bool:
    """Whether they may record a fact that `earlier` did not."""
    # A glob applies to a step once the exception for that step is removed.
    overrides = ((kind, name) for kind, entries in earlier["steps"].items() for name in entries)
    return any(new_facts_beyond(rules, earlier, ())) or any(
        new_facts(rules, earlier, *each) for each in overrides
    )
