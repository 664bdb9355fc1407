"""What Bedrock's APIs share: SigV4 signatures, event streams and errors."""

import hmac
import json
import re
import struct
from hashlib import sha256
from urllib.parse import quote, unquote
from zlib import crc32

from tests.support.providers.formats.base import Rejected, WireFormat

ACCESS_KEY, SECRET_KEY, REGION = "dummy-access-key", "dummy-secret-key", "us-east-1"

_AUTHORIZATION = r"AWS4-HMAC-SHA256 Credential=[^/]+/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
_ERRORS = {
    400: "Validation",
    403: "InvalidSignature",
    404: "ResourceNotFound",
    408: "ModelTimeout",
    429: "Throttling",
    503: "ServiceUnavailable",
}


class BedrockFormat(WireFormat):
    stream_type = "application/vnd.amazon.eventstream"

    @property
    def model(self):
        return unquote(self.match["model"])

    @property
    def streams(self):
        return bool(self.match["stream"])

    def validate(self):
        if not _is_signed(self.request):
            raise Rejected(
                "The request signature we calculated does not match the signature you provided.", 403
            )
        super().validate()

    def frame(self, event):
        [(name, payload)] = event.items()
        return _message({":message-type": "event", ":event-type": name}, payload)

    def error(self, status, message):
        return {"message": message}

    def error_headers(self, status):
        return {"x-amzn-ErrorType": _exception(status)}

    def error_frame(self, status, message):
        name = _exception(status)
        headers = {":message-type": "exception", ":exception-type": name[0].lower() + name[1:]}
        return _message(headers, {"message": message})


def _exception(status):
    return f"{_ERRORS.get(status, 'InternalServer')}Exception"


def _is_signed(request):
    if not (match := re.fullmatch(_AUTHORIZATION, request.headers.get("authorization", ""))):
        return False
    scope, names, signature = match.groups()
    headers = "".join(
        f"{name}:{' '.join(request.headers.get(name, '').split())}\n" for name in names.split(";")
    )
    canonical = ["POST", quote(request.path), request.query, headers, names, sha256(request.raw).hexdigest()]
    digest = sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{SECRET_KEY}".encode()
    for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{digest}"]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


def _message(headers, payload):
    """A prelude, headers of type 7 (string) and the payload. The prelude and the whole each end in a checksum."""
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in (headers | {":content-type": "application/json"}).items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = prelude + struct.pack(">I", crc32(prelude)) + head + body
    return message + struct.pack(">I", crc32(message))
