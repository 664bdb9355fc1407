"""Pairs each tool call of a run with the call that corresponds to it in a good run."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from governor.attribution.comparison.arguments import WORDING, hash_arguments, is_whole
from governor.attribution.comparison.writes import ReadOnlyTools, took_effect
from governor.records import ALL_ARGUMENTS, CallPair, Step
from governor.util.serialization import maybe_parse_json

MAX_DISTANCE = 10
"""Calls that are not identical are paired only within this many places, which keeps the work linear."""


class ArgumentDifference(NamedTuple):
    differs: bool
    names: tuple[str, ...] = ()
    reworded: tuple[str, ...] = ()


def align(
    calls: Sequence[Step], good_calls: Sequence[Step], read_only: ReadOnlyTools
) -> tuple[CallPair, ...]:
    """Every call of both runs, once. Their order is ignored, and calls that failed are paired among themselves."""
    good_groups = _group(good_calls)
    partners: dict[str, Step] = {}
    for key, group in _group(calls).items():
        partners |= _pair(group, good_groups.get(key, []))

    paired = {good.id: step_id for step_id, good in partners.items()}
    unpaired_after: dict[str | None, list[CallPair]] = defaultdict(list)
    previous = None
    for good in good_calls:
        previous = paired.get(good.id, previous)
        if good.id not in paired:
            unpaired_after[previous].append(_lone_call(good, "missing", read_only))

    pairs = unpaired_after[None]
    created: set[tuple[str, str]] = set()
    for call in calls:
        if (partner := partners.get(call.id)) is None:
            pairs.append(_lone_call(call, "extra", read_only))
            continue
        is_write, found = read_only.is_write(call), compare_arguments(call, partner)
        names = tuple(name for name in found.names if not _was_created(name, call, partner, created))
        differs = found.differs and bool(names or not found.names)
        pairs.append(
            CallPair(
                tool=call.name,
                step=call.id,
                good_step=partner.id,
                is_write=is_write,
                arguments=names,
                difference="arguments" if is_write and differs else None,
            )
        )
        pairs += unpaired_after[call.id]
        if is_write and call.output_hash != partner.output_hash:
            created.add((call.id, partner.id))
    return tuple(pairs)


def compare_arguments(call: Step, good: Step) -> ArgumentDifference:
    """How two calls of one tool differ. With nothing but `input_hash` to go by, any change is a difference."""
    if call.input_hash == good.input_hash:
        return ArgumentDifference(False)
    ours, theirs = call.argument_hashes, good.argument_hashes
    if ALL_ARGUMENTS not in ours.keys() & theirs.keys():
        ours, theirs = _hashes_from_preview(call), _hashes_from_preview(good)
    if not (ours and theirs):
        return ArgumentDifference(True)
    if call.input is None or good.input is None:
        return ArgumentDifference(ours[ALL_ARGUMENTS] != theirs[ALL_ARGUMENTS])
    both = {
        name: {ours.get(name), theirs.get(name)}
        for name in sorted(ours.keys() | theirs.keys())
        if name != ALL_ARGUMENTS
    }
    reworded = tuple(name for name, hashes in both.items() if WORDING in hashes)
    if ours[ALL_ARGUMENTS] == theirs[ALL_ARGUMENTS]:
        return ArgumentDifference(False, (), reworded)
    names = tuple(name for name, hashes in both.items() if len(hashes) > 1 and name not in reworded)
    # A text that is too short to be taken for wording in one of the calls also changes the hash of all.
    explained = any(both[name] - {WORDING, None} for name in reworded)
    return ArgumentDifference(bool(names) or not explained, names, reworded)


def _hashes_from_preview(call: Step) -> dict[str, str]:
    """For a read, or a step that was stored without hashes."""
    return hash_arguments(maybe_parse_json(call.input), {}) if call.input and is_whole(call.input) else {}


def _group(calls: Sequence[Step]) -> dict[tuple[str, bool], list[Step]]:
    groups: dict[tuple[str, bool], list[Step]] = defaultdict(list)
    for call in calls:
        groups[call.name, took_effect(call)].append(call)
    return groups


def _pair(calls: list[Step], good_calls: list[Step]) -> dict[str, Step]:
    """By step id, the good call for each call: first the equal ones, then the most similar."""
    partners: dict[str, Step] = {}
    for key in (_exact_key, _normalized_key):
        waiting: dict[str, deque[Step]] = defaultdict(deque)
        for good in good_calls:
            waiting[key(good)].append(good)
        partners |= {call.id: equal.popleft() for call in calls if (equal := waiting[key(call)])}
        taken = {good.id for good in partners.values()}
        calls = [call for call in calls if call.id not in partners]
        good_calls = [good for good in good_calls if good.id not in taken]
    for *_, at, good_at in sorted(_candidates(calls, good_calls)):
        if calls[at].id not in partners and good_calls[good_at].id not in taken:
            partners[calls[at].id] = good_calls[good_at]
            taken.add(good_calls[good_at].id)
    return partners


def _exact_key(call: Step) -> str:
    return call.input_hash


def _normalized_key(call: Step) -> str:
    return call.argument_hashes.get(ALL_ARGUMENTS, call.input_hash)


def _candidates(calls: list[Step], good_calls: list[Step]) -> Iterator[tuple[bool, int, int, int, int]]:
    """Possible pairs of indexes, each after its sort key."""
    for at, call in enumerate(calls):
        for good_at in range(max(0, at - MAX_DISTANCE), min(len(good_calls), at + MAX_DISTANCE + 1)):
            found = compare_arguments(call, good_calls[good_at])
            yield found.differs, len(found.names), abs(at - good_at), at, good_at


def _lone_call(call: Step, difference: Literal["missing", "extra"], read_only: ReadOnlyTools) -> CallPair:
    is_write = read_only.is_write(call)
    return CallPair(
        tool=call.name,
        step=call.id if difference == "extra" else None,
        good_step=call.id if difference == "missing" else None,
        is_write=is_write,
        difference=difference if is_write else None,
    )


def _was_created(name: str, call: Step, good: Step, created: set[tuple[str, str]]) -> bool:
    """Whether both runs took the argument from the result of the same write, as with a new order's id."""
    ours, theirs = call.origins.get(name, ()), good.origins.get(name, ())
    return 0 < len(ours) == len(theirs) and created.issuperset(zip(ours, theirs, strict=True))
