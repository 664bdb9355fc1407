import asyncio
import json

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent

from tests.conformance.adapter.harness import Harness, Turn
from tests.support.llamaindex import ScriptedLLM


class LlamaIndexHarness(Harness):
    """An agent is always async, so the two drivers stand for a streaming agent and one that does not stream.

    The context is saved as JSON after each turn, and restored for the next.
    """

    def __init__(self, drive, gov, replies, tools):
        self.llm, self.saved, self.memory = ScriptedLLM(*replies), None, None
        agent = FunctionAgent(llm=self.llm, tools=tools, streaming=drive.is_async)
        self.agent = agent if gov is None else gov.wrap(agent)

    def say(self, text):
        return asyncio.run(self._turn(user_msg=text, memory=self.memory))

    def resume(self, answer):
        return asyncio.run(self._turn(HumanResponseEvent(**answer)))

    def _context(self):
        return Context.from_dict(self.agent, json.loads(self.saved)) if self.saved else Context(self.agent)

    async def _turn(self, answer=None, **start):
        handler = self.agent.run(ctx=self._context(), **start)
        if answer is not None:
            handler.ctx.send_event(answer)
        try:
            async for event in handler.stream_events():
                if isinstance(event, InputRequiredEvent):
                    await handler.cancel_run()
                    return Turn(None, {event.id: event.to_dict()})
            return Turn(str(await handler), {})
        finally:
            self.saved = json.dumps(handler.ctx.to_dict())
            self.memory = await handler.ctx.store.get("memory")

    def tool_results(self):
        history = self.memory.get_all()
        results = {each.additional_kwargs.get("tool_call_id"): each.content for each in history}
        blocks = [block for each in history for block in each.blocks if isinstance(block, ToolCallBlock)]
        return [results.get(each.tool_call_id) for each in blocks]

    def output_limits(self):
        return [request["limit"] for request in self.llm.requests]
