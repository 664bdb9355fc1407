"""Tells `execute` which of a plan's fixed values its request gave.

`execute` gets no request, and a plan's own text could claim anything. So the planner says it through the store.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from governor.engine.grounding import Scalar
from governor.engine.invocation import Invocation
from governor.engine.state import TextOrigin
from governor.plan_format.model import Plan
from governor.planning.literals import argument_templates, is_in
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util.text_index import flatten_text, json_leaves

_FORMAT = 1


def save_requested(store: Store, dot: str, plan: Plan, request: str, ttl: float) -> None:
    """Record the positions of the plan's fixed values that the request has, whole or as a part of a longer one."""
    values = list(enumerate(_fixed_values(plan)))
    record = {
        "format": _FORMAT,
        "whole": [at for at, value in values if is_in(value, request, whole=True)],
        "part": [at for at, value in values if is_in(value, request, whole=False)],
    }
    store.put(_space(dot), {"requested": json.dumps(record).encode()}, ttl)


def load_requested(store: Store, dot: str) -> dict[str, Any]:
    return dict(json.loads(store.get(_space(dot), "requested") or b"{}"))


def ground_requested(invocation: Invocation, plan: Plan, record: Mapping[str, Any] | None) -> None:
    if record and record["format"] == _FORMAT:
        values = _fixed_values(plan)
        invocation.add_user_input([values[at] for at in record["whole"]])
        # Only the list form of `grounded` takes a part of a value, and only that takes a message.
        parts = flatten_text([values[at] for at in record["part"]])
        invocation.add_grounding_text(parts, TextOrigin(role="message", tool=None))


def _fixed_values(plan: Plan) -> list[Scalar]:
    return list(json_leaves([template for _, template in argument_templates(plan)], keys=True))


def _space(dot: str) -> str:
    return make_key("planned", hashlib.sha256(dot.encode(errors="replace")).hexdigest())
