"""What each provider's API has to say about a request and its response. A subclass does no I/O."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self
from urllib.parse import SplitResult

from governor.adapter import Attachment, Usage
from governor_http.formats.limits import OutputLimit
from governor_http.formats.values import as_json, as_text

Json = dict[str, Any]

USUAL_SEARCHES = 5
"""How many searches to hold for when a request allows any number."""
_STANDARD_TIERS = frozenset({"auto", "default", "standard", "standard_only", "on_demand", "unspecified"})


class ProviderError(Exception):
    """An error in a response's status, body or stream, with the attributes that failures are classified by."""

    def __init__(self, status_code: int, body: Any, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(f"HTTP {status_code}: {body}")
        self.status_code, self.body, self.headers = status_code, body, headers or {}


@dataclass
class ResponseData:
    """What has been read of a response so far."""

    id: str | None = None
    model: str | None = None
    usage: Usage | None = None
    """The latest totals that the provider has reported."""
    usage_is_final: bool = False
    """They cover all the output, which those at the start of a stream do not."""
    unlimited_output: int = 0
    """The output that only the total includes."""
    pending: bool = False
    """Its cost cannot be read from it, as when the provider has only queued the request."""
    truncated: bool = False
    """The output reached its limit."""
    text: list[str] = field(default_factory=list)
    """The pieces of the answer, in order."""
    other_output: list[str] = field(default_factory=list)
    """The pieces of whatever else is billed as output: reasoning, and the arguments of tool calls."""
    tool_calls: list[tuple[str | None, str]] = field(default_factory=list)
    """The id and name of each call that the client is asked to make."""
    arguments: dict[int, list[str]] = field(default_factory=dict)
    """By its place in `tool_calls`, the pieces of each call's JSON. A call that takes free text has no entry."""
    error: ProviderError | None = None
    """One that came after a good status. Its `status_code` is the one that it would have had."""


class ApiRequest:
    """One request in one API's format. It is built from a body that it may change."""

    path: ClassVar[str]
    """A regular expression that is searched for in the URL's path."""
    provider: str
    """Whose format it is, by LangChain's name for the provider. The URL or the model may show another to bill."""
    embeds = False
    model: str | None = None
    streams = False
    messages: Sequence[Any] = ()
    """The part of the input that the next turn of a conversation extends."""
    extras: Mapping[str, Any] = {}
    """All other input: system prompts, tools and output schemas."""
    input_tokens = 0
    """Input that is sent as token ids, and so is not in `messages`."""
    continues: str | None = None
    """The id of a response, conversation or cache whose content the provider adds to the input."""
    max_tokens: int | None = None
    """The limit on each choice's output that the request sets."""
    clampable = True
    """Whether `set_limit` can limit the output."""
    min_tokens = 1
    """The lowest limit with which the request can be made valid."""
    choices = 1
    tier: str | None = None
    billed_as: frozenset[str] = frozenset()
    """The fields of `Usage` with rates of their own that the request may be billed under, such as `cache_write`."""
    web_searches = 0
    """The searches to hold for."""
    _limit: OutputLimit | None = None
    _served_tier: str | None = None

    def __init__(self, url: SplitResult, body: Json) -> None:
        self.url, self.body, self.response = url, body, ResponseData()
        self._call_places: dict[str, int] = {}

    @classmethod
    @abstractmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        """`None` unless the body has this API's shape. The path is already known to match."""

    # The request

    def attachment_in(self, block: Json) -> Attachment | None:
        """The attachment that an object anywhere inside a message or the extras is, if it is one."""
        return None

    def set_limit(self, tokens: int) -> None:
        """Lower the output limit in `body`, and whatever else must change for the request to stay valid."""
        if self._limit:
            self._limit.lower(tokens)

    def _use_limit(self, limit: OutputLimit) -> None:
        self._limit, self.max_tokens, self.min_tokens = limit, limit.tokens, limit.min_tokens

    def request_usage(self) -> bool:
        """Have a stream report its usage. Returns whether `body` had to change."""
        return False

    def is_usage_only(self, event: Json) -> bool:
        """Whether a stream has this event only because of `request_usage`."""
        return False

    # The response

    @abstractmethod
    def read(self, event: Json) -> None:
        """Update `response` from a whole body with a good status, or from one event of a stream.

        An event of an AWS event stream comes as `{event type: payload}`. Of a very large body, only
        the members named in `SUMMARY_KEYS` are given, all at the top level, wherever they were found.
        """

    def read_headers(self, headers: Mapping[str, str]) -> None:
        """Update `response` from the headers, whose names are in lower case. They come before the body."""

    def _identify(self, id: Any, model: Any = None, tier: Any = None) -> None:
        """Keep those of the response's id, model and service tier that an event gives."""
        self.response.id = self.response.id or as_text(id)
        self.response.model = as_text(model) or self.response.model
        self._served_tier = as_text(tier) or self._served_tier

    def _add_output(self, text: Any = None, *other: Any) -> bool:
        """Keep those of the pieces that are text. Returns whether there were any."""
        pieces = [piece for piece in other if as_text(piece)]
        self.response.other_output += pieces
        if as_text(text):
            self.response.text.append(text)
            return True
        return bool(pieces)

    def _add_tool_call(self, id: Any, name: Any, index: object = None) -> None:
        """`index` is how the later events of a stream refer to it."""
        if as_text(name):
            self._call_places[str(index)] = len(self.response.tool_calls)
            self.response.tool_calls.append((as_text(id), name))

    def _add_arguments(self, piece: Any, index: object = None, *, whole: bool = False) -> None:
        """Keep an object, or a piece of its JSON, for the latest call at `index`."""
        if (place := self._call_places.get(str(index))) is not None and piece is not None:
            pieces = self.response.arguments.setdefault(place, [])
            pieces[0 if whole else len(pieces) :] = [as_json(piece) or ""]

    def _set_usage(self, usage: Usage | None, *, final: bool = True) -> None:
        """Replace the totals. They are at the tier that was asked for, unless the response names one."""
        if usage and (usage.input or usage.output):
            usage.tier = tier_name(self._served_tier) if self._served_tier else self.tier
            self.response.usage, self.response.usage_is_final = usage, final


def tier_name(value: Any) -> str | None:
    """A service tier as prices name it. The standard one is `None`."""
    name = (as_text(value) or "default").lower().removeprefix("service_tier_").removeprefix("on_demand_")
    return None if name in _STANDARD_TIERS else name


SUMMARY_KEYS = (
    *("id", "model", "responseId", "modelVersion", "usage", "usageMetadata", "service_tier", "serviceTier"),
    *("prompt_eval_count", "eval_count", "done", "incomplete_details"),
    *("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason"),
)
