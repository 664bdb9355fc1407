"""How many tokens a prompt holds, with no tokenizer: a bound, a conservative figure and a typical one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from governor.budget.attachments import UNKNOWN_FILE, Attachment, AttachmentSize, size_of
from governor.budget.tokens import BYTES_PER_TOKEN, Tokens, conservative_tokens
from governor.util.hashing import HashChain, HashChains
from governor.util.serialization import Payload, canonical_json, to_payload

__all__ = ["BYTES_PER_TOKEN", "CHAT_TEMPLATE_TOKENS", "Prompt", "PromptEstimator", "conservative_tokens"]

CHAT_TEMPLATE_TOKENS = 48
"""What a chat template adds to a prompt. Its marks around each message are fewer than our JSON's."""
TOOL_PREAMBLE_TOKENS = {"anthropic": 600}
"""Providers that explain tools to the model in a long preamble of their own."""


class _Content(NamedTuple):
    """The running totals of a conversation. They hold for any model."""

    size: int = 0
    conservative: int = 0
    attachments: Mapping[AttachmentSize, int] = {}

    def plus(self, size: int, conservative: int, attachments: Iterable[Attachment]) -> "_Content":
        counts = self.attachments
        for each in map(size_of, attachments):
            counts = {**counts, each: counts.get(each, 0) + 1}
        return _Content(self.size + size, self.conservative + conservative, counts)

    def tokens(self, provider: str, model: str) -> Tokens:
        bound, conservative, typical = self.size, self.conservative, -(-self.size // BYTES_PER_TOKEN)
        for attachment, count in self.attachments.items():
            each = attachment.tokens(provider, model)
            bound += count * each.bound
            conservative += count * each.conservative
            typical += count * each.typical
        return Tokens(bound, conservative, typical)


_EMPTY = _Content()


@dataclass(slots=True)
class Prompt:
    """A model call's input, and its tokens: `typical <= conservative <= bound`."""

    payload: Payload
    new_messages: Sequence[Any]
    """The messages that were not in the last prompt of this conversation."""
    bound: int
    """A token for each byte of text, which no byte-level tokenizer passes."""
    conservative: int
    """At or above what real tokenizers count on practically any real text."""
    typical: int
    _chain: HashChain | None = None
    _setting: tuple[object, ...] = ()
    _content: Tokens = Tokens()  # noqa: RUF009

    def set_actual_tokens(self, tokens: int) -> None:
        """Keep the provider's own count, so that the next prompt is only estimated for what it adds."""
        if self._chain is not None:
            self._chain.metadata["counted"] = self._setting, tokens, self._content


class PromptEstimator:
    def __init__(self) -> None:
        self._chains = HashChains(watch_edits=True)
        self._last_extras = "", 0

    def measure(
        self,
        messages: list[Any],
        as_data: Callable[[Any], Any],
        uncounted: Callable[[Any], tuple[Sequence[Attachment], int]],
        *,
        provider: str,
        model: str,
        extras: Any,
        transient_bytes: int,
        extra_attachments: Sequence[Attachment] = (),
        extra_tokens: int = 0,
        hidden_input: bool = False,
        template: bool = True,
    ) -> Prompt:
        """Estimate a prompt. Only the messages that are new in its conversation are read.

        Args:
            messages: The conversation, as objects or plain data.
            as_data: What the model reads of a message, without the content of its attachments.
            uncounted: A message's attachments, and the bytes that `as_data` leaves out.
            provider: LangChain's name for the provider, or "".
            model: The model's name.
            extras: The system prompt, tools and formats sent along.
            transient_bytes: The size of a last message that the next prompt will not have.
            extra_attachments: The attachments inside `extras`.
            extra_tokens: Input whose tokens are known exactly.
            hidden_input: Whether the provider adds input of unknown size.
            template: Whether a chat template is applied. An embedding call has none.
        """
        chain, _ = self._chains.update(messages, as_data)
        content = _read_new_messages(chain, messages, as_data, uncounted)
        bound, conservative, typical = own = content.tokens(provider, model)

        sent = to_payload(extras) if extras else None
        preamble = CHAT_TEMPLATE_TOKENS + (TOOL_PREAMBLE_TOKENS.get(provider, 0) if sent else 0)
        preamble = preamble if template else 0
        beside = Tokens()
        if sent or extra_attachments:
            size, count = (sent.size, self._conservative_extras(sent)) if sent else (0, 0)
            beside = _EMPTY.plus(size, count, extra_attachments).tokens(provider, model)
        bound += beside.bound + preamble
        conservative += beside.conservative + preamble
        typical += beside.typical

        setting = provider, model, sent and sent.hash, beside
        counted = chain.metadata.get("counted")
        if counted is not None and counted[0] == setting:
            # The provider's count only lowers an estimate: server-side tools and compaction inflate it.
            _, actual, then = counted
            bound = min(bound, actual + own.bound - then.bound)
            conservative = min(conservative, actual + own.conservative - then.conservative)
            typical = min(typical, actual + own.typical - then.typical)

        hidden = UNKNOWN_FILE if hidden_input else Tokens()
        bound += transient_bytes + extra_tokens + hidden.bound
        conservative += transient_bytes + extra_tokens + hidden.conservative
        typical += -(-transient_bytes // BYTES_PER_TOKEN) + extra_tokens + hidden.typical
        conservative = min(max(conservative, typical), bound)
        typical = min(typical, bound)
        return Prompt(chain.payload, chain.new_items, bound, conservative, typical, chain, setting, own)

    def _conservative_extras(self, sent: Payload) -> int:
        """The same tools come with call after call, so the last count is kept."""
        digest, count = self._last_extras
        if digest != sent.hash:
            count = sent.size if sent.data is None else conservative_tokens(sent.data)
            self._last_extras = sent.hash, count
        return count


def _read_new_messages(
    chain: HashChain,
    messages: list[Any],
    as_data: Callable[[Any], Any],
    uncounted: Callable[[Any], tuple[Sequence[Attachment], int]],
) -> _Content:
    so_far: tuple[int, _Content] = chain.metadata.get("content", (0, _EMPTY))
    read, content = so_far
    if not (unread := messages[read:]):
        return content
    # More than the chain's new items are unread if another thread is still reading those before them.
    is_encoded = len(unread) == len(chain.new_items)
    text = (chain.payload.data if is_encoded else canonical_json(list(map(as_data, unread)))) or b""
    attachments: list[Attachment] = []
    left_out = 0
    for found, size in map(uncounted, unread):
        attachments += found
        left_out += size
    content = content.plus(len(text) - 1 + left_out, conservative_tokens(text) + left_out, attachments)
    chain.metadata["content"] = len(messages), content
    return content
