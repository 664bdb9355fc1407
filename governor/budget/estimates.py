"""How many tokens a prompt holds, with no tokenizer: a bound, and a typical figure."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from governor.util.hashing import HashChain, HashChains
from governor.util.serialization import Payload, to_payload

BYTES_PER_TOKEN = 4
"""Typical of English. The bound is one token a byte, which no byte-level tokenizer passes."""
CHAT_TEMPLATE_TOKENS = 48
"""What a chat template adds to a prompt. Its marks around each message are fewer than our JSON's."""
TOOL_PREAMBLE_TOKENS = {"anthropic": 600}
"""Providers that explain tools to the model in a long preamble of their own."""
IMAGE_TOKENS = (6_000, 1_000)
FILE_TOKENS = (100_000, 10_000)
"""The bound and the typical figure allowed for an attachment, whose size says little about its tokens."""
IMAGE_MULTIPLIERS = {"gpt-4o-mini": 34}
"""Models that count an image as many times more tokens."""


@dataclass(slots=True)
class Prompt:
    payload: Payload
    new_messages: Sequence[Any]
    """The messages that were not in the last prompt of this conversation."""
    bound: int
    typical: int
    _chain: HashChain
    _setting: tuple[object, ...]
    _totals: tuple[int, int, int]

    def set_actual_tokens(self, tokens: int) -> None:
        """Keep the provider's own count, so that the next prompt is only estimated for what it adds."""
        self._chain.metadata["counted"] = self._setting, tokens, self._totals


class PromptEstimator:
    def __init__(self) -> None:
        self._chains = HashChains(watch_edits=True)

    def measure(
        self,
        messages: list[Any],
        as_data: Callable[[Any], Any],
        uncounted: Callable[[Any], tuple[int, int, int]],
        *,
        provider: str,
        model: str,
        extras: Any,
        transient_bytes: int,
    ) -> Prompt:
        """`uncounted` counts a message's images, files and bytes that `as_data` leaves out.

        `extras` are the tools and formats sent along, and `transient_bytes` is the size of a last
        message that the next prompt will not have.
        """
        chain, grown = self._chains.update(messages, as_data)
        totals = chain.metadata.get("uncounted", (0, 0, 0))
        for message in chain.new_items if grown else ():
            totals = tuple(map(operator.add, totals, uncounted(message)))
        chain.metadata["uncounted"] = totals
        images, files, size = current = totals[0], totals[1], totals[2] + chain.size
        sent = to_payload(extras)
        setting = (provider, model, sent.hash)
        counted = chain.metadata.get("counted")
        if counted is not None and counted[0] == setting:
            base, preamble = counted[1], 0
            images, files, size = map(operator.sub, current, counted[2])
        else:
            base, size = 0, size + (sent.size if extras else 0)
            preamble = CHAT_TEMPLATE_TOKENS + (TOOL_PREAMBLE_TOKENS.get(provider, 0) if extras else 0)
        size += transient_bytes
        if images:
            images *= next((times for name, times in IMAGE_MULTIPLIERS.items() if name in model), 1)
        bound = base + preamble + size + images * IMAGE_TOKENS[0] + files * FILE_TOKENS[0]
        typical = base + -(-size // BYTES_PER_TOKEN) + images * IMAGE_TOKENS[1] + files * FILE_TOKENS[1]
        return Prompt(chain.payload, chain.new_items, bound, typical, chain, setting, current)
