"""The variables that a condition can read. Each is computed only if it is read."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

from governor.contracts.arguments import value_at
from governor.contracts.expected_types import expected_types
from governor.engine import taint
from governor.engine.attempt import Attempt
from governor.records import Amounts, Failure
from governor.util.serialization import maybe_parse_json, to_jsonable

_PRESENCE_TEST = re.compile(r"""\bhas\s*\([^()]*?(\w+)\s*\)|["']([^"']+)["']\s+in\b""")


class ConditionContext(Mapping[str, Any]):
    def __init__(self, attempt: Attempt, source: str, failure: Failure | None = None) -> None:
        self.attempt, self.source, self.failure = attempt, source, failure

    def __getitem__(self, name: str) -> Any:
        if name == "failure":
            return self.failure.model_dump(mode="json") if self.failure else None
        if name == "result":
            return result_data(self.attempt, expected_types(self.source, name))
        return _args(self.attempt, self.source) if name == "args" else _VARIABLES[name](self.attempt)

    def __iter__(self) -> Iterator[str]:
        return iter((*_VARIABLES, "args", "failure", "result"))

    def __len__(self) -> int:
        return len(_VARIABLES) + 3


def result_data(attempt: Attempt, types: Collection[str]) -> Any:
    """For conditions that expect one of these JSON types."""
    return as_data(attempt.value(types))


def as_data(value: Any) -> Any:
    return to_jsonable(maybe_parse_json(value))


def _args(attempt: Attempt, source: str) -> Any:
    if (arguments := attempt.call.arguments) is None:
        return to_jsonable(attempt.call.args)
    # `has(args.cc)` asks whether there is a value, and a default of null is none.
    view, tested = arguments.view, {"".join(name) for name in _PRESENCE_TEST.findall(source)}
    unset = {
        path
        for path in view.defaulted
        if not tested.isdisjoint((path[-1], *view.aliases_of(path))) and value_at(view.data, path) is None
    }
    names = {*re.findall(r"\w+", source), *re.split("[\"']", source)}
    return _with_numbers(selected := view.select(names, unset), to_jsonable(selected))


def _with_numbers(value: Any, data: Any) -> Any:
    """`data` is `value` as JSON, which has a `Decimal` as text."""
    if isinstance(value, dict) and isinstance(data, dict):
        return {key: _with_numbers(value.get(key), item) for key, item in data.items()}
    if isinstance(value, list) and isinstance(data, list):
        return list(map(_with_numbers, value, data))
    return float(value) if isinstance(value, Decimal) and value.is_finite() else data


def _call_counts(attempt: Attempt) -> dict[str, int]:
    run, config = attempt.run, attempt.run.protocol.config
    with run.lock:
        made = {key.removeprefix("calls "): n for key, n in run.counters.items() if key.startswith("calls ")}
    names = (*config.tools, *config.nodes, *run.protocol.counted_names, attempt.call.name)
    return dict.fromkeys(names, 0) | made


def _spent(attempt: Attempt) -> dict[str, Any]:
    def numbers(amounts: Amounts) -> dict[str, float]:
        return {"usd": float(amounts.usd), "tokens": amounts.tokens, "credits": float(amounts.credits)}

    spent = attempt.run.ledger.spent()
    return {**numbers(spent), "pools": {name: numbers(pool) for name, pool in spent.pools.items()}}


_VARIABLES: dict[str, Callable[[Attempt], Any]] = {
    "text": Attempt.text,
    "results": lambda attempt: dict(attempt.invocation.thread.results),
    "calls": _call_counts,
    "spent": _spent,
    "labels": lambda attempt: attempt.run.labels,
    "vars": lambda attempt: dict(attempt.invocation.thread.variables),
    "state": lambda attempt: attempt.run.state,
    "tainted": taint.is_tainted,
}
