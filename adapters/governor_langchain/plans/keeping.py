"""Values as text for a checkpoint, with their types."""

import json
from collections.abc import Iterable
from typing import Any

from governor.engine.calls import NOTHING
from governor.errors import GovernorError
from governor.planning.checkpoints import Entry
from governor.telemetry.content import MAX_BYTES
from governor_langchain.replay import codec


def freeze(value: Any) -> str | None:
    try:
        text = json.dumps(codec.write(value), separators=(",", ":"))
    except (codec.Unwritable, RecursionError, ValueError):
        return None
    return text if len(text) <= MAX_BYTES else None


def thaw(text: str | None) -> Any:
    """`NOTHING` if it was not kept, or this process does not have its class."""
    try:
        return NOTHING if text is None else codec.read(json.loads(text))
    except (GovernorError, KeyError):
        return NOTHING


def outputs_of(finished: Iterable[Entry]) -> dict[str, Any]:
    values = {entry.output: thaw(entry.value) for entry in finished if entry.output}
    return {name: value for name, value in values.items() if value is not NOTHING}
