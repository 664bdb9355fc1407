"""The time that the request hooks add to a request outside a run.

    python -m benchmarks.http_hook

Each library's sending function is replaced by one that does nothing, and is timed with and without its hook.
"""

import sys
import timeit
from types import SimpleNamespace

import aiohttp
import botocore.session
import httpx
import httpx2
import requests
from botocore.client import BaseClient

from governor import Governor
from governor.adapter import run_sync

MAX_MICROSECONDS = 10
URL = "http://127.0.0.1/v1/chat/completions"


def nothing(*args, **kwargs):
    return None


async def anothing(*args, **kwargs):
    return None


def microseconds(job) -> float:
    return min(timeit.repeat(job, number=20_000, repeat=7)) / 20_000 * 1e6


def jobs():
    """By name, a call to each library's sending function."""
    found = {}
    for library in (httpx, httpx2):
        request, sync, other = (
            library.Request("POST", URL),
            library.HTTPTransport(),
            library.AsyncHTTPTransport(),
        )
        found[library.__name__] = lambda t=sync, r=request: t.handle_request(r)
        found[f"{library.__name__}, async"] = lambda t=other, r=request: run_sync(t.handle_async_request(r))
    adapter, prepared = requests.adapters.HTTPAdapter(), requests.Request("POST", URL).prepare()
    found["requests"] = lambda: adapter.send(prepared)
    session = SimpleNamespace(_base_url=None)
    found["aiohttp"] = lambda: run_sync(aiohttp.ClientSession._request(session, "POST", URL))
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    client = botocore.session.Session().create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=URL, **keys
    )
    created = SimpleNamespace(method="POST", url=URL, context={})
    handled = {"request": created, "context": {}, "request_dict": {"context": {}}}
    handled |= dict.fromkeys(("response_dict", "parsed_response", "exception"))
    client.meta.events = events = type(client.meta.events._emitter)()

    def bedrock():
        client._make_api_call("Converse", {})
        for name in ("request-created", "response-received", "needs-retry"):
            events.emit(f"{name}.bedrock-runtime.Converse", **handled)

    return found | {"botocore": bedrock}


def main() -> None:
    for library in (httpx, httpx2):
        library.HTTPTransport.handle_request = nothing
        library.AsyncHTTPTransport.handle_async_request = anothing
    requests.adapters.HTTPAdapter.send = BaseClient._make_api_call = nothing
    aiohttp.ClientSession._request = anothing
    calls = jobs()
    bare = {name: microseconds(job) for name, job in calls.items()}
    with Governor(store="memory://"):
        added = {name: microseconds(job) - bare[name] for name, job in calls.items()}
    for name, each in added.items():
        print(f"{name:15} {each:5.2f} µs")
    sys.exit(0 if 0 < min(added.values()) <= max(added.values()) < MAX_MICROSECONDS else 1)


if __name__ == "__main__":
    main()
