"""Warnings about data-flow rules that cannot work as they are written."""

from collections.abc import Mapping

from governor.contracts.conditions import ACTION_VARIABLES, Condition
from governor.protocol.base import is_glob
from governor.protocol.diagnostics import Findings
from governor.protocol.model import Protocol
from governor.protocol.scalars import BUILT_IN_SOURCES
from governor.protocol.validation import entries
from governor.util.error_text import nearest, quoted


def data_flow_warnings(protocol: Protocol) -> Findings:
    yield from _unknown_sources(protocol)
    if not any(entry.untrusted for *_, entry in entries(protocol)):
        yield from _never_tainted(protocol)


def _unknown_sources(protocol: Protocol) -> Findings:
    known = [*BUILT_IN_SOURCES, *(name for name in protocol.tools if not is_glob(name))]
    for path, _, entry in entries(protocol):
        rule = entry.constraints.grounded
        for argument, sources in rule.items() if isinstance(rule, Mapping) else ():
            for source in sources:
                if source not in known and not protocol.lists("tool", source):
                    near = nearest(source, known)
                    hint = f"Did you mean `{near}`?" if near else "If it is a tool, list it under `tools`."
                    message = f"{quoted(source)} is not `user`, `prompt` or a tool of this protocol. {hint}"
                    yield (*path, "constraints", "grounded", argument), message


def _never_tainted(protocol: Protocol) -> Findings:
    for path, _, entry in entries(protocol):
        for key in ("requires", "ensures", "approval"):
            source = getattr(entry.constraints, key)
            if source is not None and "tainted" in Condition(source, ACTION_VARIABLES).names:
                message = (
                    "`tainted` is never true. Add `untrusted: true` to the tools that read from outside."
                )
                yield (*path, "constraints", key), message
