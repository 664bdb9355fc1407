"""The status that an error in a body or stream would have had as a response of its own."""

from typing import Any

from governor_http.formats.base import Json, ProviderError
from governor_http.formats.values import as_count, as_dict

_STATUSES = {
    429: ("ratelimit", "throttling", "quota", "resourceexhausted", "toomanyrequests"),
    529: ("overloadederror",),
    503: ("unavailable", "overloaded", "slowdown"),
    504: ("timeout", "deadlineexceeded"),
    401: ("authentication", "unauthenticated", "invalidapikey"),
    402: ("billing",),
    403: ("permission", "accessdenied"),
    404: ("notfound",),
    413: ("toolarge",),
    400: ("invalid", "validation", "contextlength", "contentfilter", "policy", "image", "mismatch"),
}
"""By a part of the error's code or type, in lower case and without underscores."""


def provider_error(event: Json, error: Any, name: str = "") -> ProviderError:
    """`error` is the part of `event` that describes it. One of an unknown kind is taken to be the server's."""
    labels = [name, *map(as_dict(error).get, ("originalStatusCode", "code", "status_code", "status", "type"))]
    if status := next((code for code in map(as_count, labels) if 400 <= code < 600), None):
        return ProviderError(status, event)
    text = " ".join(label for label in labels if isinstance(label, str)).lower().replace("_", "")
    status = next((code for code, words in _STATUSES.items() if any(word in text for word in words)), 500)
    return ProviderError(status, event)
