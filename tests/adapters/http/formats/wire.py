"""Builds a request as the transport hook does. Nothing is sent."""

import re
from copy import deepcopy
from urllib.parse import urlsplit

from governor_http.formats import FORMATS

HI = [{"role": "user", "content": "hi"}]


def parse(address, body):
    url = urlsplit(address)
    matching = (each for each in FORMATS if re.search(each.path, url.path))
    return next(filter(None, (each.parse(url, deepcopy(body)) for each in matching)), None)


def read(request, *events):
    for event in events:
        request.read(event)
    return request.response


def clamped(request, tokens):
    request.set_limit(tokens)
    return request.body


def attachments(request):
    def walk(value):
        if isinstance(value, dict) and (found := request.attachment_in(value)):
            yield found
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from walk(item)

    return list(walk([list(request.messages), dict(request.extras)]))
