"""Walks upstream to the first step that failed and was not recovered."""

from governor.records import Diagnosis, RunReport


def diagnose(report: RunReport, step: str | None) -> Diagnosis:
    raise NotImplementedError
