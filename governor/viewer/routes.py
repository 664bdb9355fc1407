"""What each address of the viewer answers. Nothing here writes to the store."""

import hashlib
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from governor.attribution.diagnosis import diagnose, find_step
from governor.errors import GovernorError, StoreError
from governor.health import overview
from governor.records import RunReport, RunSummary
from governor.stores.base import Store
from governor.stores.lookup import find_run
from governor.util import formatting
from governor.viewer import RUN_SCRIPTS, RUN_STYLES, run_data, totals

RECENT = 1000
"""The newest runs, which the lists and sums cover."""
PAGE = 50


def link(path: str, **query: object) -> str:
    """Names go in the query, since a run's id may hold slashes, or be `..`."""
    given = urlencode({key: value for key, value in query.items() if value})
    return f"{path}?{given}" if given else path


class Pages:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: RunReport | None = None
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals.update(
            link=link, say=formatting, totals=totals, store=str(store), recent=RECENT
        )

    def runs(self, request: Request) -> Response:
        query = request.query_params
        runs = self._recent(request)
        status, code, asked = query.get("status"), query.get("code"), query.get("page", "")
        matching = [
            run
            for run in runs
            if (not status or run.status == status) and (not code or code in run.failure_counts)
        ]
        pages = range(1, (len(matching) + PAGE - 1) // PAGE + 1)
        page = next((number for number in pages if str(number) == asked), 1)
        shown = matching[(page - 1) * PAGE : page * PAGE]
        return self._page(
            request, "runs", runs=runs, shown=shown, status=status, code=code, page=page, pages=pages
        )

    def spending(self, request: Request) -> Response:
        return self._page(request, "spending", runs=self._recent(request))

    def failures(self, request: Request) -> Response:
        return self._page(request, "failures", runs=self._recent(request))

    def tools(self, request: Request) -> Response:
        return self._page(request, "tools", tools=overview(self._store, task=_task(request)))

    def run(self, request: Request) -> Response:
        """Takes whatever the command line takes, and sends the browser to an address that lasts."""
        name = request.query_params.get("id", "last")
        if (summary := self._store.summary(name)) is None:
            report, step = find_run(self._store, name)
            return RedirectResponse(link("/run", id=report.id) + (f"#step={quote(step, '')}" if step else ""))
        return self._page(request, "run", run=summary, styles=RUN_STYLES, scripts=RUN_SCRIPTS)

    def run_data(self, request: Request) -> Response:
        """No content, if the page has this `version` already."""
        summary = self._summary(request)
        if request.query_params.get("version") == _version(summary, summary.step_count):
            return Response(status_code=204)
        report = self._report(summary)
        version = _version(report, len(report.steps))
        return JSONResponse({**run_data.graph(report, diagnose(report)), "version": version})

    def step_data(self, request: Request) -> Response:
        report = self._report(self._summary(request))
        step = find_step(report, request.query_params.get("step", ""))
        diagnosis = run_data.explanation(diagnose(report, step.id))
        return JSONResponse({**run_data.detail(step), "diagnosis": diagnosis})

    def problem(self, request: Request, error: Exception) -> Response:
        status = 503 if isinstance(error, StoreError) else 404
        if request.url.path.startswith("/data/"):
            return JSONResponse({"error": str(error)}, status)
        message = str(error) if isinstance(error, GovernorError) else "There is no such page."
        return self._page(request, "problem", status, message=message)

    def _recent(self, request: Request) -> list[RunSummary]:
        return self._store.summaries(RECENT, task=_task(request))

    def _summary(self, request: Request) -> RunSummary:
        run_id = request.query_params.get("id", "")
        if (summary := self._store.summary(run_id)) is None:
            raise GovernorError(f"The run {run_id!r} is not in {self._store}. It may have expired.")
        return summary

    def _report(self, summary: RunSummary) -> RunReport:
        """The run last looked at is kept, so that a click does not read it again."""
        report = self._latest
        if report is None or _version(report, len(report.steps)) != _version(summary, summary.step_count):
            report = self._latest = find_run(self._store, summary.id)[0]
        return report

    def _page(self, request: Request, name: str, status_code: int = 200, /, **values: Any) -> Response:
        template = self._templates.get_template(f"{name}.html")
        return HTMLResponse(
            template.render(path=request.url.path, task=_task(request), **values), status_code
        )


def _task(request: Request) -> str | None:
    return request.query_params.get("task") or None


def _version(run: RunSummary, steps: int) -> str:
    """A summary can be stored a moment before the steps that it counts, so those are counted too."""
    summary = run.model_dump_json(include=set(RunSummary.model_fields))
    return f"{steps}-{hashlib.sha256(summary.encode()).hexdigest()[:16]}"
