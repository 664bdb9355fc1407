"""The variables that a condition can read. Each is computed only if it is read."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from governor.adapter.calls import NOTHING
from governor.engine.attempt import Attempt
from governor.records import Amounts, Failure
from governor.util.serialization import maybe_parse_json, to_jsonable


class ConditionContext(Mapping[str, Any]):
    def __init__(self, attempt: Attempt, failure: Failure | None = None) -> None:
        self.attempt, self.failure = attempt, failure

    def __getitem__(self, name: str) -> Any:
        if name == "failure":
            return self.failure.model_dump(mode="json") if self.failure else None
        return _VARIABLES[name](self.attempt)

    def __iter__(self) -> Iterator[str]:
        return iter((*_VARIABLES, "failure"))

    def __len__(self) -> int:
        return len(_VARIABLES) + 1


def result_data(attempt: Attempt) -> Any:
    value = None if attempt.result is NOTHING else attempt.call.value(attempt.result)
    return to_jsonable(maybe_parse_json(value))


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
    "args": lambda attempt: to_jsonable(attempt.call.args),
    "result": result_data,
    "text": lambda attempt: "" if attempt.result is NOTHING else attempt.call.text(attempt.result),
    "results": lambda attempt: dict(attempt.invocation.thread.results),
    "calls": _call_counts,
    "spent": _spent,
    "labels": lambda attempt: attempt.run.labels,
    "vars": lambda attempt: dict(attempt.invocation.thread.variables),
    "state": lambda attempt: attempt.run.state,
}
