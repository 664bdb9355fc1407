"""A response as a recording keeps it. Its body is split into JSON values, so that secrets can be found in them."""

import base64
import io
import json
import pkgutil
import re
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from governor_http.framing import parse_json

_KEPT_HEADER = re.compile(r"content-type|x-should-retry|x-amzn-errortype|x-amzn-bedrock-.*|.*request-?id")
"""Those that a client reads. The others may name an account, and `retry-after` would make a replay wait."""
_DATA_PREFIX = re.compile(r"(data: ?)?")
_AWS_STRING_HEADER = 7


@dataclass
class RecordedResponse:
    status: int
    headers: dict[str, str]
    body: bytearray = field(default_factory=bytearray)

    @classmethod
    def start(cls, status: int, headers: Mapping[str, str]) -> Self:
        lowered = ((name.lower(), value) for name, value in headers.items())
        return cls(status, {name: value for name, value in lowered if _KEPT_HEADER.fullmatch(name)})

    def dump(self) -> dict[str, Any]:
        """The keys are stored data. Whatever is under the key `headers` would be redacted."""
        head = {"status": self.status, "fields": self.headers}
        if "amazon.eventstream" in self.headers.get("content-type", ""):
            return {**head, "events": _split_events(bytes(self.body))}
        if isinstance(value := parse_json(bytes(self.body)), dict | list) and self.body.count(b"\n") != 1:
            return {**head, "json": value}
        return {
            **head,
            "lines": [_split_line(line) for line in self.body.decode(errors="replace").split("\n")],
        }

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> Self:
        if "events" in data:
            body = b"".join(map(_join_event, data["events"]))
        elif "lines" in data:
            body = "\n".join(map(_join_line, data["lines"])).encode()
        else:
            body = json.dumps(data["json"]).encode()
        return cls(int(data["status"]), dict(data["fields"]), bytearray(body))

    def for_urllib3(self) -> Any:
        """A response of urllib3, which requests and botocore both depend on."""
        headers = {**self.headers, "content-length": str(len(self.body))}
        response_class = pkgutil.resolve_name("urllib3:HTTPResponse")
        return response_class(io.BytesIO(self.body), headers, self.status, preload_content=False)


# Server-sent events and JSON lines


def _split_line(line: str) -> Any:
    rest = _DATA_PREFIX.sub("", line, count=1)
    value = parse_json(rest)
    return {"prefix": line.removesuffix(rest), "json": value} if isinstance(value, dict) else line


def _join_line(line: Any) -> str:
    return line if isinstance(line, str) else line["prefix"] + json.dumps(line["json"])


# AWS event streams


def _split_events(body: bytes) -> list[dict[str, Any]]:
    buffer = pkgutil.resolve_name("botocore.eventstream:EventStreamBuffer")()
    buffer.add_data(body)
    events = []
    for message in buffer:
        fields = {name: value for name, value in message.headers.items() if isinstance(value, str)}
        match payload := parse_json(message.payload):
            case {"bytes": str(encoded)}:  # InvokeModel wraps the model's own event.
                events.append({"fields": fields, "chunk": parse_json(base64.b64decode(encoded))})
            case _:
                events.append({"fields": fields, "json": payload or {}})
    return events


def _join_event(event: Mapping[str, Any]) -> bytes:
    if "chunk" in event:
        payload = json.dumps(
            {"bytes": base64.b64encode(json.dumps(event["chunk"]).encode()).decode()}
        ).encode()
    else:
        payload = json.dumps(event["json"]).encode()
    fields = ((name.encode(), value.encode()) for name, value in event["fields"].items())
    head = b"".join(
        bytes([len(name)]) + name + struct.pack("!BH", _AWS_STRING_HEADER, len(value)) + value
        for name, value in fields
    )
    prelude = struct.pack(
        "!II", 16 + len(head) + len(payload), len(head)
    )  # with two lengths and two checksums
    return _with_checksum(_with_checksum(prelude) + head + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack("!I", zlib.crc32(data))
