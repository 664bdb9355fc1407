"""Scripts the mock provider for the pages whose examples call OpenAI's API."""

from tests.support.providers.clients.base import API_KEY
from tests.support.providers.reply import Reply

REFUNDS = [Reply(tool=("refund", {"order": 7, "usd": usd})) for usd in (500, 40)] + [Reply("I refunded $40.")]
REPLIES = {
    "functions.md": REFUNDS,
    "openai-agents.md": REFUNDS,
    "pydantic-ai.md": REFUNDS,
}


def serve(provider, replies, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    provider.script(*replies)
