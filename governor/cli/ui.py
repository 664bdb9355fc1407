"""`governor ui`"""

import contextlib
import os
import webbrowser
from typing import Annotated

import typer

from governor.cli.common import StoreOption, opened, say
from governor.errors import GovernorError, StoreError

_EXTRA = ("jinja2", "starlette", "uvicorn")


def ui(
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port on 127.0.0.1; 0 for any free one.")
    ] = 7411,
    browse: Annotated[bool, typer.Option("--open", help="Open it in your browser.")] = False,
    store: StoreOption = None,
) -> None:
    """Serve a read-only viewer of runs, on this machine only."""
    try:
        from governor.viewer.server import HOST, listen, server
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        raise GovernorError(
            f"The viewer needs {', '.join(_EXTRA)}. They come with Governor's extra `ui`, or with: "
            f"pip install {' '.join(_EXTRA)}\n"
            "`governor export RUN -o run.html` works without them."
        ) from None
    with opened(store) as source, listen(port) as listener:
        try:
            source.summaries(1)
        except StoreError as error:
            # The default store appears with the first run, so it is waited for. A named one may be misspelt.
            if store is not None or os.environ.get("GOVERNOR_STORE"):
                raise
            say((str(error), "yellow"))
        url = f"http://{HOST}:{listener.getsockname()[1]}/"
        say("The viewer is at ", (url, "bold"), f" and shows {source}. Ctrl+C stops it.")
        if browse:
            webbrowser.open(url)
        with contextlib.suppress(KeyboardInterrupt):
            server(source).run([listener])
