"""The viewer's request handlers. Nothing here changes a run or a record."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from governor.errors import GovernorError, StoreError
from governor.stores.base import Store
from governor.stores.lookup import find_run
from governor.util import formatting
from governor.viewer import RUN_SCRIPTS, RUN_STYLES
from governor.viewer.address import Address, link
from governor.viewer.frame import RECENT_PERIODS, Frame, ListPage
from governor.viewer.pages import PAGES
from governor.viewer.search import only_match, search


class ViewerRoutes:
    def __init__(self, store: Store) -> None:
        self._store = store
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

    def error_page(self, request: Request, error: Exception) -> Response:
        status = 503 if isinstance(error, StoreError) else 404
        if request.url.path.startswith("/data/"):
            return JSONResponse({"error": str(error)}, status)
        message = str(error) if isinstance(error, GovernorError) else "There is no such page."
        return self._render(request, "error", status, message=message)

    def _render(self, request: Request, name: str, status_code: int = 200, /, **values: Any) -> Response:
        values |= {
            "address": Address.parse(request.url.path, request.query_params.multi_items()),
            "status_code": status_code,
        }
        text = self._templates.get_template(f"{name}.html").render(values)
        return HTMLResponse(text.encode(errors="replace"), status_code)
