"""The parts of a prompt that are not text, and the tokens that they may take."""

from typing import Literal, NamedTuple


class Attachment(NamedTuple):
    kind: Literal["image", "file", "audio", "video"]
    data: str | bytes | None = None
    """Its content as bytes, base64 or a data URL. `None` if the provider fetches it."""
    mime_type: str | None = None
    low_detail: bool = False
