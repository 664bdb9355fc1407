"""The whole answer to `why`: the diagnosis, a comparison with a good run, and a judge's opinion."""

from typing import Any

from governor.attribution.comparison.suspects import add_comparison
from governor.attribution.diagnosis import diagnose, find_step
from governor.attribution.llm_judge import add_opinion
from governor.protocol import Protocol
from governor.records import Diagnosis, RunReport


def explain(
    report: RunReport,
    step: str | None = None,
    *,
    good: RunReport | None = None,
    protocol: Protocol | None = None,
    judge: Any = None,
) -> Diagnosis:
    """Diagnose `report` upstream of `step`. `protocol` says which tools only read, if the runs did not record it."""
    target = None if step is None else find_step(report, step)
    diagnosis = diagnose(report, step)
    if good is not None:
        diagnosis = add_comparison(diagnosis, report, good, target, protocol)
    return diagnosis if judge is None else add_opinion(diagnosis, report, target, judge)
