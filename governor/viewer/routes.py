"""The viewer's request handlers. Nothing here writes to the store."""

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

MAX_RUNS = 1000
"""Lists and totals cover this many of the newest runs."""
PAGE_SIZE = 50


def link(path: str, **query: object) -> str:
    """Build a URL. Names go in the query, since a run's id may hold slashes, or be `..`."""
    encoded = urlencode({key: value for key, value in query.items() if value})
    return f"{path}?{encoded}" if encoded else path


class ViewerRoutes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached_report: RunReport | None = None
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals.update(
            link=link, formatting=formatting, totals=totals, store=str(store), max_runs=MAX_RUNS
        )

    def runs(self, request: Request) -> Response:
        query = request.query_params
        runs = self._recent_runs(request)
        status, code, requested_page = query.get("status"), query.get("code"), query.get("page", "")
        with_status = [run for run in runs if not status or run.status == status]
        matching = [run for run in with_status if not code or code in run.failure_counts]
        pages = range(1, (len(matching) + PAGE_SIZE - 1) // PAGE_SIZE + 1)
        page = next((number for number in pages if str(number) == requested_page), 1)
        shown = matching[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
        return self._render(
            request, "runs", runs=runs, shown=shown, status=status, code=code, page=page, pages=pages
        )

    def spending(self, request: Request) -> Response:
        return self._render(request, "spending", runs=self._recent_runs(request))

    def failures(self, request: Request) -> Response:
        return self._render(request, "failures", runs=self._recent_runs(request))

    def tools(self, request: Request) -> Response:
        return self._render(request, "tools", tools=overview(self._store, task=_task_filter(request)))

    def run(self, request: Request) -> Response:
        """Accepts any run identifier that the CLI does, and redirects to a permanent URL."""
        name = request.query_params.get("id", "last")
        if (summary := self._store.summary(name)) is None:
            report, step = find_run(self._store, name)
            return RedirectResponse(link("/run", id=report.id) + (f"#step={quote(step, '')}" if step else ""))
        return self._render(request, "run", run=summary, styles=RUN_STYLES, scripts=RUN_SCRIPTS)

    def run_data(self, request: Request) -> Response:
        """Responds with 204 if the client already has this `version`."""
        summary = self._summary(request)
        if request.query_params.get("version") == _version(summary, summary.step_count):
            return Response(status_code=204)
        report = self._report(summary)
        version = _version(report, len(report.steps))
        return JSONResponse({**run_data.run_overview(report, diagnose(report)), "version": version})

    def step_data(self, request: Request) -> Response:
        report = self._report(self._summary(request))
        step = find_step(report, request.query_params.get("step", ""))
        diagnosis = run_data.diagnosis_data(diagnose(report, step.id))
        return JSONResponse({**run_data.step_details(step), "diagnosis": diagnosis})

    def error_page(self, request: Request, error: Exception) -> Response:
        status = 503 if isinstance(error, StoreError) else 404
        if request.url.path.startswith("/data/"):
            return JSONResponse({"error": str(error)}, status)
        message = str(error) if isinstance(error, GovernorError) else "There is no such page."
        return self._render(request, "error", status, message=message)

    def _recent_runs(self, request: Request) -> list[RunSummary]:
        return self._store.summaries(MAX_RUNS, task=_task_filter(request))

    def _summary(self, request: Request) -> RunSummary:
        run_id = request.query_params.get("id", "")
        if (summary := self._store.summary(run_id)) is None:
            raise GovernorError(f"The run {run_id!r} is not in {self._store}. It may have expired.")
        return summary

    def _report(self, summary: RunSummary) -> RunReport:
        """Caches the last report, so that a click on a step does not read the run again."""
        report = self._cached_report
        if report is None or _version(report, len(report.steps)) != _version(summary, summary.step_count):
            report = self._cached_report = find_run(self._store, summary.id)[0]
        return report

    def _render(self, request: Request, name: str, status_code: int = 200, /, **values: Any) -> Response:
        values |= {"path": request.url.path, "task": _task_filter(request)}
        return HTMLResponse(self._templates.get_template(f"{name}.html").render(values), status_code)


def _task_filter(request: Request) -> str | None:
    return request.query_params.get("task") or None


def _version(run: RunSummary, steps: int) -> str:
    """A tag that changes with the run. It counts the steps, since a summary can be stored just before them."""
    summary = run.model_dump_json(include=set(RunSummary.model_fields))
    return f"{steps}-{hashlib.sha256(summary.encode()).hexdigest()[:16]}"
