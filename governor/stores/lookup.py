"""Finds a run from an identifier that a user typed."""

from governor.errors import GovernorError
from governor.records import RunReport
from governor.stores.base import Store

_MAX_RUNS_SEARCHED = 1000


def find_run(store: Store, name: str) -> tuple[RunReport, str | None]:
    """Find a run by id, id prefix, span id or `last`. For a step's span, also returns that step's id."""
    if not isinstance(name, str):
        raise GovernorError(f'Give a run\'s id, such as report.id or "last", not a {type(name).__name__}.')
    if name == "last":
        if not (newest := store.summaries(1)):
            raise GovernorError(
                f"There are no runs in {store} yet. Run a governed agent, or `governor demo`."
            )
        name = newest[0].id
    if (report := store.report(name)) is not None:
        return report, None
    span_id = name.lower().removeprefix("0x")
    run_id = store.find_run_by_span(span_id)
    if run_id is not None and (report := store.report(run_id)) is not None:
        return report, next((step.id for step in report.steps if step.span_id == span_id), None)
    recent = store.summaries(_MAX_RUNS_SEARCHED) if len(name) >= 4 else []
    matches = [run.id for run in recent if run.id.startswith(name)]
    if len(matches) > 1:
        raise GovernorError(f"{len(matches)} runs have an id that starts with {name!r}. Give more of it.")
    if matches and (report := store.report(matches[0])) is not None:
        return report, None
    raise GovernorError(f"There is no run or span {name!r} in {store}. `governor runs` lists what is there.")
