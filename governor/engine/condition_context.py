"""What a condition can see. Each value is worked out only if the condition reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING
from governor.util.serialization import maybe_parse_json, to_jsonable

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.records import Failure


class Facts(Mapping[str, Any]):
    def __init__(self, attempt: Attempt, failure: Failure | None = None) -> None:
        self.attempt, self.failure = attempt, failure

    def __getitem__(self, name: str) -> Any:
        return _READERS[name](self)

    def __iter__(self) -> Iterator[str]:
        return iter(_READERS)

    def __len__(self) -> int:
        return len(_READERS)


def result_data(attempt: Attempt) -> Any:
    return (
        None
        if attempt.result is NOTHING
        else to_jsonable(maybe_parse_json(attempt.call.value(attempt.result)))
    )


def _calls(facts: Facts) -> dict[str, int]:
    attempt = facts.attempt
    protocol = attempt.rulebook.protocol
    with attempt.run.lock:
        made = {key[6:]: count for key, count in attempt.run.tally.items() if key.startswith("calls ")}
    return (
        dict.fromkeys((*protocol.tools, *protocol.nodes, *attempt.rulebook.counted, attempt.call.name), 0)
        | made
    )


def _spent(facts: Facts) -> dict[str, Any]:
    spent = facts.attempt.run.ledger.spent()

    def numbers(amounts: Any) -> dict[str, float]:
        return {"usd": float(amounts.usd), "tokens": amounts.tokens, "credits": float(amounts.credits)}

    return {**numbers(spent), "pools": {name: numbers(pool) for name, pool in spent.pools.items()}}


_READERS: dict[str, Callable[[Facts], Any]] = {
    "args": lambda facts: to_jsonable(facts.attempt.call.args),
    "result": lambda facts: result_data(facts.attempt),
    "text": lambda facts: (
        "" if facts.attempt.result is NOTHING else facts.attempt.call.text(facts.attempt.result)
    ),
    "results": lambda facts: dict(facts.attempt.invocation.thread.all("result")),
    "calls": _calls,
    "spent": _spent,
    "labels": lambda facts: facts.attempt.run.labels,
    "vars": lambda facts: dict(facts.attempt.invocation.thread.all("var")),
    "state": lambda facts: facts.attempt.run.state,
    "failure": lambda facts: facts.failure.model_dump(mode="json") if facts.failure else None,
}
