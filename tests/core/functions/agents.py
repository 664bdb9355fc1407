"""Agents over plain functions, each with its real client on the mock provider. Each returns its final answer."""

import asyncio
import inspect
import json

from tests.support.providers.clients.base import API_KEY
from tests.support.providers.reply import Reply

MODEL = "gpt-4o"


def calls(name, /, **args):
    return Reply(tool=(name, args))


def connect(provider, client="AsyncOpenAI"):
    import openai

    return getattr(openai, client)(api_key=API_KEY, base_url=f"{provider.url}/v1", max_retries=0)


def own_loop(provider, tools, text="Go."):
    by_name, messages = {tool.__name__: tool for tool in tools}, [{"role": "user", "content": text}]
    with connect(provider, "OpenAI") as client:
        while True:
            message = client.chat.completions.create(model=MODEL, messages=messages).choices[0].message
            messages.append(message)
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = by_name[call.function.name](**json.loads(call.function.arguments))
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
                messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})


def pydantic_agent(client, tools, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return Agent(
        OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client)), tools=tools, **options
    )


def pydantic_ai(provider, tools, text="Go.", *, context=None, streams=False, **options):
    async def run():
        async with connect(provider) as client:
            agent = pydantic_agent(client, tools, **options)
            if not streams:
                return (await agent.run(text, deps=context)).output
            async with agent.run_stream(text, deps=context) as stream:
                return await stream.get_output()

    return asyncio.run(run())


def agents_sdk(provider, tools, text="Go.", *, context=None, streams=False, tool_options=None, **options):
    from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool

    async def run():
        async with connect(provider) as client:
            made = [function_tool(tool, **tool_options or {}) for tool in tools]
            agent = Agent("agent", model=OpenAIResponsesModel(MODEL, client), tools=made, **options)
            settings = {"context": context, "run_config": RunConfig(tracing_disabled=True)}
            if not streams:
                return (await Runner.run(agent, text, **settings)).final_output
            result = Runner.run_streamed(agent, text, **settings)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


AGENTS = {
    "own loop": own_loop,
    "pydantic-ai": pydantic_ai,
    "pydantic-ai, streamed": lambda *args: pydantic_ai(*args, streams=True),
    "Agents SDK": agents_sdk,
    "Agents SDK, streamed": lambda *args: agents_sdk(*args, streams=True),
}


def results_sent(provider):
    """The tool results in the last request."""
    body = provider.requests[-1].body
    messages = body.get("messages") or body["input"]
    return [
        each.get("output", each.get("content"))
        for each in messages
        if "output" in each or "tool_call_id" in each
    ]


def steps(gov):
    return [(step.id, step.status) for step in gov.report("last").steps]


def edges(gov):
    """By step, those whose output it was given."""
    return {step.id: set(step.upstream) - set(step.control) for step in gov.report("last").steps}
