"""One request and its response, from admission to settlement. It does no I/O: the hooks do."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Self
from urllib.parse import urlsplit

from governor.adapter import ASYNC, SCOPES, Continuation, Driver, Outcome
from governor_http import escapes, rejections
from governor_http.call import HttpCall
from governor_http.formats import may_be_model_api, parse_request
from governor_http.formats.base import ApiRequest, Json, ProviderError
from governor_http.framing import END_OF_STREAM, JsonReader, parse_json, reader_for
from governor_http.recorded import RecordedResponse
from governor_http.sdk_errors import passing_through

log = logging.getLogger("governor")


def is_governed(method: str, url: object) -> bool:
    """Whether a request may be one to govern. Outside a run, this is all that a hook does."""
    if not (scopes := SCOPES.get()):
        escapes.check_replay(method, url)
        escapes.check_thread(url)
        return False
    runtimes = [runtime for runtime in scopes if runtime.sees_requests]
    if not runtimes or method.upper() != "POST":
        return False
    parts = urlsplit(str(url))
    if may_be_model_api(parts):
        return True
    escapes.check_api(parts, runtimes)
    return False


def is_signed(headers: Mapping[str, str]) -> bool:
    """Whether a signature covers the body, as AWS's does."""
    return headers.get("authorization", "").startswith("AWS4-")


class Exchange:
    """A hook opens it and sends `body`. It then calls `reject`, or else `start`, `feed` and `end`."""

    body: str | bytes
    """What to send."""
    replayed: RecordedResponse | None = None
    """If a replay has answered the request, the hook sends nothing and only returns this."""

    def __init__(self, url: str, original: str | bytes, api: ApiRequest, *, is_async: bool) -> None:
        self.is_async = is_async
        self._url, self._original, self._api = urlsplit(url), original, api
        self._steps: list[tuple[HttpCall, Continuation]] = []
        self._reader: JsonReader | None = None
        self._status, self._content_type = 0, ""
        self._limit: int | None = None
        self._hides_usage = self._is_complete = False
        self._withheld = b""
        self._delivered: RecordedResponse | None = None

    @classmethod
    async def open(cls, driver: Driver, url: str, body: str | bytes, *, signed: bool = False) -> Self | None:
        """Admit a request, or raise. `None` if it is not for a model. A `signed` body cannot be changed."""
        if (api := parse_request(urlsplit(url), parse_json(body))) is None:
            return None
        exchange = cls(url, body, api, is_async=driver is ASYNC)
        try:
            for runtime, scope in SCOPES.get().items():
                call = HttpCall(runtime, api, scope.step, signed=signed)
                if runtime.sees_requests and (step := await runtime.request(call, driver)) is not None:
                    exchange._steps.append((call, step))
                    if step.step is not None:
                        continue
                    if step.outcome.error is not None:
                        raise passing_through(step.outcome.error)
                    exchange.replayed = step.outcome.value
                    return exchange
        except BaseException:
            await exchange._resume(driver, Outcome(error=ProviderError(402, "It was not sent.")))
            raise
        exchange._write_body()
        return exchange if exchange._steps else None

    @property
    def is_changed(self) -> bool:
        return self.body is not self._original

    @property
    def has_failed(self) -> bool:
        return bool(self._steps and self._api.response.error)

    def _write_body(self) -> None:
        """Apply what the guards ask for, as far as this server is known to accept it."""
        api, calls = self._api, [call for call, _ in self._steps]
        known = rejections.known_for(api)
        self._limit = min((call.clamp for call in calls if call.clamp is not None), default=None)
        if self._limit is not None and api.max_tokens is None and known.is_above_maximum(self._limit):
            self._limit = None
        if self._limit is not None:
            api.set_limit(self._limit)
        needs_usage = any(call.needs_usage for call in calls) and not known.rejects_stream_options
        self._hides_usage = needs_usage and api.request_usage()
        for call in calls:
            call.sent, call.awaits_reader = api, True
            call.clamp = call.clamp if call.clamp == self._limit else None
        is_changed = self._limit is not None or self._hides_usage
        self.body = json.dumps(api.body, separators=(",", ":")).encode() if is_changed else self._original

    # A response with an error status

    async def reject(self, driver: Driver, status: int, headers: Mapping[str, str], content: bytes) -> bool:
        """Returns true if only Governor's change was rejected. Then send `body` again."""
        text = content.decode(errors="replace")
        added_limit = self._limit if self._api.max_tokens is None else None
        if status in (400, 422) and rejections.learn(self._api, text, added_limit, self._hides_usage):
            fresh = parse_request(self._url, parse_json(self._original))
            assert fresh is not None
            self._api = fresh
            self._write_body()
            return True
        self._status = status
        self._start_keeping(status, headers)
        self._deliver(content)
        await self.end(driver, ProviderError(status, parse_json(text) or text, dict(headers)))
        return False

    # Any other response

    def start(self, status: int, headers: Mapping[str, str]) -> None:
        lowered = {name.lower(): value for name, value in headers.items()}
        self._status, self._content_type = status, lowered.get("content-type", "")
        self._api.read_headers(lowered)
        self._start_keeping(status, headers)

    def feed(self, chunk: bytes) -> bytes:
        """Read the next part of the decoded body. Returns what the client may have of it now."""
        if self._reader is None:
            self._reader = reader_for(self._content_type, chunk, streams=self._api.streams)
            self._set_has_output()
        for call, step in self._steps:
            if step.step is None:
                escapes.warn_of_late_read(call.runtime)
        pending = self._withheld + chunk
        if self._hides_usage and self._reader.reads_lines:
            pending = self._withheld
            for line in chunk.splitlines(keepends=True):
                is_hidden = self._read(self._reader.feed(line))
                pending = pending[: pending.rfind(b"\n") + 1] if is_hidden else pending + line
            ready = pending.rfind(b"\n") + 1
        else:
            self._read(self._reader.feed(chunk))
            ready = len(pending)
        response = self._api.response
        if self._limit is not None and response.truncated and response.tool_calls:
            ready = 0  # The client must not see the end of a tool call that the clamp has cut.
        self._withheld = pending[ready:]
        return self._deliver(pending[:ready])

    def _read(self, events: Iterable[Json]) -> bool:
        """Returns whether one of them is to be hidden from the client."""
        is_hidden = False
        try:
            for event in events:
                if event is END_OF_STREAM:
                    self._is_complete = True
                else:
                    self._api.read(event)
                    is_hidden |= self._api.is_usage_only(event)
        except Exception:  # The client may still be able to read it.
            if not self._api.response.pending:
                log.exception("A response of %s could not be read, so its cost is unknown.", self._api.model)
            self._api.response.pending = True
        return is_hidden

    def _set_has_output(self) -> None:
        for call, _ in self._steps:
            call.has_output, call.awaits_reader = True, False

    async def end(self, driver: Driver, error: BaseException | None = None) -> bytes:
        """Settle, and return the rest of the body. Raises if the protocol's response to the step is an error."""
        if error is None and self._reader is not None:
            self._read(self._reader.finish())
        response = self._api.response
        if isinstance(error, Exception) and self._is_complete:
            error = None  # Only the connection's clean-up failed.
        error = response.error or error
        rest, self._withheld = self._deliver(self._withheld), b""
        own = await self._resume(driver, Outcome(self._status, error))
        if own is not None and isinstance(error, Exception | None):
            raise passing_through(own)
        return rest

    def mark_closed(self) -> bool:
        """Returns whether it has yet to be settled."""
        self._set_has_output()
        return bool(self._steps)

    async def close(self, driver: Driver) -> None:
        """The client has closed the response, whether or not it has read it all."""
        if self.mark_closed():
            response = self._api.response
            is_complete = self._is_complete or response.usage_is_final
            error = response.error or (None if is_complete else GeneratorExit())
            await self._resume(driver, Outcome(self._status, error))

    def _start_keeping(self, status: int, headers: Mapping[str, str]) -> None:
        for call in (call for call, _ in self._steps if call.keeps_response):
            call.delivered = self._delivered = self._delivered or RecordedResponse.start(status, headers)

    def _deliver(self, data: bytes) -> bytes:
        if self._delivered is not None:
            self._delivered.body += data
        return data

    async def _resume(self, driver: Driver, executed: Outcome) -> BaseException | None:
        steps, self._steps, raised = self._steps, [], None
        for call, step in steps:
            call.awaits_reader = False
            if step.step is not None:
                await step.resume(driver, executed)
                raised = raised or (None if step.outcome.error is executed.error else step.outcome.error)
        return raised
