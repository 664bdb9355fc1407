"""Serves the viewer, to this machine only."""

import socket
from functools import partial

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from governor.errors import GovernorError
from governor.stores.base import Store
from governor.stores.sqlite.store import SqliteStore
from governor.viewer import STATIC
from governor.viewer.pages import PAGES, PROBLEMS
from governor.viewer.routes import ViewerRoutes
from governor.viewer.run_routes import RunDataRoutes

HOST = "127.0.0.1"
_MAX_REQUEST_BYTES = 4 << 20
"""More than a browser's longest address, since a link holds whole labels. Only h11 lets it be set."""
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise GovernorError(
            f"Cannot listen on port {port}: {reason}. Choose another with --port, or --port 0 for any free one."
        ) from None


def create_server(store: Store) -> uvicorn.Server:
    routes = ViewerRoutes(store)
    app = Starlette(
        routes=[
            *(Route(page.path, partial(routes.list_page, page)) for page in PAGES),
            Route("/failures", partial(routes.list_page, PROBLEMS)),
            Route("/run", routes.run),
            *RunDataRoutes(store).routes(),
            Mount("/static", StaticFiles(directory=STATIC)),
        ],
        # Blocks DNS rebinding, by which another site could read the pages.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])],
        exception_handlers={GovernorError: routes.error_page, 404: routes.error_page},
    )
    if isinstance(store, SqliteStore):
        app.add_middleware(BaseHTTPMiddleware, dispatch=partial(_close_afterwards, store))
    headers = list(_SECURITY_HEADERS.items())
    config = uvicorn.Config(
        app,
        headers=headers,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        http="h11",
        h11_max_incomplete_event_size=_MAX_REQUEST_BYTES,
    )
    return uvicorn.Server(config)


async def _close_afterwards(store: Store, request: Request, respond: RequestResponseEndpoint) -> Response:
    """An open SQLite file would go on being shown after it was deleted or replaced."""
    try:
        return await respond(request)
    finally:
        await run_in_threadpool(store.close)
