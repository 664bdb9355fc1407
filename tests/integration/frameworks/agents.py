"""One agent in five frameworks, each with its real OpenAI client.

Each function takes the provider's address, plain functions, and a Governor or `None`. It returns a coroutine
function from a question to an answer.
"""

import inspect
import json

from openai import AsyncOpenAI

from tests.support.providers.clients.base import API_KEY

MODEL = "gpt-4o"
INSTRUCTIONS = "Answer the customer from the knowledge base."


def on_langgraph(url, functions, gov):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=url, api_key=API_KEY)
    agent = create_agent(model, functions, system_prompt=INSTRUCTIONS)
    agent = gov.wrap(agent) if gov else agent

    async def ask(question):
        return (await agent.ainvoke({"messages": [("user", question)]}))["messages"][-1].text

    return ask


def on_llamaindex(url, functions, gov):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai import OpenAI

    model = OpenAI(MODEL, api_base=url, api_key=API_KEY)
    agent = FunctionAgent(llm=model, tools=functions, system_prompt=INSTRUCTIONS)
    agent = gov.wrap(agent) if gov else agent

    async def ask(question):
        return str(await agent.run(question))

    return ask


def on_pydantic_ai(url, functions, gov):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=API_KEY))
    agent = Agent(model, tools=_governed(functions, gov), instructions=INSTRUCTIONS)

    async def ask(question):
        return (await agent.run(question)).output

    return ask


def on_agents_sdk(url, functions, gov):
    from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool

    model = OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=url, api_key=API_KEY))
    tools = [function_tool(function) for function in _governed(functions, gov)]
    agent = Agent("support", instructions=INSTRUCTIONS, model=model, tools=tools)

    async def ask(question):
        return (await Runner.run(agent, question, run_config=RunConfig(tracing_disabled=True))).final_output

    return ask


def on_openai_sdk(url, functions, gov):
    client = AsyncOpenAI(base_url=url, api_key=API_KEY)
    by_name = {function.__name__: function for function in _governed(functions, gov)}
    tools = [_definition(function) for function in by_name.values()]

    async def ask(question):
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]
        while True:
            completion = await client.chat.completions.create(model=MODEL, messages=messages, tools=tools)
            reply = completion.choices[0].message
            if not reply.tool_calls:
                return reply.content
            messages.append(reply)
            for call in reply.tool_calls:
                result = by_name[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})

    return ask


def _governed(functions, gov):
    return [gov.function(function) if gov else function for function in functions]


def _definition(function):
    properties = {name: {"type": "string"} for name in inspect.signature(function).parameters}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    described = {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
    return {"type": "function", "function": described}


FRAMEWORKS = [on_langgraph, on_llamaindex, on_pydantic_ai, on_agents_sdk, on_openai_sdk]
