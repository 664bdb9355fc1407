"""Where the engine gets its protocol from."""

from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase

from governor.engine.policy import CompiledProtocol
from governor.errors import ProtocolError
from governor.protocol.scalars import BUILT_IN_SOURCES

NO_CHECKPOINTER = (
    "{what} may need a person, so the graph must be able to pause. Compile it with a checkpointer "
    "(checkpointer=InMemorySaver() to try it out) and invoke it with a thread_id. Where nothing can pause, "
    "pass Governor(approver=...) a function that asks."
)
_ONLY_IN_OWN_CODE = "It applies only if your own code calls one so named."


class PolicyProvider:
    """Provides one fixed protocol. A subclass that is `live` replaces it while the application runs."""

    live = False
    on_change: Callable[[CompiledProtocol], None]
    """Set by the engine. A live provider calls it before it replaces `current`."""

    def __init__(self, protocol: CompiledProtocol) -> None:
        self.current = protocol
        """For new runs. Inside a run, use the run's own."""
        self.tools: set[str] = set()
        self.retrievers: set[str] = set()
        self.nodes: set[str] = set()
        """The names in all that has been wrapped."""

    def start(self, *, at_once: bool = False) -> None:
        """Start looking for new versions, if that has stopped."""

    def close(self) -> None: ...

    def save_version(self, protocol: CompiledProtocol) -> None:
        """Store a run's version for the process that resumes it. It may block on the store."""

    def load_version(self, run_id: str, protocol_hash: str) -> CompiledProtocol | None:
        """The version that a run started under, if it is known. It may block on the store."""
        return None

    def report_cannot_pause(self, what: str) -> None:
        """`what` may need a person, in an invocation that cannot pause."""
        raise ProtocolError(NO_CHECKPOINTER.format(what=what))


def unmatched_names(
    protocol: CompiledProtocol,
    tools: Collection[str],
    nodes: Collection[str],
    retrievers: Collection[str],
    where: str,
) -> Iterator[str]:
    """A warning for each name in a protocol that is none of these."""
    config = protocol.config
    referenced = protocol.prerequisites | {rule.after for rule in config.rules}
    sections: list[tuple[str, Collection[str], Collection[str]]] = [
        ("tools", config.tools, tools),
        ("budget.allocations.tool", config.budget.allocations.tool, {*tools, *retrievers}),
        ("nodes", config.nodes, nodes),
        ("after", sorted(referenced - {*config.tools, *config.nodes}), {*tools, *nodes}),
        ("grounded", sorted(protocol.grounding_sources - {*BUILT_IN_SOURCES, *config.tools}), tools),
    ]
    for section, patterns, names in sections:
        for pattern in patterns:
            if pattern != "*" and not any(name == pattern or fnmatchcase(name, pattern) for name in names):
                near = get_close_matches(pattern, list(names), 1)
                hint = f"Did you mean {near[0]!r}?" if near else _ONLY_IN_OWN_CODE
                yield f"{section}: {pattern!r} matches nothing in {where}. {hint}"
