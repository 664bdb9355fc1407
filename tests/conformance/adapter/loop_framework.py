"""A minimal agent framework that knows nothing of Governor or LangChain."""

import json
from dataclasses import dataclass, field


@dataclass
class LoopAgent:
    """Calls `model(messages, max_tokens)`, and the tool that each reply names, until a reply names none."""

    model: object
    tools: dict
    history: list = field(default_factory=list)

    def invoke(self, text, config=None):
        self.history.append({"role": "user", "content": text})
        while True:
            self.history.append(reply := self.model(self.history, None))
            if "tool" not in reply:
                return reply["content"]
            self.history.append(tool_message(reply["id"], self.tools[reply["tool"]](**reply["args"])))

    async def ainvoke(self, text, config=None):
        return self.invoke(text)


def tool_message(call_id, value):
    return {"role": "tool", "id": call_id, "content": value if isinstance(value, str) else json.dumps(value)}
