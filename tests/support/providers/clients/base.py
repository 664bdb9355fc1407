"""What every client in the catalogue offers."""

from dataclasses import dataclass

MODES = ("invoke", "stream", "ainvoke", "astream")
API_KEY = "dummy-key"
PROMPT = "Describe the weather."
DOCUMENTS = ["the " * 2000] * 12  # 24,000 tokens, since embeddings are cheap
BEDROCK_MODEL = "us.anthropic.claude-sonnet-4-6"
AZURE_DEPLOYMENT, AZURE_VERSION = "support-chat", "2024-10-21"
REQUIRED_LIMIT = 8192  # for the APIs that must be given one


@dataclass(frozen=True)
class Result:
    """The text of a reply, and all that the client returned for it as plain data: one item for each chunk."""

    text: str
    data: list


class Client:
    """A real client, pointed at a `MockProvider`.

    It has those of `invoke`, `stream`, `ainvoke` and `astream` that its library has. Each makes one call,
    reads it to the end and returns a `Result`. Each takes a prompt, or a list of texts to embed, and has a default.
    Use the async ones on one event loop, and await `aclose()` on it afterwards.

    `max_tokens` is the request's own limit, `retries` how often the library retries, and `timeout` is in seconds.
    `wrap` is applied to a LangChain chat model, which is then the attribute `chat`.
    """

    name: str
    model: str  # the key of MODELS that is billed
    embeds = False
    wrappable = False
    accepts_truncation = True  # It returns a reply that reached its limit, and does not raise.
    retrying_modes = MODES  # those in which the library can retry

    def __init__(self, provider, *, max_tokens=None, retries=0, timeout=30, wrap=None):
        self.url, self.max_tokens, self.retries, self.timeout = provider.url, max_tokens, retries, timeout
        self.wrap = wrap or (lambda model: model)

    @classmethod
    def modes(cls):
        return [mode for mode in MODES if hasattr(cls, mode)]

    async def aclose(self):
        pass

    def limit(self, key):
        """The request's own limit as a keyword, if it has one."""
        return {} if self.max_tokens is None else {key: self.max_tokens}


class SdkClient(Client):
    """For a library with a sync and an async client of one shape: `sync_sdk` and `async_sdk`.

    A subclass has `send(sdk, prompt, stream)`, and `text(item)` for a response or a chunk as plain data.
    """

    def invoke(self, prompt=None):
        return self.result([self.send(self.sync_sdk, self._or_default(prompt), False)])

    async def ainvoke(self, prompt=None):
        return self.result([await self.send(self.async_sdk, self._or_default(prompt), False)])

    def result(self, items):
        data = [self.dump(item) for item in items]
        return Result("" if self.embeds else "".join(map(self.text, data)), data)

    def dump(self, item):
        return item.model_dump(exclude_none=True, warnings=False)

    def _or_default(self, prompt):
        return prompt or (DOCUMENTS if self.embeds else PROMPT)


class StreamingSdkClient(SdkClient):
    def stream(self, prompt=PROMPT):
        return self.result(self.send(self.sync_sdk, prompt, True))

    async def astream(self, prompt=PROMPT):
        return self.result([chunk async for chunk in await self.send(self.async_sdk, prompt, True)])


def user(content):
    return [{"role": "user", "content": content}]


def chat_text(item):
    """Of an OpenAI chat completion or chunk."""
    return "".join(
        (choice.get("message") or choice["delta"]).get("content") or "" for choice in item["choices"]
    )


def anthropic_text(item):
    """Of an Anthropic message or event."""
    return "".join(block.get("text", "") for block in item.get("content", [item.get("delta", {})]))
