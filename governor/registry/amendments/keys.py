"""The limits that an agent may ask to have changed, and the keys by which it names them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from functools import reduce
from typing import Any

from governor.errors import ProtocolError
from governor.protocol import Protocol, load
from governor.protocol.base import is_glob
from governor.protocol.diagnostics import KeyPath
from governor.protocol.model import Constraints, RateLimit
from governor.util.messages import nearest, quoted, shorten

Key = tuple[str, ...]
"""A path in the protocol, but a shared cap goes by its `per` and `window`, since its place in the list can change."""
Value = bool | int | float | str | list[str]

_OF_A_RUN = (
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
_LISTED = 30


def key_for(written: str, protocol: Protocol, tools: Collection[str]) -> Key:
    """A refusal names a tool and a limit but no path, so `search.max_calls` is taken too."""
    keys = list(_keys(protocol, tools))
    whole = {".".join(key): key for key in keys}
    for spelled in (whole, _shortened(keys)):
        if (key := spelled.get(written.strip())) is not None:
            return key
    in_force = [text for text, key in whole.items() if _is_set(protocol, key)]
    # Small models give just the tool.
    if len(named := [text for text in in_force if whole[text][1:3] == (written.strip(), "constraints")]) == 1:
        return whole[named[0]]
    ends = [text for text in in_force if written.strip() in text]
    meant = ends[0] if ends else nearest(written, in_force or whole)
    listed = [
        f"{text} = {shown(protocol, whole[text])}"
        for text in sorted(in_force, key=lambda text: text != meant)
    ]
    raise ProtocolError(
        f"{quoted(written)} is not a limit that you can ask about. "
        + (f"Did you mean `{meant}`? " if meant else "")
        + "A tool's limit is written tools.TOOL.constraints.LIMIT. "
        + f"The limits now set: {'; '.join(shorten(each, 200) for each in listed[:_LISTED]) or 'none'}."
    )


def _keys(protocol: Protocol, tools: Collection[str]) -> Iterator[Key]:
    yield from (tuple(key.split(".")) for key in _OF_A_RUN)
    for cap in protocol.budget.shared:
        for unit in ("total", "max_tokens", "credits"):
            if getattr(cap, unit) is not None:
                yield (*_SHARED, cap.per, cap.window or "none", unit)
    names = [*protocol.tools, *sorted(name for name in tools if not is_glob(name))]
    yield from ((*_POOLS, name, "total") for name in (*protocol.budget.allocations.tool, *names))
    for section, entries in (("nodes", protocol.nodes), ("tools", names)):
        for name in entries:
            yield from ((section, name, "constraints", limit) for limit in Constraints.model_fields)


def _shortened(keys: list[Key]) -> dict[str, Key]:
    found = {}
    for key in keys:
        if key[0] in ("tools", "nodes"):
            section, name, _, limit = key
            for end in {limit, re.sub("_per_task$", "", limit)}:
                for start in (f"{section}.{name}", name):
                    found[f"{start}.{end}"] = found[f"{start}.constraints.{end}"] = key
    return found


def path_of(protocol: Protocol, key: Key) -> KeyPath:
    if key[:2] != _SHARED:
        return key
    per, window, unit = key[2:]
    limits = {
        place: limit
        for place, cap in enumerate(protocol.budget.shared)
        if (cap.per, cap.window or "none") == (per, window) and (limit := getattr(cap, unit)) is not None
    }
    if not limits:
        raise ProtocolError(f"The protocol no longer has the shared cap {quoted('.'.join(key))}.")
    return (*_SHARED, min(limits, key=limits.__getitem__), unit)


def _value(protocol: Protocol, key: Key) -> Any:
    """As it binds, globs included."""
    if key[0] in ("tools", "nodes"):
        return getattr(protocol.entry("tool" if key[0] == "tools" else "node", key[1]).constraints, key[-1])
    if key[:3] == _POOLS:
        return protocol.tool_pool(key[3]).total

    def step(at: Any, part: str | int) -> Any:
        return at[part] if isinstance(part, int) else getattr(at, part, None)

    return reduce(step, path_of(protocol, key), protocol)


def _is_set(protocol: Protocol, key: Key) -> bool:
    return key[:2] == _SHARED or bool(_value(protocol, key) != _value(Protocol(), key))


def shown(protocol: Protocol, key: Key) -> str:
    match value := _value(protocol, key):
        case None:
            return "not set"
        case RateLimit():
            return f"{value.calls} per {value.period:.15g} seconds"
        case tuple():
            return f"[{', '.join(value)}]"
        case float():
            return f"{value:.15g}"
    return str(value)


def changed(protocol: Protocol, key: Key, value: Value) -> Protocol:
    """The protocol with this one value changed. Raises if it would not load."""
    at: Any
    data = at = protocol.model_dump(mode="json", by_alias=True, exclude_unset=True)
    *above, last = path_of(protocol, key)
    for part in above:
        if not isinstance(part, int) and at.get(part) is None:
            at[part] = {}
        at = at[part]
    at[last] = value
    try:
        return load(data)
    except ProtocolError as error:
        raise ProtocolError(re.sub("(?m)^protocol: ", "", str(error))) from None
