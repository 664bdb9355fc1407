"""Records whether a run was right, and learns from that which evidence separates wrong runs from right ones."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from governor.attribution.evidence import EvidenceKind, evidence_kinds
from governor.attribution.verdicts import RunVerdict, run_key, store_verdict
from governor.errors import GovernorError
from governor.records import Feedback, RunReport
from governor.stores.base import Store
from governor.telemetry.redaction import Redactor
from governor.util.formatting import pluralize
from governor.util.serialization import fix_surrogates, to_payload

MAX_RUNS = 500
"""Of each outcome, so that many right runs do not push out the few wrong ones."""
RETENTION_SECONDS = 366 * 86_400
"""Whoever gives feedback may not know the task's `retention`. These records are bounded, and hold only hashes."""


class MarkedRun(NamedTuple):
    at: float
    ok: bool
    kinds: frozenset[str]
    """The hashes of the kinds of evidence that it showed."""


class EvidenceHistory(NamedTuple):
    """How many of the runs that were marked wrong, and right, showed one kind of evidence."""

    in_wrong: int
    wrong: int
    in_right: int
    right: int

    @property
    def weight(self) -> float:
        """Towards 2 if only wrong runs show it, towards 0 if right runs do, and 1 with no feedback on it."""
        wrong_rate, right_rate = self.in_wrong / (self.wrong + 1), self.in_right / (self.right + 1)
        return (1 + max(0.0, wrong_rate - right_rate)) * (1 - right_rate)


def parse_feedback(ok: object, note: object, redactor: Redactor, now: float) -> Feedback:
    """What a caller gave, with the note redacted. Raises `GovernorError` if either has the wrong type."""
    if not isinstance(ok, bool):
        raise GovernorError(f"ok must be True or False, not a {type(ok).__name__}.")
    if not isinstance(note, str | None):
        raise GovernorError(f"note must be text, not a {type(note).__name__}.")
    text = redactor.redact_text(fix_surrogates(note)) if note else None
    return Feedback(ok=ok, note=text, at=datetime.fromtimestamp(now, UTC))


def record_feedback(store: Store, report: RunReport, feedback: Feedback) -> RunVerdict:
    """Replace a run's feedback, and return its verdict for the baselines. Raises `GovernorError`."""
    if not store.set_feedback(report.id, feedback):
        raise GovernorError(f"The run {report.id} has expired, so the feedback was not recorded.")
    verdict = store_verdict(store, report.task, report.id, ok=feedback.ok, retention=RETENTION_SECONDS)
    marked = MarkedRun(verdict.at, feedback.ok, frozenset(map(_hash, evidence_kinds(report))))
    alike = sorted((each.at, key) for key, each in _other_runs(store, report).items() if each.ok == marked.ok)
    changes: dict[str, bytes | None] = {key: None for _, key in alike[: 1 - MAX_RUNS]}
    changes[run_key(report.id)] = _adapter().dump_json(marked)
    store.put(_space(report.task), changes, RETENTION_SECONDS)
    return verdict


def evidence_history(store: Store, report: RunReport) -> dict[EvidenceKind, EvidenceHistory]:
    """For each kind of evidence in a run, how often the task's other marked runs showed it, if any did."""
    marked = _other_runs(store, report).values()
    wrong, right = ([each.kinds for each in marked if each.ok is ok] for ok in (False, True))
    history = {}
    for kind in sorted(evidence_kinds(report)) if marked else ():
        key = _hash(kind)
        in_wrong, in_right = (sum(key in kinds for kinds in runs) for runs in (wrong, right))
        if in_wrong or in_right:
            history[kind] = EvidenceHistory(in_wrong, len(wrong), in_right, len(right))
    return history


def evidence_weights(history: Mapping[EvidenceKind, EvidenceHistory]) -> dict[EvidenceKind, float]:
    """The `weights` for `diagnose`."""
    return {kind: seen.weight for kind, seen in history.items()}


def describe_history(history: Mapping[EvidenceKind, EvidenceHistory]) -> Iterator[str]:
    """A note for each kind of evidence, the one that counts most first."""
    for kind, seen in sorted(history.items(), key=lambda item: -item[1].weight):
        where = f"{kind.name} ({kind.path})" if kind.path else kind.name
        yield (
            f"By your feedback, `{kind.check}` at {where} was seen in {seen.in_wrong} of "
            f"{pluralize(seen.wrong, 'wrong run')} and {seen.in_right} of {pluralize(seen.right, 'right run')}."
        )


def _other_runs(store: Store, report: RunReport) -> dict[str, MarkedRun]:
    runs = {}
    for key, value in store.get_all(_space(report.task)).items():
        with suppress(ValidationError):  # A damaged record costs one sample, and no diagnosis.
            runs[key] = _adapter().validate_json(value)
    runs.pop(run_key(report.id), None)
    return runs


def _hash(kind: EvidenceKind) -> str:
    return to_payload(list(kind)).hash[-12:]


def _space(task: str) -> str:
    return f"marked evidence 1 {task}"


@functools.cache
def _adapter() -> TypeAdapter[MarkedRun]:
    return TypeAdapter(MarkedRun)
