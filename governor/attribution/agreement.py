"""Checks a tool's result against what the same run has already seen of the same record."""

import zlib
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
    may_have_changed: bool = False
    """A call has named the record since its last version, and did not return it."""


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
            _check_change(history, version, asked, result, check)
            if not history.may_have_changed:
                _check_kept(history.versions[-1], version, record, arguments, check)
        else:
            history = RecordHistory({column.key for column in result})
        if keep and not check.deviations:
            history.versions, history.pending = [*history.versions[1 - MAX_VERSIONS :], version], None
            history.may_have_changed = False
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
                history.may_have_changed = True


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
    history: RecordHistory,
    version: RecordVersion,
    asked: _Request,
    result: list[Column],
    check: InvariantCheck,
) -> None:
    """For a write that changed nothing, and a read that shows the record as it was before a write."""
    given, first, latest = _values_by_key(result), history.versions[0], history.versions[-1]
    same = next((each for each in reversed(history.versions) if each.hashes == version.hashes), None)
    unchanged = f"the same record as in {same and same.step}"

    def shows(request: _Request) -> bool:
        return same is None or all(values <= given[key] for key, values in request.items() if key in given)

    def expect(name: str, needed: int, held: bool, seen: str, usual: str) -> None:
        if check.record(name, held) and (support := check.own(name)).by_design(needed):
            check.report("stale", 0.85, "", seen, usual, support)

    if asked.keys() & given.keys():
        expect("applies", 0, shows(asked), f"{unchanged}, without the change asked for", "changed")
        # Setting a field to its own value changes nothing. A call that only selects rows must change something.
        if version.call != latest.call and all(each.in_rows for each in result if each.key in asked):
            expect("changes", FEW_RUNS - 1, same is None, unchanged, "changed")
    elif version.call == first.call and latest.hashes != first.hashes and latest.call != first.call:
        seen = f"the record as it was before {latest.step} changed it"
        expect("current", 0, version.hashes != first.hashes, seen, "up to date")
    elif history.pending is not None:
        seen = f"the record without the change that {history.pending[0]} asked for"
        expect("reflects", 1, shows(history.pending[1]), seen, "up to date")
    elif version.call != latest.call:
        expect("changes", FEW_RUNS - 1, same is None, unchanged, "changed")


def _check_kept(
    earlier: RecordVersion,
    version: RecordVersion,
    record: Column,
    arguments: list[Column],
    check: InvariantCheck,
) -> None:
    """For fields that this tool, given these arguments' names, always returned as the run last saw them."""
    named = {each.key for each in arguments}
    signature = zlib.crc32(",".join(arguments[0].fields.values()).encode())
    for key, name in record.fields.items():
        if key in earlier.hashes and key not in named:
            path = child_path(record.path, name)
            invariant = f"kept {signature:08x} {path}"
            broken = check.record(invariant, version.hashes[key] == earlier.hashes[key])
            if broken and (support := check.own(invariant)).beyond_chance(MIN_RUNS // 2):
                seen = f"differs from the same record in {earlier.step}"
                check.report("conflict", 0.6, path, seen, "the same", support)
