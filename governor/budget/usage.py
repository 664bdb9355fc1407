"""What a model call used, and how to read that from a provider's response."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Usage:
    """What one call used. The token details are parts of `input` and `output`."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0
    cache_write_1h: int = 0  # a part of cache_write
    input_audio: int = 0
    output_audio: int = 0
    web_searches: int = 0
    tier: str | None = None
    input_image: int = 0
    input_video: int = 0
    output_image: int = 0
    output_video: int = 0
    cache_audio_read: int = 0  # a part of both cache_read and input_audio
    cache_image_read: int = 0  # a part of both cache_read and input_image
    output_citation: int = 0
    storage_searches: int = 0


_FIELDS = {
    "input_tokens": "input",
    "output_tokens": "output",
    "cache_read_tokens": "cache_read",
    "cache_write_tokens": "cache_write",
    "output_reasoning_tokens": "reasoning",
    "cache_write_1h_tokens": "cache_write_1h",
    "input_audio_tokens": "input_audio",
    "output_audio_tokens": "output_audio",
    "web_searches": "web_searches",
    "input_image_tokens": "input_image",
    "input_video_tokens": "input_video",
    "output_image_tokens": "output_image",
    "output_video_tokens": "output_video",
    "cache_audio_read_tokens": "cache_audio_read",
    "cache_image_read_tokens": "cache_image_read",
    "output_citation_tokens": "output_citation",
}
"""genai-prices' name for each count, and ours."""


def extract_usage(response: Mapping[str, Any], provider: str, flavor: str = "default") -> Usage | None:
    """The usage in a raw response, by genai-prices' extractor for this provider id and API flavor.

    Returns `None` if it has none, or only zeros, which a server reports when it has not counted.
    """
    from genai_prices.data_snapshot import get_snapshot

    # Unlike genai_prices.extract_usage, the provider's own method does not need the model to be listed.
    extractor = get_snapshot().find_provider(None, provider, None)
    try:
        counts = vars(extractor.extract_usage(response, api_flavor=flavor)[1])
    except (ValueError, AttributeError, ArithmeticError):
        return None
    known: dict[str, Any] = {_FIELDS[key]: int(count) for key, count in counts.items() if key in _FIELDS}
    usage = Usage(**{"input": 0, "output": 0, **known})
    return usage if usage.input or usage.output else None
