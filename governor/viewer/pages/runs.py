"""The list of runs."""

from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import get_args

from pydantic import FiniteFloat, TypeAdapter

from governor.errors import GovernorError
from governor.queries.finder import ListedRun
from governor.queries.selection import Cursor
from governor.records import RunOrder, RunStatus
from governor.viewer.frame import Frame, Values

PAGE_SIZE = 50
DEFAULT_LABEL_COLUMNS = 3
_FINITE = TypeAdapter(FiniteFloat)


def content(frame: Frame) -> Values:
    finder, wanted = frame.finder, frame.wanted
    order = frame.address.choice("order", *get_args(RunOrder))
    paging = frame.paging(finder.count(wanted), PAGE_SIZE)
    page = finder.page(wanted, PAGE_SIZE, order=order, after=_start(frame, order, paging.offset))
    return {
        "runs": page.runs,
        "order": order,
        "paging": paging,
        "next_cursor": page.next and f"{page.next.started_at},{page.next.usd},{page.next.id}",
        "columns": frame.address.get_all("column") or _commonest_labels(page.runs),
        "by_status": {status: finder.count(replace(wanted, status=status)) for status in get_args(RunStatus)},
        "with_problem": finder.count(replace(wanted, has_cause=True)),
        "with_suspect": finder.count(replace(wanted, suspect=True)),
        "with_bad_feedback": finder.count(replace(wanted, feedback="bad")),
    }


def _start(frame: Frame, order: RunOrder, offset: int) -> Cursor | None:
    """The link to the next page has a cursor, so that new runs do not shift it. Others have only a number."""
    if text := frame.address.get("after"):
        try:
            started_at, usd, run_id = text.split(",", 2)
            return Cursor(run_id, *map(_FINITE.validate_python, (started_at, usd)))
        except ValueError:
            raise GovernorError(
                f"after cannot be {text!r}. Leave it out to start at the first page."
            ) from None
    before = offset and next(islice(frame.finder.entries(frame.wanted, order=order), offset - 1, None), None)
    return Cursor.of(before) if before else None


def _commonest_labels(runs: list[ListedRun]) -> list[str]:
    counts = Counter(name for run in runs for name in run.summary.labels)
    return sorted(sorted(counts, key=lambda name: (-counts[name], name))[:DEFAULT_LABEL_COLUMNS])
