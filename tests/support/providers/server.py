"""A model provider on loopback that speaks every API in `formats` and keeps its own bill."""

import json
import re
import socket
import threading
import zlib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.providers.formats import FORMATS
from tests.support.providers.formats.base import Rejected
from tests.support.providers.generation import generate
from tests.support.providers.reply import Reply

_POLL_SECONDS = 0.005


@dataclass
class Received:
    """One request, and what became of it."""

    path: str
    query: str
    headers: dict  # with names in lower case
    raw: bytes
    body: dict
    limit: int | None = None  # on output, under whichever key its API has
    rejected: str | None = None  # why it was not valid
    truncated: bool = False
    usd: Decimal = Decimal(0)
    input_tokens: int = 0
    output_tokens: int = 0


class MockProvider:
    """Serves every API at `url` while it is entered. The `provider` fixture is one.

        provider.default = Reply(tokens=1000)                  # or a function from a `Received` to a `Reply`
        provider.script(Reply(status=429), Reply(drop=True))   # the next valid requests get these first
        ...
        provider.usd, provider.tokens                          # the bill
        provider.requests                                      # each `Received`, in order
        provider.rejections                                    # the messages for those that were not valid

    The base URL is `url + "/v1"` for OpenAI, `url + "/mistral/v1"` for Mistral, and `url` for the others.
    `models.py` has the models and Azure's deployments, and `formats/aws.py` the keys that Bedrock accepts.
    """

    def __init__(self):
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connections = []
        self.reset()

    def reset(self):
        """Forgets the script, the requests and the bill. The ids of responses start again."""
        self.default, self.requests, self._script = Reply(), [], deque()

    def script(self, *replies):
        self._script.extend(replies)

    @property
    def usd(self):
        return sum((request.usd for request in self.requests), Decimal(0))

    @property
    def tokens(self):
        return sum(request.input_tokens + request.output_tokens for request in self.requests)

    @property
    def rejections(self):
        return [request.rejected for request in self.requests if request.rejected]

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket.listen(128)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _answer(self, api, request):
        """Bills before anything is sent, so that the bill is complete when a client returns."""
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
            request.limit = api.limit
            api.validate()
            reply = self._script.popleft() if self._script else self.default
        if callable(reply):
            reply = reply(request)
        answer, usd = generate(api, reply, number)
        if reply.status == 200 or reply.billed:
            request.usd, request.truncated = usd, answer.truncated
            request.input_tokens, request.output_tokens = answer.input, answer.output
        return answer

    def _wait_for(self, event):
        while event is not None and not event.wait(_POLL_SECONDS):
            if self._closed.is_set():
                raise ConnectionAbortedError


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.provider = self.server.provider
        self.provider._connections.append(self.connection)
        with suppress(ConnectionError):  # Either side may close it: that is how a reply is dropped or cut.
            super().handle()

    def log_message(self, *args):
        pass

    def do_POST(self):
        url, raw = urlsplit(self.path), self._read_body()
        headers = {name.lower(): value for name, value in self.headers.items()}
        for wire_format in FORMATS:
            if match := re.fullmatch(wire_format.path, url.path):
                request = Received(url.path, url.query, headers, raw, json.loads(raw))
                return self._serve(wire_format(request, match), request)
        return self._send_json({"error": f"No API at {url.path}"}, Reply(status=404), {})

    def _read_body(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            body = self.rfile.read(length := int(self.headers.get("content-length", 0)))
            if len(body) < length:  # The client was killed.
                raise ConnectionAbortedError
            return body
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _serve(self, api, request):
        try:
            answer = self.provider._answer(api, request)
        except Rejected as error:
            request.rejected = str(error)
            return self._send_error(api, Reply(status=error.status), str(error))
        reply = answer.reply
        self.provider._wait_for(threading.Event() if reply.hang else reply.wait)
        if reply.drop:
            raise ConnectionAbortedError
        if reply.status != 200:
            return self._send_error(api, reply, _describe(reply.status))
        if not api.streams:
            return self._send_json(api.response(answer), reply, api.headers(answer))
        frames = [api.frame(event) for event in api.events(answer)]
        if reply.stream_error:
            frames[len(frames) // 2 :] = [api.error_frame(reply.stream_error, _describe(reply.stream_error))]
        chunks = [b"%x\r\n%b\r\n" % (len(part), part) for part in [*_encode(frames, reply), b""]]
        headers = {"Content-Type": api.stream_type, "Transfer-Encoding": "chunked"}
        return self._send(chunks, reply, headers | api.headers(answer))

    def _send_error(self, api, reply, message):
        self._send_json(
            reply.error or api.error(reply.status, message), reply, api.error_headers(reply.status)
        )

    def _send_json(self, value, reply, headers):
        body = b"".join(_encode([json.dumps(value).encode()], reply))
        halves = [body[: len(body) // 2], body[len(body) // 2 :]]
        self._send(halves, reply, {"Content-Type": "application/json", "Content-Length": len(body)} | headers)

    def _send(self, parts, reply, headers):
        self.send_response_only(reply.status)
        for name, value in (
            headers | ({"Content-Encoding": "gzip"} if reply.gzip else {}) | reply.headers
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        for place, part in enumerate(parts):
            if place == len(parts) // 2:
                self.provider._wait_for(reply.pause)
                if reply.cut:
                    raise ConnectionAbortedError
            self.wfile.write(part)


def _encode(parts, reply):
    if not reply.gzip:
        return parts
    gzip = zlib.compressobj(wbits=31)
    return [*(gzip.compress(part) + gzip.flush(zlib.Z_SYNC_FLUSH) for part in parts), gzip.flush()]


def _describe(status):
    return "Overloaded" if status == 529 else HTTPStatus(status).phrase
