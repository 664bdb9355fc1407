"""An OpenAI-compatible chat completions server on loopback, for tests with a real ChatOpenAI."""

import json
import re
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from langchain_openai import ChatOpenAI

# Replies name a dated snapshot of the model, as OpenAI's do.
_DATE = "2024-08-06"
_DATES = {"gpt-4o-mini": "2024-07-18", "gpt-4.1": "2025-04-14", "gpt-5": "2025-08-07"}


@dataclass
class Reply:
    """One answer. A string, a tool call or a list of tool calls will do in its place."""

    text: str | None = None
    # {"name": ..., "args": a dict or a raw string, "id": optional}, as `call(...)` makes them
    calls: list = field(default_factory=list)
    status: int = 200
    code: str | None = None  # of an error, such as insufficient_quota
    headers: dict = field(default_factory=dict)
    delay: float = 0
    wait: threading.Event | None = None  # answer once this is set
    drop: bool = False  # close the connection without an answer, having billed
    cut: bool = False  # close it half way through the answer, having billed
    usage: dict = field(default_factory=dict)  # replaces or adds to the counted usage
    extra: dict = field(default_factory=dict)  # more fields of the response, such as service_tier


@dataclass
class Billed:
    input: int = 0
    output: int = 0
    calls: int = 0

    @property
    def total(self):
        return self.input + self.output


class OpenAIServer:
    """Gives `replies` in order, or what the function `replies` returns for each request's body.

    An item of the list may be such a function too. A token is four bytes.
    With `stream_usage=False` a stream never reports usage, even if asked to.
    """

    def __init__(self, replies, *, stream_usage=True):
        self.requests = []
        self.billed = Billed()
        self.stream_usage = stream_usage
        self._replies = replies if callable(replies) else list(replies)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connections = set()
        self._http = _Listener(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def model(self, **kwargs):
        return ChatOpenAI(**{"model": "gpt-4o", "base_url": self.url, "api_key": "none"} | kwargs)

    def _take(self, body):
        with self._lock:
            self.requests.append(body)
            number = len(self.requests)
        if callable(self._replies):
            reply = self._replies
        elif number <= len(self._replies):
            reply = self._replies[number - 1]
        else:
            reply = Reply(f"The server has no reply for request {number}.", status=400)
        if callable(reply):
            reply = reply(body)
        if isinstance(reply, str):
            reply = Reply(reply)
        elif not isinstance(reply, Reply):
            reply = Reply(calls=reply if isinstance(reply, list) else [reply])
        return number, reply

    def _pause(self, reply):
        self._closed.wait(reply.delay)
        while reply.wait and not reply.wait.wait(0.02) and not self._closed.is_set():
            pass

    def _bill(self, usage):
        with self._lock:
            self.billed.input += usage["prompt_tokens"]
            self.billed.output += usage["completion_tokens"]
            self.billed.calls += 1


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        connections = self.server.owner._connections
        connections.add(self.connection)
        with suppress(ConnectionError):  # the client gave up
            super().handle()
        connections.discard(self.connection)

    def do_POST(self):
        server = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        number, reply = server._take(body)
        if reply.status != 200:
            server._pause(reply)
            error = {"message": reply.text or "Scripted error.", "type": reply.code, "code": reply.code}
            self._send(reply, "application/json", [json.dumps({"error": error})])
            return
        completion = _completion(number, body, reply)
        server._bill(completion["usage"])  # before the pause: a client that stops waiting still pays
        server._pause(reply)
        if reply.drop:
            self.close_connection = True
        elif body.get("stream"):
            usage = server.stream_usage and (body.get("stream_options") or {}).get("include_usage")
            events = [*map(json.dumps, _chunks(completion, usage)), "[DONE]"]
            self._send(reply, "text/event-stream", [f"data: {event}\n\n" for event in events])
        else:
            text = json.dumps(completion)
            self._send(reply, "application/json", [text[:20], text[20:]])

    def _send(self, reply, content_type, parts):
        self.send_response(reply.status)
        headers = {"Content-Type": content_type, "Transfer-Encoding": "chunked"} | reply.headers
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        parts = parts[: len(parts) // 2] if reply.cut else [*parts, ""]
        self.wfile.write("".join(f"{len(part):x}\r\n{part}\r\n" for part in parts).encode())
        self.close_connection |= reply.cut


def _completion(number, body, reply):
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    room = 4 * int(limit) if limit else 2**62
    written = 0

    def write(text):
        nonlocal written
        data = text.encode(errors="replace")
        kept = data[: max(room - written, 0)]
        written += len(data)
        return text if kept == data else kept.decode(errors="ignore")

    message = {"role": "assistant", "content": reply.text and write(reply.text)}
    for index, call in enumerate(reply.calls):
        args = call["args"] if isinstance(call["args"], str) else json.dumps(call["args"])
        if write(call["name"]) == call["name"]:
            function = {"name": call["name"], "arguments": write(args)}
            call_id = call.get("id") or f"call_{number}_{index}"
            message.setdefault("tool_calls", []).append(
                {"id": call_id, "type": "function", "function": function}
            )
    finish = "length" if written > room else "tool_calls" if reply.calls else "stop"
    prompt = json.dumps([body.get("messages"), body.get("tools")], ensure_ascii=False, separators=",:")
    usage = {
        "prompt_tokens": -(-len(prompt.encode(errors="replace")) // 4),
        "completion_tokens": -(-min(written, room) // 4),
    } | reply.usage
    model = body.get("model", "gpt-4o")
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 1,
        "model": model
        if re.search(r"\d{4}$|\d{4}-\d\d-\d\d$", model)
        else f"{model}-{_DATES.get(model, _DATE)}",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"total_tokens": usage["prompt_tokens"] + usage["completion_tokens"]} | usage,
    } | reply.extra


def _chunks(completion, with_usage):
    [choice] = completion["choices"]
    message = choice["message"]
    head = {key: value for key, value in completion.items() if key != "usage"}
    head["object"] = "chat.completion.chunk"
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"content": word} for word in re.findall(r"\S+\s*|\s+", message["content"] or "")]
    for index, call in enumerate(message.get("tool_calls", [])):
        name, args = call["function"]["name"], call["function"]["arguments"]
        deltas.append({"tool_calls": [call | {"index": index, "function": {"name": name, "arguments": ""}}]})
        for part in (args[: len(args) // 2], args[len(args) // 2 :]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": part}}]})
    for delta in deltas:
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": completion["usage"]}
