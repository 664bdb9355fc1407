"""Which runs were marked right or wrong, as far as the baselines need to know."""

import functools
import hashlib
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from governor.stores.base import Store

MAX_UNMATCHED_VERDICTS = 1_000
"""A verdict can be stored before its run's samples are, so the newest are kept without any."""


class RunVerdict(NamedTuple):
    """Whether a run was right. The latest one counts."""

    at: float
    ok: bool


def run_key(run_id: str) -> str:
    """The hash that stands for a run in the keys of its samples and its verdict."""
    return hashlib.sha256(run_id.encode()).hexdigest()[:16]


def store_verdict(store: Store, task: str, run_id: str, *, ok: bool, retention: float) -> RunVerdict:
    """Take a wrong run out of its task's baselines, or put a right one back. Raises `StoreError`.

    A running process sees it when it next reads the baselines, or at once through its listener's `apply_verdict`.
    """
    verdict = RunVerdict(time.time(), ok)
    store.put(_space(task), {run_key(run_id): _adapter().dump_json(verdict)}, retention)
    return verdict


def load_verdicts(
    store: Store, task: str, sampled: Collection[str], retention: float
) -> dict[str, RunVerdict]:
    """A task's verdicts by run key. Old ones whose runs are not `sampled` are removed from the store."""
    verdicts = {}
    for run, value in store.get_all(_space(task)).items():
        with suppress(ValidationError):
            verdicts[run] = _adapter().validate_json(value)
    if removed := drop_unmatched(verdicts, sampled):
        store.put(_space(task), dict.fromkeys(removed), retention)
    return verdicts


def drop_unmatched(verdicts: dict[str, RunVerdict], sampled: Collection[str]) -> list[str]:
    """Remove the surplus of the verdicts whose runs are not `sampled`, and return their keys."""
    surplus = sorted(verdicts.keys() - sampled, key=verdicts.__getitem__)[:-MAX_UNMATCHED_VERDICTS]
    for run in surplus:
        del verdicts[run]
    return surplus


def _space(task: str) -> str:
    return f"baseline verdicts 1 {task}"


@functools.cache
def _adapter() -> TypeAdapter[RunVerdict]:
    return TypeAdapter(RunVerdict)
