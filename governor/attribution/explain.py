"""The whole answer to `why`: the diagnosis weighed by feedback, a comparison with a good run, and an opinion."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from governor.attribution.comparison.suspects import add_comparison
from governor.attribution.diagnosis import diagnose, find_step
from governor.attribution.evidence import EvidenceKind
from governor.attribution.feedback import EvidenceHistory, describe_history, evidence_weights
from governor.attribution.llm_judge import add_opinion
from governor.protocol import Protocol
from governor.records import Diagnosis, RunReport

MAX_LISTED = 3


def explain(
    report: RunReport,
    step: str | None = None,
    *,
    history: Mapping[EvidenceKind, EvidenceHistory],
    good: RunReport | None = None,
    protocol: Protocol | None = None,
    judge: Any = None,
) -> Diagnosis:
    """Diagnose `report` upstream of `step`.

    `history` weighs its evidence. `protocol` says which tools only read, in place of what the runs recorded.
    """
    target = None if step is None else find_step(report, step)
    diagnosis = diagnose(report, step, evidence_weights(history))
    notes = (*islice(describe_history(history), MAX_LISTED), *diagnosis.notes)
    diagnosis = diagnosis.model_copy(update={"notes": notes})
    if good is not None:
        diagnosis = add_comparison(diagnosis, report, good, target, protocol)
    return diagnosis if judge is None else add_opinion(diagnosis, report, target, judge)
