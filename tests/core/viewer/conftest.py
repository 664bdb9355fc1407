"""A real Chromium. Playwright's async API, since its sync one would leave a loop running under later tests."""

import functools
import shutil
import threading
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from governor.stores import open_store
from governor.viewer.address import link
from governor.viewer.server import HOST, create_server, listen
from tests.core.cli.conftest import cli  # noqa: F401
from tests.core.viewer import datasets
from tests.support.redis import RedisServer
from tests.support.store_fixtures import require


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"


@contextmanager
def _serving(url):
    with closing(open_store(url, create=False)) as store, listen(0) as listener:
        running = create_server(store)
        origin = f"http://{HOST}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            yield origin
        finally:
            running.should_exit = True
            thread.join()


@pytest.fixture
def serve():
    """`serve(url)` gives the address of a viewer of that store."""
    with ExitStack() as servers:
        yield lambda url: servers.enter_context(_serving(url))


@pytest.fixture(params=["served", "exported"])
def address(request, store, serve, cli, tmp_path):  # noqa: F811
    """`address(run_id)` gives the URL of that run's page."""

    def of(run_id):
        if request.param == "served":
            return serve(store) + link("/run", id=run_id)
        assert cli("export", run_id, "-o", "run.html", "--store", store).code == 0
        return (tmp_path / "run.html").as_uri()

    return of


class ServedStore(NamedTuple):
    url: str
    origin: str


@pytest.fixture(scope="module")
def own_redis():
    """Unlike the suite's server, it is never flushed."""
    require("redis-server")
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """`served(kind, dataset)` gives a store and its viewer. Tests share them, and so leave them unchanged."""

    @functools.cache
    def build(kind, dataset):
        if kind == "redis":
            database = ["empty", "ordinary", "large"].index(dataset)
            url = request.getfixturevalue("own_redis").url.removesuffix("0") + str(database)
        else:
            url = f"sqlite:///{tmp_path_factory.mktemp(dataset)}/runs.db"
        getattr(datasets, dataset)(url)
        return ServedStore(url, servers.enter_context(_serving(url)))

    with ExitStack() as servers:
        yield build


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    require("chromium")
    expect.set_options(timeout=15_000)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    """Fails its test on a script's error, a breach of the security policy, or a request to another origin."""
    page = await browser.new_page(viewport={"width": 1280, "height": 600})
    errors, requested = [], []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    page.on("request", lambda request: requested.append(request.url))
    yield page
    await page.close()
    assert not errors
    if requested[0].startswith("file:"):
        assert {url.partition("#")[0] for url in requested} == {requested[0].partition("#")[0]}
    else:
        assert len({url.split("/")[2] for url in requested}) == 1
