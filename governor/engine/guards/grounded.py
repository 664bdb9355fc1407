"""The guard for `grounded`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from governor.engine import grounding, taint
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard
from governor.failures.fault import Fault
from governor.records import SOURCE_MARK
from governor.util.serialization import to_jsonable
from governor.util.text_index import json_leaves

_SOURCE_NAMES = {"user": "the user", "prompt": "the system prompt"}


class GroundedArguments(Guard):
    id, setting = "Grounded", "{entry}.constraints.grounded"

    async def admit(self, attempt: Attempt) -> None:
        rule = self.constraints.grounded
        names = {name for path in rule for name in path.split(".")}
        args = to_jsonable(attempt.call.supplied_args(names)) or {}
        for path in rule:
            if path.split(".")[0] not in args:
                self._warn_if_unknown(attempt, path.split(".")[0])
            sources = rule[path] if isinstance(rule, Mapping) else None
            for value in _values_at(args, path):
                if value != "" and not grounding.is_grounded(attempt, value, sources):
                    raise self._refusal(attempt, path, value, sources)

    def _refusal(
        self, attempt: Attempt, path: str, value: grounding.Scalar, sources: Sequence[str] | None
    ) -> Fault:
        problem, advice = f"The argument {path} of {self.name} is not grounded", "Look it up or ask for it"
        if sources is None:
            reason = "its value is in no message from the user and no earlier result"
            return self.invalid_call(f"{problem}: {reason}. {advice}; do not make it up")
        allowed = " or ".join(_SOURCE_NAMES.get(each, each) for each in sources)
        problem += f": its value must come from {allowed}"
        if (origin := grounding.find_result(attempt, value)) is None:
            return self.invalid_call(f"{problem}. {advice}; do not make it up")
        run, step = origin.get("run", ""), origin.get("step")
        if run == attempt.run.id:
            attempt.marks.append(f"{SOURCE_MARK}{step}")
        source = taint.describe_step(attempt, origin.get("tool"), run, step)
        return self.invalid_call(f"{problem}, but it came from {source}. {advice}")

    def _warn_if_unknown(self, attempt: Attempt, argument: str) -> None:
        """An optional argument may be left out. A misspelt one would turn the rule off."""
        definition = attempt.call.definition
        known = definition().get("parameters", {}).get("properties") if definition else None
        if known is not None and argument not in known:
            others = f"only {', '.join(known)}" if known else "nor any other"
            attempt.run.engine.warn_once(
                f"`grounded` checks nothing for {self.name}: it has no argument {argument!r}, {others}."
            )


def _values_at(args: Any, path: str) -> Iterator[grounding.Scalar]:
    values = [args]
    for key in path.split("."):
        items = (item for value in values for item in (value if isinstance(value, list) else [value]))
        values = [item.get(key) for item in items if isinstance(item, dict)]
    return json_leaves(values)
