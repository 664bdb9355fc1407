"""Exports a run as one file: an HTML page, a graph diagram or OTLP spans."""

from governor.records import RunReport, Step
from governor.telemetry.attributes import hashes_without_content

SIGNATURE = "Written by governor export"
"""Near the start of every export, so that a later export knows that it may replace the file."""


def printable(text: str) -> str:
    """Replace each non-printable character, such as a line break, with its escape sequence."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def without_content(report: RunReport) -> RunReport:
    """A copy with only what spans carry by default: no previews, failure messages, notes or field names."""
    steps = tuple(map(_step_without_content, report.steps))
    failures = tuple(failure for step in steps for failure in step.failures)
    stopped_by = report.stopped_by and report.stopped_by.model_copy(update={"message": ""})
    feedback = report.feedback and report.feedback.model_copy(update={"note": None})
    update = {"steps": steps, "failures": failures, "stopped_by": stopped_by, "feedback": feedback}
    return report.model_copy(update=update)


def _step_without_content(step: Step) -> Step:
    failures = tuple(each.model_copy(update={"message": ""}) for each in step.failures)
    deviations = tuple(each.model_copy(update={"field": None}) for each in step.deviations)
    update = {"input": None, "output": None, "failures": failures, "deviations": deviations}
    return step.model_copy(update=update | {"argument_hashes": hashes_without_content(step)})
