"""What each server has rejected of Governor's changes to a request, so that it is not asked again."""

import functools
import re
from dataclasses import dataclass

from governor_http.formats.base import ApiRequest

_LARGE_NUMBER = re.compile(r"(?<![\w.-])[1-9]\d{3,6}(?![\w-])")


@dataclass
class ServerLimits:
    maximum: int | None = None
    """The model cannot write more tokens than this."""
    rejects_stream_options: bool = False

    def is_above_maximum(self, limit: int) -> bool:
        return self.maximum is not None and limit >= self.maximum


@functools.lru_cache(maxsize=1024)
def _limits_of(address: str, model: str | None) -> ServerLimits:
    return ServerLimits()


def known_for(api: ApiRequest) -> ServerLimits:
    return _limits_of(api.url.netloc, api.model)


def learn(api: ApiRequest, message: str, added_limit: int | None, added_usage: bool) -> bool:
    """Returns whether the message rejects something that was added to the request, and that can be left out."""
    known = known_for(api)
    if added_usage and re.search("stream_options|include_usage", message):
        known.rejects_stream_options = True
        return True
    if added_limit is None or "token" not in message.lower():
        return False
    # Servers name their maximum first, apart from the value that they were sent.
    stated = next((each for each in map(int, _LARGE_NUMBER.findall(message)) if each != added_limit), None)
    if stated is None or (
        stated > added_limit and not re.search("context|max_model_len|max_new_tokens", message)
    ):
        return False
    known.maximum = stated if stated <= added_limit else known.maximum
    return True
