import pytest

from governor.adapter import Attachment
from tests.adapters.http.formats.samples import OLLAMA
from tests.adapters.http.formats.wire import HI, attachments, clamped, parse, read


def chat(**fields):
    return parse(f"{OLLAMA}/chat", {"model": "qwen3", "messages": HI, **fields})


@pytest.mark.parametrize("options", [None, {"seed": 1}, {"num_predict": -1}, {"num_predict": -2}])
def test_an_unlimited_request_gets_a_limit(options):
    request = chat(options=options)
    assert request.max_tokens is None
    assert clamped(request, 50)["options"] == (options or {}) | {"num_predict": 50}


def test_all_the_input_is_found():
    extras = {"system": "Be brief", "format": {"type": "object"}}
    body = {"model": "m", "prompt": "hi", "images": ["AAAA"], "context": [1, 2], **extras}
    request = parse(f"{OLLAMA}/generate", body)
    assert (request.extras, request.input_tokens, request.body) == (extras, 2, body)
    assert attachments(request) == [Attachment("image", "AAAA")]


def test_the_older_embeddings_api_is_ollamas():
    request = parse(f"{OLLAMA}/embeddings", {"model": "e", "prompt": "hi"})
    assert (request.provider, request.embeds, request.messages) == ("ollama", True, ["hi"])


def test_thinking_and_tool_calls_are_output():
    message = {
        "content": "",
        "thinking": "So",
        "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}],
    }
    response = read(chat(), {"message": message, "done": False})
    assert (response.other_output, response.tool_calls) == (["So", '{"a": 1}'], [(None, "f")])
