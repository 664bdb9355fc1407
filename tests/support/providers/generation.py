"""What the mock's model writes, and what that costs."""

import json

from tests.support.providers.formats.base import CHARACTERS_PER_TOKEN, Answer
from tests.support.providers.models import MODELS


def filler(tokens):
    """The text of `Reply(tokens=tokens)`."""
    return ("Fog and sun all day." * (tokens // 5 + 1))[: tokens * CHARACTERS_PER_TOKEN]


def generate(api, reply, number):
    """Returns the `Answer` to a valid request, and its cost in USD."""
    name = reply.model or api.model
    model = MODELS[name]
    text = reply.text if reply.text is not None else "" if reply.tool else filler(reply.tokens)
    tool, arguments = reply.tool or (None, "")
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)

    limit = api.limit or model.max_output
    wanted = reply.reasoning + -(-len(text + arguments) // CHARACTERS_PER_TOKEN)
    reasoning = min(reply.reasoning, limit)
    room = (limit - reasoning) * CHARACTERS_PER_TOKEN
    arguments = arguments[: max(0, room - len(text))]
    answer = Answer(
        reply=reply,
        id=f"{number:06}",
        model=model.served_as or name,
        text=text[:room],
        tool=tool if arguments else None,
        arguments=arguments,
        truncated=api.choices > 0 and wanted > limit,
        input=max(api.input_tokens(), reply.cache_read + reply.cache_write + reply.cache_write_1h),
        output=min(wanted, limit) * api.choices,
        reasoning=reasoning * api.choices,
    )
    cached = {rate: getattr(reply, rate) for rate in ("cache_read", "cache_write", "cache_write_1h")}
    return answer, model.cost(input=answer.uncached, output=answer.output, **cached) + reply.fee
