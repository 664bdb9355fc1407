"""How a test scripts the mock's answer to one request."""

import threading
from dataclasses import dataclass, field
from decimal import Decimal


@dataclass(frozen=True)
class Reply:
    """What the model wants to write, and what goes wrong. The request's limit cuts the output short.

    The output is `reasoning` hidden tokens, then the text, then the tool call. A token is four characters.
    """

    text: str | None = None
    tokens: int = 20  # of filler text, if there is neither `text` nor `tool`
    tool: tuple[str, dict | str] | None = None  # its name and arguments; text is sent as it is
    reasoning: int = 0

    # Parts of the input. They are reported in the API's own way and billed at their own rates.
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0

    model: str | None = None  # a key of MODELS that answers and is billed, in place of the one asked for
    usage: dict | None = field(default_factory=dict)  # more fields of the usage object; None omits the object
    extra: dict = field(default_factory=dict)  # more fields of the response, such as service_tier
    fee: Decimal = Decimal(0)  # USD added to the bill, for what `usage` or `extra` reports
    headers: dict = field(default_factory=dict)
    gzip: bool = False

    status: int = 200
    error: dict | None = None  # the body for that status, in place of the API's usual one
    billed: bool = False  # bill in spite of that status, as when a gateway times out

    # Each of these is billed in full.
    hang: bool = False  # never answer, so that the client times out
    drop: bool = False  # close the connection without an answer
    cut: bool = False  # close it half way through the body
    stream_error: int | None = None  # end a stream half way, with the API's error event for this status
    wait: threading.Event | None = None  # answer once this is set
    pause: threading.Event | None = None  # send the second half of the body once this is set
