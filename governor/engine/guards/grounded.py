"""The guard for `grounded`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from governor.adapter.calls import Call
from governor.contracts.contract import property_names
from governor.engine import grounding, taint
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard
from governor.failures.fault import Fault
from governor.records import SOURCE_MARK
from governor.util.serialization import children, to_jsonable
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
            values = list(
                _values_in(values_at(args, path.split(".")), attempt.call, keys=sources is not None)
            )
            value = _first_ungrounded(attempt, values, sources)
            if value is not None and not _is_grounded_as_sent(attempt, path, values, sources):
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
        parsed = attempt.call.arguments
        field = parsed.view.field_path((argument,))[0] if parsed else argument
        if known is not None and argument not in known and field not in known:
            others = f"only {', '.join(known)}" if known else "nor any other"
            attempt.run.engine.warn_once(
                f"`grounded` checks nothing for {self.name}: it has no argument {argument!r}, {others}."
            )


def _first_ungrounded(
    attempt: Attempt, values: list[grounding.Scalar], sources: Sequence[str] | None
) -> grounding.Scalar | None:
    return next(
        (each for each in values if each != "" and not grounding.is_grounded(attempt, each, sources)), None
    )


def _is_grounded_as_sent(
    attempt: Attempt, path: str, values: list[grounding.Scalar], sources: Sequence[str] | None
) -> bool:
    """A validator may have rewritten a value that is grounded. With `sources`, it may only have respelled it."""
    if (arguments := attempt.call.arguments) is None:
        return False
    from governor.contracts.sent_form import SentForm, are_respelled

    form = SentForm(arguments)
    found = values_at(to_jsonable(form.data), arguments.view.field_path(tuple(path.split("."))))
    sent = list(
        _values_in(["" if each is None else each for each in found], attempt.call, keys=sources is not None)
    )
    if not form.stands_for(sent, values) or (sources is not None and not are_respelled(sent, values)):
        return False
    return _first_ungrounded(attempt, sent, sources) is None


def values_at(args: Any, path: Sequence[str | int]) -> list[Any]:
    values = [args]
    for key in path:
        items = (item for value in values for item in (value if isinstance(value, list) else [value]))
        values = [item[key] for item in items if isinstance(item, dict) and key in item]
    return values


def _values_in(data: Any, call: Call, *, keys: bool) -> Iterator[grounding.Scalar]:
    """With `keys`, also the keys that the caller chose, as opposed to the names of fields."""
    yield from json_leaves(data)
    if not (keys and (found := list(_keys_in(data)))):
        return
    if call.definition is None:
        yield from (key for key in found if not key.isidentifier())
        return
    aliases = call.arguments.view.aliases if call.arguments else {}
    fields = {*property_names(call.definition().get("parameters")), *(path[-1] for path in aliases)}
    yield from (key for key in found if key not in fields)


def _keys_in(data: Any) -> Iterator[str]:
    yield from data if isinstance(data, dict) else ()
    for child in children(data):
        yield from _keys_in(child)
