"""What a request repeats from the one before is not searched for attachments again."""

from governor_http.formats.openai_chat import ChatCompletionsRequest
from tests.adapters.http.builders import capped, model_steps, sdk

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


def test_each_message_is_searched_once_and_tools_are_only_counted(provider, monkeypatch):
    searched = []
    monkeypatch.setattr(ChatCompletionsRequest, "attachment_in", lambda _, block: searched.append(block))
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    gov, create = capped(), sdk(provider).chat.completions.create
    with gov.run():
        create(model="gpt-4o", messages=messages[:1], tools=TOOLS)
        create(model="gpt-4o", messages=messages, tools=TOOLS)
    assert searched == messages
    with_tools = model_steps(gov)[0].metered["bound"]

    with gov.run():
        create(model="gpt-4o", messages=messages[:1])
    assert with_tools - model_steps(gov)[0].metered["bound"] > 70
