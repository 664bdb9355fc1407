"""A warning for each name in a protocol that is none of the tools and nodes that were wrapped."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase

from governor.engine.policy import CompiledProtocol


def unmatched(
    tools: Collection[str], nodes: Collection[str], rulebook: CompiledProtocol, where: str
) -> Iterator[str]:
    protocol = rulebook.protocol
    awaited = (rulebook.awaited | {rule.after for rule in protocol.rules}) - {
        *protocol.tools,
        *protocol.nodes,
    }
    sections: list[tuple[str, Collection[str], Collection[str]]] = [
        ("tools", protocol.tools, tools),
        ("budget.allocations.tool", protocol.budget.allocations.tool, tools),
        ("nodes", protocol.nodes, nodes),
        ("after", sorted(awaited), {*tools, *nodes}),
    ]
    for section, entries, names in sections:
        for entry in entries:
            if entry != "*" and not any(name == entry or fnmatchcase(name, entry) for name in names):
                near = get_close_matches(entry, list(names), 1)
                mend = (
                    f"Did you mean {near[0]!r}?"
                    if near
                    else "It applies only if your own code calls one so named."
                )
                yield f"{section}: {entry!r} matches nothing in {where}. {mend}"
