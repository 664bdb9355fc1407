"""`governor ui`"""

import contextlib
import os
import webbrowser
from importlib.util import find_spec
from typing import Annotated

import typer

from governor.cli.options import StoreOption, open_existing_store
from governor.cli.output import print_line
from governor.errors import GovernorError, StoreError

_UI_PACKAGES = ("jinja2", "starlette", "uvicorn")


def ui(
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port on 127.0.0.1; 0 for any free one.")
    ] = 7411,
    open_browser: Annotated[bool, typer.Option("--open", help="Open it in your browser.")] = False,
    store: StoreOption = None,
) -> None:
    """Serve a read-only viewer of runs, on this machine only."""
    if not all(map(find_spec, _UI_PACKAGES)):
        raise GovernorError(
            f"The viewer needs {', '.join(_UI_PACKAGES)}. They come with Governor's extra `ui`, or with: "
            f"pip install {' '.join(_UI_PACKAGES)}\n"
            "`governor export RUN -o run.html` works without them."
        )
    from governor.viewer.server import HOST, create_server, listen

    with open_existing_store(store) as source, listen(port) as listener:
        try:
            source.summaries(1)
        except StoreError as error:
            # The first run creates the default store, so wait for it. An explicit URL may be a typo.
            if store is not None or os.environ.get("GOVERNOR_STORE"):
                raise
            print_line((str(error), "yellow"))
        url = f"http://{HOST}:{listener.getsockname()[1]}/"
        print_line("The viewer is at ", (url, "bold"), f" and shows {source}. Ctrl+C stops it.")
        if open_browser:
            webbrowser.open(url)
        with contextlib.suppress(KeyboardInterrupt):
            create_server(source).run([listener])
