"""The documented output limits of well-known models.

A request is not clamped when its hold covers the limit, so no figure here may be too low. For that reason
the table has no open-weight models, whose limits depend on the host, and no versions yet to be released.
"""

import re
from functools import lru_cache

_LIMITS = {
    r"gpt-3-5-turbo(-0125|-1106)?|gpt-4-turbo(-preview)?|gpt-4o-2024-05-13": 4_096,
    r"gpt-4(-0613)?": 8_192,
    r"gpt-4o(-mini)?(-audio-preview|-search-preview)?|chatgpt-4o|gpt-5(-[1-3])?-chat": 16_384,
    r"gpt-4-1(-mini|-nano)?": 32_768,
    r"o1(-pro)?|o3(-mini|-pro)?|o4-mini": 100_000,
    r"gpt-5-pro": 272_000,
    r"gpt-5(-[1-6])?(-mini|-nano|-pro|-codex(-mini|-max)?)?": 128_000,
    r"gpt-(5-6|6(-[1-3])?)-(astra|luna|sol|terra)": 128_000,
    r"claude-3-(haiku|sonnet|opus)": 4_096,
    r"claude-3-5-(haiku|sonnet)": 8_192,
    r"claude-opus-4(-[01])?": 32_000,
    r"claude-sonnet-4(-0)?|claude-(haiku|sonnet|opus)-4-5": 64_000,
    r"claude-3-7-sonnet|claude-(sonnet|opus)-4-[6-8]|claude-(haiku|sonnet|opus|fable)-5(-[1-6])?": 128_000,
    r"gemini-(1-5-(flash|pro)|2-0-flash(-lite)?)(-00[12])?": 8_192,
    r"gemini-(2-5|3(-[1-8])?)-(pro|flash|flash-lite)(-preview)?": 65_536,
    r"nova-(micro|lite|pro)": 10_000,
}
"""By a pattern for the whole name, with hyphens for dots. The first match applies."""
_PREFIX = re.compile(r"^(.*/)?([a-z_-]+[.:])*")
"""A gateway's route, an ARN, or a region and maker, as in `us.anthropic.`."""
_SUFFIX = re.compile(r"(-latest|[-@]20\d\d-?\d\d-?\d\d)?(-v\d(:\d)?)?$")


@lru_cache(maxsize=256)
def max_output_tokens(model: str) -> int | None:
    """The most tokens, reasoning included, that one reply of this model can have. `None` if it is not known."""
    name = _PREFIX.sub("", model.strip().lower()).replace(".", "-")
    for each in (name, _SUFFIX.sub("", name)):
        for pattern, limit in _LIMITS.items():
            if re.fullmatch(pattern, each):
                return limit
    return None
