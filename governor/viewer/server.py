"""Serves the viewer, to this machine only."""

import socket

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from governor.errors import GovernorError
from governor.stores.base import Store
from governor.viewer import STATIC
from governor.viewer.routes import Pages

HOST = "127.0.0.1"
_HEADERS = {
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
    pages = Pages(store)
    app = Starlette(
        routes=[
            Route("/", pages.runs),
            Route("/spending", pages.spending),
            Route("/failures", pages.failures),
            Route("/tools", pages.tools),
            Route("/run", pages.run),
            Route("/data/run", pages.run_data),
            Route("/data/step", pages.step_data),
            Mount("/static", StaticFiles(directory=STATIC)),
        ],
        middleware=[
            Middleware(_with_headers),
            # Another site could otherwise point a name of its own at this address, and read the pages.
            Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"]),
        ],
        exception_handlers={GovernorError: pages.problem, 404: pages.problem},
    )
    return uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await app(scope, receive, send_with_headers)

    return answer
