"""Checks a tool's result against what the same run has already seen of the same record."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from governor.attribution.baseline import FEW_RUNS, MIN_RUNS
from governor.attribution.columns import Column, are_similar, child_path, is_id_path
from governor.attribution.inclusions import value_set
from governor.attribution.invariants import InvariantCheck
from governor.records import Step

MAX_RECORDS = 128
MAX_VERSIONS = 8
_Identity = frozenset[tuple[str, str]]
_Request = dict[str, set[Any]]
"""The values that a call gave, by the name of their field."""


class RecordVersion(NamedTuple):
    step: str
    call: tuple[str, str]
    """The tool's name and the hash of its arguments."""
    hashes: dict[str, int]
    """By field."""


@dataclass(slots=True)
class RecordHistory:
    keys: set[str]
    """The names of its fields, at any depth."""
    versions: list[RecordVersion] = field(default_factory=list)
    pending: tuple[str, _Request] | None = None
    """A call that named the record and some of its fields, but did not return it."""


class RunRecords:
    """The records that a run's tools have returned, by their ids. They are kept in memory, as hashes."""

    def __init__(self) -> None:
        self._histories: dict[_Identity, RecordHistory] = {}

    def check(
        self, step: Step, arguments: list[Column], result: list[Column], check: InvariantCheck, *, keep: bool
    ) -> None:
        """With `keep`, later results are compared with this one, unless it breaks an invariant."""
        request = _values_by_key(arguments)
        if (found := _find_record(result, request)) is None:
            self._note_request(step, request)
            return
        record, identity = found
        data = record.records[0]
        hashes = {key: hash(orjson.dumps(data[key], option=orjson.OPT_SORT_KEYS)) for key in record.fields}
        version = RecordVersion(step.id, (step.name, step.input_hash), hashes)
        history = self._histories.get(identity)
        if history is not None and are_similar(hashes, history.versions[-1].hashes):
            asked = {key: values for key, values in request.items() if key not in dict(identity)}
            _check_change(history, version, asked, _values_by_key(result), check)
            _check_kept(history.versions[-1], version, record, {each.key for each in arguments}, check)
        else:
            history = RecordHistory({column.key for column in result})
        if keep and not check.deviations:
            history.versions, history.pending = [*history.versions[1 - MAX_VERSIONS :], version], None
            self._histories[identity] = history
            if len(self._histories) > MAX_RECORDS:
                del self._histories[next(iter(self._histories))]

    def _note_request(self, step: Step, request: _Request) -> None:
        named = {str(value) for values in request.values() for value in values}
        for identity, history in self._histories.items():
            if any(value in named for _, value in identity):
                asked = {
                    key: request[key] for key in history.keys.intersection(request) - dict(identity).keys()
                }
                history.pending = (step.id, asked) if asked else history.pending


def _find_record(result: list[Column], request: _Request) -> tuple[Column, _Identity] | None:
    """The outermost single object that has an id or, failing that, a field which it was looked up by."""
    for column in result:
        if column.records and not column.in_rows:
            data = column.records[0]
            scalars = {
                key: str(data[key]).casefold() for key in column.fields if type(data[key]) in (str, int)
            }
            keys = [key for key in scalars if key.lower() == "id"] or list(filter(is_id_path, scalars))
            keys = keys or [key for key in request if scalars.get(key) in request[key]][:1]
            if keys and len(column.fields) >= len(keys) + 2:
                return column, frozenset((key, scalars[key]) for key in keys)
    return None


def _values_by_key(columns: list[Column]) -> _Request:
    found: _Request = {}
    for column in columns:
        if column.complete and (values := value_set(column)):
            found.setdefault(column.key, set()).update(values)
    return found


def _check_change(
    history: RecordHistory, version: RecordVersion, asked: _Request, given: _Request, check: InvariantCheck
) -> None:
    """For a write that changed nothing, and a read that shows the record as it was before a write."""

    def is_applied(request: _Request) -> bool:
        return all(values <= given[key] for key, values in request.items() if key in given)

    first, latest = history.versions[0], history.versions[-1]
    same = next((each for each in reversed(history.versions) if each.hashes == version.hashes), None)
    if asked.keys() & given.keys():
        name, needed, held = "applies", 0, same is None or is_applied(asked)
        seen, usual = f"the same record as in {same and same.step}, without the change asked for", "changed"
    elif version.call == first.call and latest.hashes != first.hashes and latest.call != first.call:
        name, needed, held = "current", 0, same is not first and version.hashes != first.hashes
        seen, usual = f"the record as it was before {latest.step} changed it", "up to date"
    elif history.pending is not None:
        name, needed, held = "reflects", 1, same is None or is_applied(history.pending[1])
        seen, usual = f"the record without the change that {history.pending[0]} asked for", "up to date"
    elif version.call != latest.call:
        name, needed, held = "changes", FEW_RUNS - 1, same is None
        seen, usual = f"the same record as in {same and same.step}", "changed"
    else:
        return
    if check.record(name, held) and (support := check.own(name)).by_design(needed):
        check.report("stale", 0.85, "", seen, usual, support)


def _check_kept(
    earlier: RecordVersion, version: RecordVersion, record: Column, named: set[str], check: InvariantCheck
) -> None:
    """For fields that this tool always returned as the run last saw them."""
    for key, name in record.fields.items():
        if key in earlier.hashes and key not in named:
            path = child_path(record.path, name)
            broken = check.record(f"kept {path}", version.hashes[key] == earlier.hashes[key])
            if broken and (support := check.own(f"kept {path}")).beyond_chance(MIN_RUNS // 2):
                seen = f"differs from the same record in {earlier.step}"
                check.report("conflict", 0.6, path, seen, "the same", support)
