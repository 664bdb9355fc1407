"""The parts of a prompt that are not text, and the tokens that they may take."""

import base64
import re
from functools import lru_cache
from typing import Literal, NamedTuple
from urllib.parse import unquote_to_bytes

from governor.budget.estimates import BYTES_PER_TOKEN, UNKNOWN_FILE, Tokens, conservative_tokens
from governor.budget.pdf import count_pages

_IMAGES = {
    # The first pattern found in "provider/model" gives an image, and an image in low detail.
    r"gpt-4o-mini": (Tokens(48_169, 48_169, 25_501), Tokens(2_833, 2_833, 2_833)),
    r"gpt-4\.1-(mini|nano)|gpt-5-(mini|nano)|\bo4-mini": (Tokens(3_779, 3_779, 1_500), None),
    r"gpt-4|gpt-5(\.1)?(?![.\d])|\bo[13]\b": (Tokens(1_445, 1_445, 765), Tokens(85, 85, 85)),
    r"claude-3|claude-\w+-4(-[0156]|-\d{8}|@|$)": (Tokens(1_640, 1_640, 1_000), None),
    r"claude|anthropic": (Tokens(4_784, 4_784, 1_500), None),
    r"gemini": (Tokens(4_386, 2_322, 1_120), None),
}
_OTHER_IMAGE = Tokens(16_384, 6_000, 1_000)
_PAGE_TEXT = Tokens(6_000, 2_000, 700)
_GEMINI_PAGE = Tokens(1_120, 1_120, 560)
"""Gemini counts a page as one image, and does not bill its text."""
_BYTES_PER_TOKEN = {
    # At 32 tokens a second of audio, and 300 of video.
    "audio": (24, 125, 500),  # 6, 32 and 128 kbit/s
    "wav": (250, 500, 1_000),  # 64, 128 and 256 kbit/s
    "video": (20, 100, 800),  # 48, 240 and 1,920 kbit/s
}
_MIN_MEDIA_TOKENS = {"audio": 32, "wav": 32, "video": 300}
_TEXT_TYPE = re.compile(r"^text/|(^|[/+-])(json|xml|yaml|csv|javascript|txt|md|html)(;|$)")


class Attachment(NamedTuple):
    kind: Literal["image", "file", "audio", "video"]
    data: str | bytes | None = None
    """Its content as bytes, base64 or a data URL. `None` if the provider fetches it."""
    mime_type: str | None = None
    low_detail: bool = False

    def size(self) -> "AttachmentSize":
        return size_of(self)


class AttachmentSize(NamedTuple):
    """What is kept of an attachment: enough to estimate it for any model."""

    images: int = 0
    low_detail: bool = False
    pages: int = 0
    fixed: Tokens = Tokens()

    def tokens(self, provider: str, model: str) -> Tokens:
        if self.images:
            return _image_tokens(provider, model, self.low_detail)
        if self.pages:
            return Tokens(*(self.pages * each for each in _page_tokens(provider, model)))
        return self.fixed


def size_of(attachment: Attachment) -> AttachmentSize:
    """Read what can be known of an attachment. Malformed content gets the allowance of an unknown file."""
    kind, data, mime_type, low_detail = attachment
    if isinstance(data, str) and data.startswith("data:"):
        mime_type = mime_type or data[5:100].partition(",")[0]
    mime_type = str(mime_type or "").lower()
    family = mime_type.partition("/")[0] if kind == "file" else kind
    if family == "image":
        return AttachmentSize(images=1, low_detail=low_detail)
    if not data or not isinstance(data, str | bytes) or _is_url(data):
        return AttachmentSize(fixed=UNKNOWN_FILE)
    if family in ("audio", "video"):
        size = len(data) if isinstance(data, bytes) else len(data) * 3 // 4
        family = "wav" if family == "audio" and "wav" in mime_type else family
        least = _MIN_MEDIA_TOKENS[family]
        return AttachmentSize(fixed=Tokens(*(least + size // each for each in _BYTES_PER_TOKEN[family])))
    content = _decode(data)
    if content is not None and b"%PDF-" in content[:1024] and family != "text":
        pages = count_pages(content)
        return AttachmentSize(pages=pages) if pages else AttachmentSize(fixed=UNKNOWN_FILE)
    if _TEXT_TYPE.search(mime_type):
        if content is None:
            content = str(data).encode(errors="replace")
        conservative = conservative_tokens(content)
        typical = min(conservative, -(-len(content) // BYTES_PER_TOKEN))
        return AttachmentSize(fixed=Tokens(len(content), conservative, typical))
    return AttachmentSize(fixed=UNKNOWN_FILE)


def _is_url(data: str | bytes) -> bool:
    return isinstance(data, str) and re.match(r"[a-z][a-z0-9]{1,8}://\S*\Z", data) is not None


def _decode(data: str | bytes) -> bytes | None:
    if isinstance(data, bytes):
        return data
    try:
        if data.startswith("data:"):
            header, _, data = data.partition(",")
            if not header.endswith(";base64"):
                return unquote_to_bytes(data)
        # Google's SDK uses the URL-safe alphabet, and some encoders wrap lines.
        data = data.replace("\n", "").replace("\r", "")
        return base64.b64decode(data + "=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError:
        return None


@lru_cache(maxsize=256)
def _image_tokens(provider: str, model: str, low_detail: bool) -> Tokens:
    name = f"{provider}/{model}".lower()
    full, low = next((found for key, found in _IMAGES.items() if re.search(key, name)), (_OTHER_IMAGE, None))
    return low if low_detail and low else full


def _page_tokens(provider: str, model: str) -> Tokens:
    """Most providers give the model both the text of a page and a picture of it."""
    if "gemini" in model:
        return _GEMINI_PAGE
    image = _image_tokens(provider, model, False)
    bound, conservative, typical = _PAGE_TEXT
    return Tokens(bound + image.bound, conservative + image.typical, typical + image.typical)
