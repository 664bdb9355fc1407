"""A hand-written loop over `gov.function`. Its scripted model answers chat completions through httpx."""

import contextlib
import functools
import json

import httpx
import pytest

from governor import RunStopped
from governor.adapter import SCOPES, run_sync
from tests.conformance.adapter.harness import REPLY_TOKENS, Harness, Turn

URL = "http://127.0.0.1/v1/chat/completions"
USAGE = {"prompt_tokens": REPLY_TOKENS // 2, "completion_tokens": REPLY_TOKENS // 2}


def as_async(function):
    @functools.wraps(function)
    async def call(**args):
        return function(**args)

    return call


class FunctionHarness(Harness):
    def __init__(self, drive, gov, replies, tools):
        if gov is not None and gov._runtime.may_pause:
            pytest.skip("A function cannot pause. tests/core/functions has the approver's tests.")
        self.drive, self.gov, self.replies = drive, gov, enumerate(replies)
        self.history, self.limits = [], []
        tools = map(as_async, tools) if drive.is_async else tools
        self.tools = {tool.__name__: tool if gov is None else gov.function(tool) for tool in tools}

    def _model(self, request):
        self.limits.append(json.loads(request.content).get("max_completion_tokens"))
        number, reply = next(self.replies)
        message = {"role": "assistant", "content": reply}
        if not isinstance(reply, str):
            function = {"name": reply.name, "arguments": json.dumps(reply.args)}
            message |= {"content": None, "tool_calls": [{"id": f"call{number}", "function": function}]}
        return httpx.Response(
            200, json={"choices": [{"message": message, "finish_reason": "stop"}], "usage": USAGE}
        )

    async def _ask(self):
        transport, body = httpx.MockTransport(self._model), {"model": "gpt-4o", "messages": self.history}
        if self.drive.is_async:
            response = await httpx.AsyncClient(transport=transport).post(URL, json=body)
        else:
            response = httpx.Client(transport=transport).post(URL, json=body)
        self.history.append(message := response.json()["choices"][0]["message"])
        return message

    async def _loop(self):
        while calls := (message := await self._ask()).get("tool_calls"):
            for call in calls:
                result = self.tools[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                result = await result if self.drive.is_async else result
                content = result if isinstance(result, str) else json.dumps(result)
                self.history.append({"role": "tool", "tool_call_id": call["id"], "content": content})
        return message["content"]

    def say(self, text):
        self.history.append({"role": "user", "content": text})
        try:
            with contextlib.nullcontext() if self.gov is None or SCOPES.get() else self.gov.run():
                return Turn((self.drive.run if self.drive.is_async else run_sync)(self._loop()), {})
        except RunStopped as stop:
            if stop.failure.action != "finish":
                raise
            return Turn(stop.failure.message, {})  # Governor cannot end a loop that it does not own.

    def resume(self, answer):
        raise NotImplementedError

    def tool_results(self):
        results = {each["tool_call_id"]: each["content"] for each in self.history if each["role"] == "tool"}
        return [results.get(call["id"]) for each in self.history for call in each.get("tool_calls", ())]

    def output_limits(self):
        return self.limits
