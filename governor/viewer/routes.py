"""The viewer's request handlers. Nothing here changes a run or a record."""

import hashlib
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from governor.attribution.diagnosis import diagnose, find_step
from governor.errors import GovernorError, StoreError
from governor.records import RunReport, RunSummary
from governor.stores.base import Store
from governor.stores.lookup import find_run
from governor.util import formatting
from governor.viewer import RUN_SCRIPTS, RUN_STYLES, run_data
from governor.viewer.address import Address, link
from governor.viewer.frame import RECENT_PERIODS, Frame, ListPage
from governor.viewer.pages import PAGES
from governor.viewer.search import only_match, search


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
            link=link, formatting=formatting, store=str(store), pages=PAGES, recent_periods=RECENT_PERIODS
        )
        self._templates.filters["number"] = "{:,}".format

    def list_page(self, page: ListPage, request: Request) -> Response:
        try:
            frame = Frame(self._store, page, Address.parse(page.path, request.query_params.multi_items()))
            if not (text := (frame.address.get("q") or "").strip()):
                return self._render(request, page.name.lower(), frame=frame, **page.content(frame))
            if match := only_match(matches := search(frame, text), text):
                return RedirectResponse(str(match.address))
            return self._render(request, "search", frame=frame, text=text, matches=matches)
        except StoreError:
            raise
        except GovernorError as error:
            return self._render(request, "error", 400, message=str(error))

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
        values |= {
            "address": Address.parse(request.url.path, request.query_params.multi_items()),
            "status_code": status_code,
        }
        text = self._templates.get_template(f"{name}.html").render(values)
        return HTMLResponse(text.encode(errors="replace"), status_code)


def _version(run: RunSummary, steps: int) -> str:
    """A tag that changes with the run. It counts the steps, since a summary can be stored just before them."""
    summary = run.model_dump_json(include=set(RunSummary.model_fields))
    return f"{steps}-{hashlib.sha256(summary.encode()).hexdigest()[:16]}"
