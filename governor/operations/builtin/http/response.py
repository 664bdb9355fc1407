"""Reading an HTTP response, within a size that holds after decompression too."""

import gzip
import io
import math
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import httpx

from governor.failures.classify import retry_after
from governor.operations.builtin.common import Unusable
from governor.util.messages import quoted, shorten

_MOST_OF_AN_ERROR = 65_536
_SHORTEST_SECRET = 6


async def data_of(response: httpx.Response, source: str, max_bytes: int, secrets: Iterable[str]) -> Any:
    """JSON as data, and other text as it is. Raises for a status that is no success."""
    if not response.is_success:
        raise await _error(response, source, secrets)
    whole = await _whole(response, source, max_bytes)
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    if whole.content and kind.endswith(("/json", "+json")):
        try:
            return whole.json()
        except (ValueError, RecursionError) as error:
            raise Unusable(f"{source} says that it is JSON, but is not: {error}") from None
    if "\0" in whole.text or ("\ufffd" in whole.text and not kind.startswith("text/")):
        raise Unusable(f"{source} is not text. Its type is {quoted(kind or 'not given')}")
    return whole.text.removeprefix("\ufeff")


async def _whole(response: httpx.Response, source: str, max_bytes: int) -> httpx.Response:
    """Read raw, since httpx inflates each chunk without a bound."""
    too_large = Unusable(f"{source} is larger than max_bytes, {max_bytes:,}")
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    raw = bytearray()
    async for chunk in response.aiter_raw():
        raw += chunk
        if len(raw) > max_bytes:
            raise too_large
    body, coding = bytes(raw), response.headers.get("content-encoding", "").strip().lower()
    if coding in ("gzip", "x-gzip"):
        try:
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_bytes + 1)
        except (OSError, EOFError, zlib.error):
            raise Unusable(f"{source} says that it is gzip, but cannot be unpacked") from None
    elif body and coding not in ("", "identity"):
        raise Unusable(f"{source} is packed with {quoted(coding)}, though only gzip was asked for")
    if len(body) > max_bytes:
        raise too_large
    kept = [(name, value) for name, value in response.headers.raw if name.lower() == b"content-type"]
    return httpx.Response(response.status_code, headers=kept, content=body)


async def _error(response: httpx.Response, source: str, secrets: Iterable[str]) -> httpx.HTTPStatusError:
    """It carries the status and Retry-After, and the start of the body, which often says what to change."""
    said = ""
    with suppress(Unusable, httpx.TransportError):
        said = (await _whole(response, source, _MOST_OF_AN_ERROR)).text
    for secret in (word for value in secrets for word in value.split() if len(word) >= _SHORTEST_SECRET):
        said = said.replace(secret, "[redacted]")  # A server may repeat the key that it turned down.
    # Not the real request, whose headers would travel with the error.
    error = httpx.HTTPStatusError("", request=httpx.Request("GET", ""), response=response)
    message = (
        f"{source} answered {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
    )
    if (wait := retry_after(error)) is not None:
        message += f", and asks for a wait of {math.ceil(wait)} s"
    said = shorten(" ".join(said.split()), 200)
    error.args = (f"{message}: {said}" if said else message,)
    return error
