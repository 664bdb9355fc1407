"""Agent frameworks other than LangChain."""

from functools import cached_property

from tests.support.providers.clients.base import API_KEY, PROMPT, Client, Result
from tests.support.providers.clients.openai_sdk import OpenAIConnection


class LlamaIndexLlm(Client):
    name = "LlamaIndex"
    model = "gpt-4o"

    @cached_property
    def llm(self):
        from llama_index.llms.openai import OpenAI

        options = {"max_retries": self.retries, "timeout": self.timeout, "max_tokens": self.max_tokens}
        return OpenAI(self.model, api_key=API_KEY, api_base=f"{self.url}/v1", **options)

    def invoke(self, prompt=PROMPT):
        return self._result([self.llm.complete(prompt)])

    def stream(self, prompt=PROMPT):
        return self._result(list(self.llm.stream_complete(prompt)))

    async def ainvoke(self, prompt=PROMPT):
        return self._result([await self.llm.acomplete(prompt)])

    async def astream(self, prompt=PROMPT):
        return self._result([response async for response in await self.llm.astream_complete(prompt)])

    async def aclose(self):
        await self.llm._get_aclient().close()

    def _result(self, responses):
        return Result(responses[-1].text, [response.model_dump(warnings=False) for response in responses])


class PydanticAgent(OpenAIConnection, Client):
    name = "pydantic-ai"

    @cached_property
    def agent(self):
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model = OpenAIChatModel(self.model, provider=OpenAIProvider(openai_client=self.async_sdk))
        return Agent(model, model_settings=self.limit("max_tokens"))

    def invoke(self, prompt=PROMPT):
        run = self.agent.run_sync(prompt)
        return Result(run.output, [run.usage])

    def stream(self, prompt=PROMPT):
        with self.agent.run_stream_sync(prompt) as run:
            deltas = list(run.stream_text(delta=True, debounce_by=None))
            return Result("".join(deltas), [*deltas, run.usage])

    async def ainvoke(self, prompt=PROMPT):
        run = await self.agent.run(prompt)
        return Result(run.output, [run.usage])

    async def astream(self, prompt=PROMPT):
        async with self.agent.run_stream(prompt) as run:
            deltas = [delta async for delta in run.stream_text(delta=True, debounce_by=None)]
            return Result("".join(deltas), [*deltas, run.usage])


class OpenAIAgent(OpenAIConnection, Client):
    name = "OpenAI Agents SDK"
    accepts_truncation = False

    def invoke(self, prompt=PROMPT):
        return self._result(self._start("run_sync", prompt))

    async def ainvoke(self, prompt=PROMPT):
        return self._result(await self._start("run", prompt))

    async def astream(self, prompt=PROMPT):
        run = self._start("run_streamed", prompt)
        return self._result(run, [event.type async for event in run.stream_events()])

    def _start(self, method, prompt):
        from agents import Agent, ModelSettings, OpenAIResponsesModel, RunConfig, Runner

        model = OpenAIResponsesModel(self.model, self.async_sdk)
        agent = Agent("forecaster", model=model, model_settings=ModelSettings(max_tokens=self.max_tokens))
        return getattr(Runner, method)(agent, prompt, run_config=RunConfig(tracing_disabled=True))

    def _result(self, run, events=()):
        return Result(run.final_output, [*events, *run.to_input_list(), run.context_wrapper.usage])
