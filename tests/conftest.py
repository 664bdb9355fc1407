import asyncio
import contextvars
import gc
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest_plugins = [
    "tests.support.covering",
    "tests.support.providers.fixtures",
    "tests.support.quick",
    "tests.support.store_fixtures",
]

_AMBIENT = ("GOVERNOR_STORE", "OTEL_", "LANGSMITH_", "LANGCHAIN_", "SSL_CERT_")
_STARTED_IN = Path.cwd()


def pytest_configure():
    gc.set_threshold(20_000)  # At the default, garbage collection takes a tenth of the suite's time.


def pytest_collection_finish():
    """Keeps the imported modules and the collected tests out of later garbage collections."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has a folder of its own, and none of the developer's stores or tracing backends."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(_AMBIENT)]:
        monkeypatch.delenv(name)
    # Tests use only loopback. With no certificates to load, creating an HTTP client is much faster.
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture(autouse=True)
def _no_run_left_open():
    """A run that one test leaves open would record the calls of every later test."""
    from governor.adapter import SCOPES

    token = SCOPES.set({})
    yield
    left = SCOPES.get()
    SCOPES.reset(token)
    assert not left


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public test data."""
    if not (folder := os.environ.get("GOVERNOR_TEST_DATA")):
        pytest.skip("GOVERNOR_TEST_DATA is not set")
    return _STARTED_IN / folder


@pytest.fixture
def openai_server():
    """`openai_server(replies)` starts a server that lasts as long as the test."""
    from tests.support.openai_server import OpenAIServer  # slow to import, and few tests need it

    with ExitStack() as servers:
        yield lambda *args, **kwargs: servers.enter_context(OpenAIServer(*args, **kwargs))


class SyncDriver:
    is_async = False

    def invoke(self, runnable, input, config=None, **kwargs):
        return runnable.invoke(input, config, **kwargs)

    def stream(self, runnable, input, config=None, **kwargs):
        return list(runnable.stream(input, config, **kwargs))

    def batch(self, runnable, inputs, config=None, **kwargs):
        return runnable.batch(inputs, config, **kwargs)


class AsyncDriver:
    is_async = True

    def __init__(self, runner):
        self._runner = runner

    def run(self, coroutine):
        """Runs it on the test's event loop, seeing the caller's context variables."""
        return self._runner.run(coroutine, context=contextvars.copy_context())

    def invoke(self, runnable, input, config=None, **kwargs):
        return self.run(runnable.ainvoke(input, config, **kwargs))

    def stream(self, runnable, input, config=None, **kwargs):
        async def collect():
            return [chunk async for chunk in runnable.astream(input, config, **kwargs)]

        return self.run(collect())

    def batch(self, runnable, inputs, config=None, **kwargs):
        return self.run(runnable.abatch(inputs, config, **kwargs))


@pytest.fixture(params=["sync", "async"])
def drive(request):
    """Calls a runnable's sync or async methods, so that one plain test function covers both."""
    if request.param == "sync":
        yield SyncDriver()
    else:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            yield AsyncDriver(runner)
