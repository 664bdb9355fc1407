"""A contract: the schema or type that a step's input or output must fit."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from governor.contracts.data import Violation
from governor.contracts.json_schema import SchemaCheck, asks_for_string
from governor.contracts.python_types import TypeCheck
from governor.util.messages import shorten

_SHOWN = 5


class Contract:
    """A JSON Schema, or any type that pydantic takes. Raises ProtocolError for anything else."""

    def __init__(self, schema_or_type: Any) -> None:
        if isinstance(schema_or_type, Mapping):
            schema_or_type = dict(schema_or_type)
        is_schema = isinstance(schema_or_type, dict | bool)
        self._check = SchemaCheck(schema_or_type) if is_schema else TypeCheck(schema_or_type)

    def violation(self, value: object) -> str | None:
        """None if `value` fits. Otherwise where and how it does not, briefly and without quoting it."""
        try:
            faults = list(islice(self._check.faults(value), _SHOWN + 1))
        except Exception as error:  # A type's own validators can raise anything.
            return f"the contract could not be checked: its validator raised {type(error).__name__}"
        if not faults:
            return None
        more = ["and more"] if len(faults) > _SHOWN else []
        return "; ".join([*map(_worded, faults[:_SHOWN]), *more])

    def result_violation(self, value: object) -> str | None:
        """The same for a tool's result, where JSON text is parsed unless the contract asks for a string."""
        if isinstance(value, str) and not self._asks_for_string:
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        return self.violation(value)

    @cached_property
    def _asks_for_string(self) -> bool:
        return asks_for_string(self._check.schema)


def _worded(fault: Violation) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:40]}" for part in fault.location)
    message = shorten(fault.message, 260)
    return f"{shorten(path.removeprefix('.'), 100)}: {message}" if path else message
