"""Finds a run from an identifier that a user typed."""

from governor.errors import GovernorError
from governor.records import RunReport
from governor.stores.base import Store

_MIN_PREFIX_LENGTH = 4
_MAX_MATCHES_COUNTED = 100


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
    matches = store.run_ids(name, _MAX_MATCHES_COUNTED) if name else []
    if matches and len(name) < _MIN_PREFIX_LENGTH:
        raise GovernorError(
            f"There is no run or span {name!r}, but there is {matches[0]!r}. "
            f"Give at least {_MIN_PREFIX_LENGTH} characters of an id."
        )
    if len(matches) > 1:
        count = len(matches) if len(matches) < _MAX_MATCHES_COUNTED else f"At least {len(matches)}"
        raise GovernorError(f"{count} runs have an id that starts with {name!r}. Give more of it.")
    if matches and (report := store.report(matches[0])) is not None:
        return report, None
    raise GovernorError(f"There is no run or span {name!r} in {store}. `governor runs` lists what is there.")
