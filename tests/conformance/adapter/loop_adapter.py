"""A complete adapter for `loop_framework`, and the one to copy. It uses only `governor.adapter`."""

import json
from dataclasses import dataclass

from governor.adapter import (
    ASYNC,
    SCOPES,
    SYNC,
    Adapter,
    Call,
    InvocationInfo,
    ModelCall,
    Outcome,
    PauseSignal,
    Reply,
    Scope,
    StopSignal,
    Usage,
    run_sync,
)
from tests.conformance.adapter.loop_framework import LoopAgent, tool_message


class LoopAdapter(Adapter):
    def accepts(self, target):
        return isinstance(target, LoopAgent)

    def wrap(self, runtime, target):
        return GovernedAgent(runtime, target)

    def tool_call(self, runtime, info, name, args):
        return LoopToolCall(info.tools, name, args, None) if isinstance(info, LoopInvocation) else None


@dataclass
class Resume:
    answer: object


class LoopInvocation(InvocationInfo):
    def user_input(self):
        return [] if self.resuming else [self.input]


class GovernedAgent:
    """It takes text or a `Resume`, and returns the last reply or, after a pause, the questions."""

    def __init__(self, runtime, agent):
        self.runtime, self.agent = runtime, agent

    def invoke(self, input, config=None):
        return run_sync(self._invoke(input, SYNC))

    async def ainvoke(self, input, config=None):
        return await self._invoke(input, ASYNC)

    async def _invoke(self, input, driver):
        info = LoopInvocation(
            "invoke_agent", "loop", input, thread="t", checkpointed=True, repairs_history=True
        )
        info.tools, info.resuming = self.agent.tools, isinstance(input, Resume)
        if info.resuming:
            info.answer = input.answer
        else:
            self.agent.history.append({"role": "user", "content": input})
        invocation = self.runtime.invocation(info, SCOPES.get().get(self.runtime, Scope()))
        await invocation.open(driver)
        try:
            with invocation.activate():
                outcome = Outcome(await self._loop(driver))
        except BaseException as error:
            outcome = Outcome(error=error)
        if isinstance(outcome.error, StopSignal) and invocation.run.stop.finish:
            outcome = Outcome(invocation.run.stop.reason)
        outcome = await self.runtime.finish(invocation, outcome, driver)
        return outcome.error.questions if isinstance(outcome.error, PauseSignal) else outcome.unwrap()

    async def _loop(self, driver):
        history = self.agent.history
        while True:
            if "tool" in (last := history[-1]):
                call = LoopToolCall(self.agent.tools, last["tool"], last["args"], last["id"])
                history.append(tool_message(last["id"], (await self.runtime.step(call, driver)).unwrap()))
            elif last["role"] == "assistant":
                return last["content"]
            else:
                history.append(
                    (await self.runtime.step(LoopModelCall(self.agent.model, history), driver)).unwrap()
                )


class LoopToolCall(Call):
    kind = "tool"

    def __init__(self, tools, name, args, call_id):
        self.function, self.name, self.args, self.call_id = tools[name], name, args, call_id

    def run(self):
        return self.function(**self.args)

    async def arun(self):
        return self.run()

    def error_result(self, content):
        return json.dumps(content)

    def result_of(self, value):
        return value


class LoopModelCall(ModelCall):
    name = model = "scripted"
    clampable = True

    def __init__(self, function, history):
        self.function, self.messages, self.args = function, list(history), {}

    def run(self):
        return self.function(self.messages, self.clamp)

    async def arun(self):
        return self.run()

    def measure_prompt(self, estimator):
        no_attachments = lambda message: ((), 0)  # noqa: E731
        return estimator.measure(
            self.messages, dict, no_attachments, provider="", model=self.name, extras={}, transient_bytes=0
        )

    def parse_reply(self, result):
        return Reply(Usage(*result["usage"]))

    def reply_ids_in(self, prompt):
        return [each["id"] for each in prompt.new_messages if each["role"] == "assistant"]

    def requests_in(self, result):
        return (result["id"], [result["id"]]) if isinstance(result, dict) else None
