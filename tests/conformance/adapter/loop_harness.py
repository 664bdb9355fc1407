from tests.conformance.adapter.harness import REPLY_TOKENS, Harness, Turn
from tests.conformance.adapter.loop_adapter import Resume
from tests.conformance.adapter.loop_framework import LoopAgent


class LoopHarness(Harness):
    def __init__(self, drive, gov, replies, tools):
        self.drive, self.replies, self.limits = drive, enumerate(replies), []
        self.bare = LoopAgent(self._model, {tool.__name__: tool for tool in tools})
        self.agent = self.bare if gov is None else gov.wrap(self.bare)

    def _model(self, messages, max_tokens):
        self.limits.append(max_tokens)
        number, reply = next(self.replies)
        body = {"content": reply} if isinstance(reply, str) else {"tool": reply.name, "args": reply.args}
        return {"role": "assistant", "id": f"reply{number}", "usage": [REPLY_TOKENS // 2] * 2, **body}

    def say(self, text):
        result = self.drive.invoke(self.agent, text)
        return Turn(result, {}) if isinstance(result, str) else Turn(None, result)

    def resume(self, answer):
        return self.say(Resume(answer))

    def tool_results(self):
        results = {each["id"]: each["content"] for each in self.bare.history if each["role"] == "tool"}
        return [results.get(each["id"]) for each in self.bare.history if "tool" in each]

    def output_limits(self):
        return self.limits
