"""How many tokens a prompt holds, with no tokenizer: a bound, a conservative figure and a typical one."""

import math
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import orjson

from governor.util.hashing import SHORT_HISTORY, HashChain, HashChains
from governor.util.large_texts import LargeTexts, MessagesJson
from governor.util.serialization import Payload, canonical_json

BYTES_PER_TOKEN = 4
"""Typical of English. The bound is one token a byte, which no byte-level tokenizer passes."""
MIN_TOKENS_PER_BYTE = 0.3
MAX_COUNTED_BYTES = 2**16
SAMPLE_WINDOWS, WINDOW_BYTES = 256, 64
"""A text over `MAX_COUNTED_BYTES` is estimated from these windows."""
_WINDOW_OFFSETS = [(at + at * (5**0.5 - 1) / 2 % 1) / SAMPLE_WINDOWS for at in range(SAMPLE_WINDOWS)]
"""Even steps could all fall on one column of fixed-width rows, so each is offset by the golden ratio."""
SAMPLE_MARGIN = 1.05
MAX_CACHED_EXTRAS = 8

SAVINGS = {
    # For a byte of the row's class and a next byte of the column's, the eighths of a token that are
    # saved. The columns are in the order of the rows. `benchmarks/estimates.py --fit` prints the digits.
    b"": "0000206000000000",  # any other byte
    b" ": "0722888888888800",
    b"e": "0800008838000300",
    b"a": "0000008008800000",
    b"i": "0008088038058000",
    b"o": "0180888080888000",
    b"t": "8888888888856800",
    b"h": "0388888000000000",
    b"n": "0808080078008800",
    b"s": "5888888808888100",
    b"r": "0888088888088000",
    b"cdflmpu": "0060888808800000",
    b"bgwy": "0800880708800000",
    b'\\":,': "0000085008080800",
    b"\xd0\xd1": "7000000000000000",  # the first byte of a common Cyrillic letter
    string.ascii_uppercase.encode(): "0000000700000001",
}
_CLASS_OF = bytes(next((at for at, row in enumerate(SAVINGS) if byte in row), 0) for byte in range(256))
_EIGHTHS_AS_BITS = bytes(2 ** int(digit) - 1 for row in SAVINGS.values() for digit in row)
CHAT_TEMPLATE_TOKENS = 48
"""What a chat template adds to a prompt. Its marks around each message are fewer than our JSON's."""
TOOL_PREAMBLE_TOKENS = {"anthropic": 600}
"""Providers that explain tools to the model in a long preamble of their own."""


class Tokens(NamedTuple):
    """Three estimates of one count, from the highest to the lowest."""

    bound: int = 0
    conservative: int = 0
    typical: int = 0


def conservative_tokens(text: bytes) -> int:
    """A count that chat models' tokenizers stay under on practically any real text, given as UTF-8.

    It is a token a byte, less a saving for each pair of neighbours that tokenizers usually merge.
    """
    size, margin = len(text), 1.0
    if size > MAX_COUNTED_BYTES:
        starts = [int(offset * size) for offset in _WINDOW_OFFSETS]
        text, margin = b"".join([text[start : start + WINDOW_BYTES] for start in starts]), SAMPLE_MARGIN
    saved = int.from_bytes(class_pairs(text).translate(_EIGHTHS_AS_BITS)).bit_count() / 8
    per_byte = max(1 - saved / (len(text) or 1), MIN_TOKENS_PER_BYTE)
    return min(math.ceil(size * per_byte * margin), size)


def class_pairs(text: bytes) -> bytes:
    """For each byte, the class of the one before it in the high four bits, and its own in the low four."""
    classes = int.from_bytes(text.translate(_CLASS_OF))  # One large integer, so that no loop runs in Python.
    return (classes | classes >> 4).to_bytes(len(text))


UNKNOWN_FILE = Tokens(100_000, 20_000, 10_000)
"""The allowance for input that cannot be read here."""


class Measured(Protocol):
    """An attachment's `AttachmentSize`."""

    def tokens(self, provider: str, model: str) -> Tokens: ...


class Measurable(Protocol):
    """An `Attachment`."""

    def size(self) -> Measured: ...


class _Content(NamedTuple):
    """The running totals of a conversation. They hold for any model."""

    size: int = 0
    conservative: int = 0
    attachments: Mapping[Measured, int] = {}

    def plus(self, size: int, conservative: int, attachments: Iterable[Measurable]) -> "_Content":
        counts = self.attachments
        for attachment in attachments:
            each = attachment.size()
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


_EMPTY, _NO_TOKENS = _Content(), Tokens()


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
    messages: Tokens = Tokens()  # noqa: RUF009
    with_extras: Tokens = Tokens()  # noqa: RUF009
    """Neither uses the provider's count of an earlier prompt, which holds only for the same tools."""

    def set_actual_tokens(self, tokens: int) -> None:
        """Keep the provider's own count, so that the next prompt is only estimated for what it adds."""
        if self._chain is not None:
            self._chain.metadata["counted"] = self._setting, tokens, self.messages

    def record_system_prompt(self, text: str) -> None:
        """Record one that is sent beside the messages, if it is new. The hash stays as it is.

        It comes last and its role first, so that a preview keeps the user's words, and shows what was cut.
        """
        if self._chain is not None and self.payload.data and self._chain.metadata.get("system") != text:
            self._chain.metadata["system"], start = text, self.payload.data[:-1]
            last = b'{"role":"system","content":%b}' % (canonical_json(text) or b"null")
            data = start + b"," * (start != b"[") + last + b"]"
            self.payload = replace(self.payload, data=data, known_hash=self.payload.hash)


class PromptEstimator:
    def __init__(self, texts: LargeTexts | None = None, *, exact: bool = False) -> None:
        """`exact` is as for a `StateHasher`."""
        self._chains = HashChains(texts, exact=exact, watch_edits=True)
        self._extras: dict[bytes, tuple[bytes, Tokens]] = {}

    def measure(
        self,
        messages: list[Any],
        as_data: Callable[[Any], Any],
        uncounted: Callable[[Any], tuple[Sequence[Measurable], int]],
        *,
        provider: str,
        model: str,
        extras: Any,
        transient_bytes: int,
        extra_attachments: Sequence[Measurable] = (),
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
        chain = self._chains.update(messages, as_data)
        if len(messages) > SHORT_HISTORY + 1:  # With a system prompt. No later state will read them again.
            self._chains.texts.clear()
        content = _read_new_messages(chain, messages, as_data, uncounted)
        bound, conservative, typical = own = content.tokens(provider, model)

        sent, beside = self._measure_extras(extras) if extras else (b"", _NO_TOKENS)
        preamble = CHAT_TEMPLATE_TOKENS + (TOOL_PREAMBLE_TOKENS.get(provider, 0) if extras else 0)
        preamble = preamble if template else 0
        if extra_attachments:
            content = _EMPTY.plus(beside.bound, beside.conservative, extra_attachments)
            beside = content.tokens(provider, model)
        bound += beside.bound + preamble
        conservative += beside.conservative + preamble
        typical += beside.typical

        fresh = Tokens(bound, conservative, typical)
        setting = provider, model, sent, beside
        counted = chain.metadata.get("counted")
        if counted is not None and counted[0] == setting:
            # The provider's count only lowers an estimate: server-side tools and compaction inflate it.
            _, actual, then = counted
            bound = min(bound, actual + own.bound - then.bound)
            conservative = min(conservative, actual + own.conservative - then.conservative)
            typical = min(typical, actual + own.typical - then.typical)

        hidden = UNKNOWN_FILE if hidden_input else _NO_TOKENS
        bound += transient_bytes + extra_tokens + hidden.bound
        conservative += transient_bytes + extra_tokens + hidden.conservative
        typical += -(-transient_bytes // BYTES_PER_TOKEN) + extra_tokens + hidden.typical
        conservative = min(max(conservative, typical), bound)
        typical = min(typical, bound)
        return Prompt(
            chain.payload, chain.new_items, bound, conservative, typical, chain, setting, own, fresh
        )

    def _measure_extras(self, extras: Any) -> tuple[bytes, Tokens]:
        """Their JSON and its tokens. The same tools come with call after call, so recent counts are kept."""
        try:  # It is only measured, so a NaN may be written as null.
            data = orjson.dumps(extras, option=orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS)
        except orjson.JSONEncodeError:
            data = canonical_json(extras) or b""
        if (found := self._extras.get(data)) is None:
            if len(self._extras) >= MAX_CACHED_EXTRAS:
                self._extras.clear()
            tokens = Tokens(len(data), conservative_tokens(data), -(-len(data) // BYTES_PER_TOKEN))
            found = self._extras[data] = data, tokens
        return found


def _read_new_messages(
    chain: HashChain,
    messages: list[Any],
    as_data: Callable[[Any], Any],
    uncounted: Callable[[Any], tuple[Sequence[Measurable], int]],
) -> _Content:
    so_far: tuple[int, _Content] = chain.metadata.get("content", (0, _EMPTY))
    read, content = so_far
    if not (unread := messages[read:]):
        return content
    # More than the chain's new items are unread if another thread is still reading those before them.
    if len(unread) == len(chain.new_items):
        encoded, notes = chain.encoded, chain.notes
    else:
        data = canonical_json(list(map(as_data, unread))) or b""
        encoded, notes = MessagesJson(data, data, len(data)), {}
    counted, tokens = notes.get("tokens", (0, 0))
    tokens += conservative_tokens(encoded.hashed[counted:])
    notes["tokens"] = len(encoded.hashed), tokens
    tokens += sum(map(conservative_tokens, encoded.omitted))
    attachments: list[Measurable] = []
    left_out = 0
    for found, size in map(uncounted, unread):
        attachments += found
        left_out += size
    content = content.plus(encoded.size - 1 + left_out, tokens + left_out, attachments)
    chain.metadata["content"] = len(messages), content
    return content
