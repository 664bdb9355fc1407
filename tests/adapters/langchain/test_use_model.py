"""`use_model` reaches the other model through the client that the application configured."""

from urllib.parse import unquote

import pytest

from governor import Governor
from tests.support.providers.clients import CLIENTS, call
from tests.support.providers.reply import Reply

pytestmark = pytest.mark.slow  # The first use of each client imports it.

NOVA = "amazon.nova-pro-v1:0"


@pytest.fixture(autouse=True)
def more_models(monkeypatch):
    from tests.support.providers.models import MODELS

    monkeypatch.setitem(MODELS, "gemini-2.5-flash", MODELS["gemini-3.5-flash"])
    monkeypatch.setitem(MODELS, "gemma3:4b", MODELS["llama3.2"])


def asked_for(request):
    """The model that the provider would use: the one in the path, where there is one."""
    parts = request.path.replace(":generate", "/").replace(":stream", "/").split("/")
    at = next((at for at, part in enumerate(parts) if part in ("deployments", "models", "model")), None)
    return request.body["model"] if at is None else unquote(parts[at + 1])


def fall_back(provider, name, target, mode, **fields):
    rule = {"code": "RATE_LIMITED", "fallback_action": "use_model", "target": target}
    gov = Governor({"llm": {"on_failure": [rule]}}, store="memory://")
    client = CLIENTS[name](provider)
    client.chat = gov.wrap(client.build(**fields))
    provider.script(Reply(status=429), Reply("Spare."))
    assert call(client, mode).text == "Spare."
    assert provider.rejections == []
    return client, gov.report("last").steps[-1]


@pytest.mark.parametrize("mode", ["invoke", "astream"])
@pytest.mark.parametrize(
    ("name", "target", "model"),
    [
        *[
            ("AzureChatOpenAI", f"{prefix}gpt-4o-mini", "gpt-4o-mini")
            for prefix in ("", "azure:", "azure_openai:")
        ],
        ("ChatAnthropic", "anthropic:claude-haiku-4-5", "claude-haiku-4-5"),
        ("ChatGoogleGenerativeAI", "google_genai:gemini-2.5-flash", "gemini-2.5-flash"),
        *[
            ("ChatBedrockConverse", f"{prefix}{NOVA}", NOVA)
            for prefix in ("", "bedrock:", "bedrock_converse:")
        ],
        ("ChatOllama", "ollama:gemma3:4b", "gemma3:4b"),
    ],
)
def test_the_other_model_answers(provider, name, target, model, mode):
    _, step = fall_back(provider, name, target, mode)
    first, second = map(asked_for, provider.requests)
    assert first != second == model == step.name


def test_on_azure_the_original_keeps_its_deployment(provider):
    client, step = fall_back(provider, "AzureChatOpenAI", "gpt-4o-mini", "invoke", model_version="2024-08-06")
    client.invoke()
    assert list(map(asked_for, provider.requests)) == ["support-chat", "gpt-4o-mini", "support-chat"]
    assert step.name == "gpt-4o-mini"
    assert len({(request.query, request.headers["api-key"]) for request in provider.requests}) == 1


def test_on_azure_with_no_deployment_in_the_client(provider):
    fall_back(provider, "AzureChatOpenAI", "gpt-4o-mini", "invoke", azure_deployment=None)
    assert list(map(asked_for, provider.requests)) == ["gpt-4o", "gpt-4o-mini"]
