"""Reads an HTTP response, with a size limit that also applies after decompression."""

import gzip
import io
import math
import zlib
from contextlib import suppress
from typing import Any

import httpx

from governor.failures.classify import retry_after
from governor.operations.builtin.common import UnusableResult
from governor.operations.builtin.echoes import EchoMask
from governor.util.error_text import quoted, shorten

_MAX_ERROR_BODY_BYTES = 65_536


async def read_data(response: httpx.Response, source: str, max_bytes: int, echoes: EchoMask) -> Any:
    """Return the body as parsed JSON or as text. Raises for a status other than 2xx."""
    if not response.is_success:
        raise await _status_error(response, source, echoes)
    complete = await _read_body(response, source, max_bytes, echoes)
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    if complete.content and media_type.endswith(("/json", "+json")):
        try:
            return complete.json()
        except (ValueError, RecursionError) as error:
            raise UnusableResult(f"{source} says that it is JSON, but is not: {error}") from None
    if "\0" in complete.text or ("\ufffd" in complete.text and not media_type.startswith("text/")):
        raise UnusableResult(
            f"{source} is not text. Its type is {quoted(echoes.text(media_type) or 'not given')}"
        )
    return complete.text.removeprefix("\ufeff")


async def _read_body(
    response: httpx.Response, source: str, max_bytes: int, echoes: EchoMask
) -> httpx.Response:
    """Decompresses the body itself, since httpx would decompress each chunk without a size limit."""
    too_large = UnusableResult(f"{source} is larger than max_bytes, {max_bytes:,}")
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    raw = bytearray()
    async for chunk in response.aiter_raw():
        raw += chunk
        if len(raw) > max_bytes:
            raise too_large
    body, encoding = bytes(raw), response.headers.get("content-encoding", "").strip().lower()
    if encoding in ("gzip", "x-gzip"):
        try:
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_bytes + 1)
        except (OSError, EOFError, zlib.error):
            raise UnusableResult(f"{source} says that it is gzip, but cannot be decompressed") from None
    elif body and encoding not in ("", "identity"):
        raise UnusableResult(
            f"{source} is compressed with {quoted(echoes.text(encoding))}, but only gzip is accepted"
        )
    if len(body) > max_bytes:
        raise too_large
    headers = [(name, value) for name, value in response.headers.raw if name.lower() == b"content-type"]
    return httpx.Response(response.status_code, headers=headers, content=body)


async def _status_error(response: httpx.Response, source: str, echoes: EchoMask) -> httpx.HTTPStatusError:
    """An error with the status, Retry-After and the start of the body, which often says what to change."""
    body_text = ""
    with suppress(UnusableResult, httpx.TransportError):
        body_text = (await _read_body(response, source, _MAX_ERROR_BODY_BYTES, echoes)).text
    # Not the real request, whose headers would travel with the error.
    error = httpx.HTTPStatusError("", request=httpx.Request("GET", ""), response=response)
    status = response.status_code
    message = f"{source} answered {status} {httpx.codes.get_reason_phrase(status)}"
    if (wait := retry_after(error)) is not None:
        message += f", and asks for a wait of {math.ceil(wait)} s"
    body_text = shorten(" ".join(echoes.text(body_text).split()), 200)
    error.args = (f"{message}: {body_text}" if body_text else message,)
    return error
