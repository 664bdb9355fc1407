"""The limits that an agent may ask to change, and the keys that name them."""

import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

from governor.errors import ProtocolError
from governor.protocol import Protocol, load
from governor.protocol.base import is_glob
from governor.protocol.diagnostics import KeyPath
from governor.protocol.model import Constraints, RateLimit
from governor.util.error_text import nearest, quoted, shorten

Key = tuple[str, ...]
"""A path in the protocol. A shared cap is named by its `per` and `window`, since its list index can change."""
LimitValue = bool | int | float | str | list[str]

_RUN_LIMITS = (
    "execution.max_steps",
    "execution.max_refusals",
    "execution.timeout_seconds",
    "budget.total",
    "budget.max_tokens",
    "budget.credits.total",
    "budget.allocations.llm.total",
    "budget.allocations.llm.max_per_call",
    "budget.allocations.llm.max_calls",
    "budget.allocations.llm.max_output_tokens",
    "planning.max_steps",
    "planning.max_repairs",
)
_SHARED, _POOLS = ("budget", "shared"), ("budget", "allocations", "tool")
_MAX_LISTED = 30


def resolve_key(written: str, protocol: Protocol, tools: Collection[str]) -> Key:
    """Resolve what a model wrote to a key. Short forms such as `search.max_calls` work, as refusals use them."""
    keys, name = list(_amendable_keys(protocol, tools)), written.strip()
    full_names = {".".join(key): key for key in keys}
    if key := full_names.get(name) or _short_names(keys).get(name):
        return key
    set_limits = [text for text, key in full_names.items() if _is_set(protocol, key)]
    # Small models name only the tool.
    named = [text for text in set_limits if full_names[text][1:3] == (name, "constraints")]
    if len(named) == 1:
        return full_names[named[0]]
    partial_matches = [text for text in set_limits if name in text]
    closest = partial_matches[0] if partial_matches else nearest(written, set_limits or full_names)
    set_limits.sort(key=lambda text: text != closest)
    listed = [f"{text} = {format_limit(protocol, full_names[text])}" for text in set_limits]
    raise ProtocolError(
        f"{quoted(written)} is not a limit that you can ask about. "
        + (f"Did you mean `{closest}`? " if closest else "")
        + "A tool's limit is written tools.TOOL.constraints.LIMIT. "
        + f"The limits now set: {'; '.join(shorten(each, 200) for each in listed[:_MAX_LISTED]) or 'none'}."
    )


def _amendable_keys(protocol: Protocol, tools: Collection[str]) -> Iterator[Key]:
    yield from (tuple(key.split(".")) for key in _RUN_LIMITS)
    for cap in protocol.budget.shared:
        for unit in ("total", "max_tokens", "credits"):
            if isinstance(getattr(cap, unit), Decimal | int):
                yield (*_SHARED, cap.per, cap.window or "none", unit)
    names = [*protocol.tools, *sorted(name for name in tools if not is_glob(name))]
    yield from ((*_POOLS, name, "total") for name in (*protocol.budget.allocations.tool, *names))
    for section, entries in (("nodes", protocol.nodes), ("tools", names)):
        for name in entries:
            yield from ((section, name, "constraints", limit) for limit in Constraints.model_fields)


def _short_names(keys: list[Key]) -> dict[str, Key]:
    found = {}
    for key in keys:
        if key[0] in ("tools", "nodes"):
            section, name, _, limit = key
            for end in {limit, re.sub("_per_task$", "", limit)}:
                for start in (f"{section}.{name}", name):
                    found[f"{start}.{end}"] = found[f"{start}.constraints.{end}"] = key
    return found


def protocol_path(protocol: Protocol, key: Key) -> KeyPath:
    """The key as a path. Of several matching shared caps, it is that of the lowest."""
    if key[:2] != _SHARED:
        return key
    per, window, unit = key[2:]
    limits = {
        index: limit
        for index, cap in enumerate(protocol.budget.shared)
        if (cap.per, cap.window or "none") == (per, window)
        and isinstance(limit := getattr(cap, unit), Decimal | int)
    }
    if not limits:
        raise ProtocolError(f"The protocol no longer has the shared cap {quoted('.'.join(key))}.")
    return (*_SHARED, min(limits, key=limits.__getitem__), unit)


def _effective_value(protocol: Protocol, key: Key) -> Any:
    """The value that applies, including one set by a glob."""
    if key[0] in ("tools", "nodes"):
        return getattr(protocol.entry("tool" if key[0] == "tools" else "node", key[1]).constraints, key[-1])
    if key[:3] == _POOLS:
        return protocol.tool_pool(key[3]).total
    value: Any = protocol
    for part in protocol_path(protocol, key):
        value = value[part] if isinstance(part, int) else getattr(value, part, None)
    return value


def _is_set(protocol: Protocol, key: Key) -> bool:
    return key[:2] == _SHARED or bool(_effective_value(protocol, key) != _effective_value(Protocol(), key))


def format_limit(protocol: Protocol, key: Key) -> str:
    """The limit's value as text."""
    match value := _effective_value(protocol, key):
        case None:
            return "not set"
        case RateLimit():
            return f"{value.calls} per {value.period:.15g} seconds"
        case tuple():
            return f"[{', '.join(value)}]"
        case dict():
            return "{" + ", ".join(f"{name}: [{', '.join(each)}]" for name, each in value.items()) + "}"
        case float():
            return f"{value:.15g}"
    return str(value)


def with_value(protocol: Protocol, key: Key, value: LimitValue) -> Protocol:
    """A copy of the protocol with one value changed. Raises `ProtocolError` if that is invalid."""
    at: Any
    data = at = protocol.model_dump(mode="json", by_alias=True, exclude_unset=True)
    *above, last = protocol_path(protocol, key)
    for part in above:
        if not isinstance(part, int) and at.get(part) is None:
            at[part] = {}
        at = at[part]
    at[last] = value
    try:
        return load(data)
    except ProtocolError as error:
        raise ProtocolError(re.sub("(?m)^protocol: ", "", str(error))) from None
