"""Warns of the model calls that Governor can tell that it does not govern."""

import re
import threading
from collections.abc import Iterable
from urllib.parse import SplitResult, urlsplit

from governor.adapter import SANDBOX, SCOPES, STARTED_IN, Runtime, provider_of
from governor_http.formats import may_be_model_api

_UNCOVERED_API = re.compile(
    r"/v1(beta)?/(images/\w+|audio/\w+|videos|batches|messages/batches|interactions|rerank|threads/.*runs)/?$"
    r"|:(batchGenerateContent|predictLongRunning)$|/invoke-with-bidirectional-stream$|/async-invoke$"
)


def check_api(url: SplitResult, runtimes: Iterable[Runtime]) -> None:
    """For a request inside a run that is in none of the formats."""
    if (match := _UNCOVERED_API.search(url.path)) and (
        provider_of(url.geturl()) or match[0].startswith("/v1")
    ):
        for runtime in runtimes:
            runtime.warn_once(
                f"Governor does not cap or record requests to {re.sub(r'threads/.*runs', 'threads', match[0])} "
                f"at {url.hostname}. Make them in a tool, and give that a cost_per_call in budget.allocations.tool."
            )


def check_replay(method: str, url: object) -> None:
    """For a request outside any run. No recording has it, so a replay refuses it."""
    if (sandbox := SANDBOX.get()) and not sandbox.allows("model") and method.upper() == "POST":
        parts = urlsplit(str(url))
        if may_be_model_api(parts):
            sandbox.on_ungoverned_call("model", f"{parts.hostname}{parts.path}")


def check_thread(url: object) -> None:
    """For a request outside any run."""
    for runtime, run in STARTED_IN.get(threading.current_thread(), ()):
        if run() is not None and may_be_model_api(urlsplit(str(url))):
            runtime.warn_once(
                "A thread that was started inside a run calls a model outside it, so the call is neither capped "
                "nor recorded. Give the work to a ThreadPoolExecutor, and wait for it before the run ends."
            )


def warn_of_late_read(runtime: Runtime) -> None:
    runtime.warn_once(
        "A stream that was read in part counted as abandoned when its step ended, so the rest of it is not "
        "charged. Read it to its end in one step, or pass it on before reading any of it."
    )


def warn_of_hidden_retries() -> None:
    for runtime in filter(lambda each: each.sees_requests, SCOPES.get()):
        runtime.warn_once(
            "urllib3 retries a model request below where Governor sees it, so only its last try is held and "
            "charged. Leave POST out of the Retry's allowed_methods, and retry the call itself."
        )
