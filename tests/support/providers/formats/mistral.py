"""Mistral's chat completions: OpenAI's, without the newer keys, and with usage in a stream's last chunk."""

from tests.support.providers.formats.base import Rejected
from tests.support.providers.formats.openai_chat import ChatFormat


class MistralFormat(ChatFormat):
    path = r"/mistral/v1/chat/completions"

    def validate(self):
        for key in ("stream_options", "max_completion_tokens"):
            if key in self.body:
                raise Rejected(f"Extra inputs are not permitted: {key}", 422)
        super().validate()

    def events(self, answer):
        *chunks, last = self.chunks(answer)
        return [*chunks, last | self.usage(answer), "[DONE]"]

    def usage(self, answer):
        counts = {"prompt_tokens": answer.input, "completion_tokens": answer.output}
        return answer.usage("usage", counts | {"total_tokens": answer.input + answer.output})

    def error(self, status, message):
        return {"object": "error", "message": message, "type": "invalid_request_error", "code": None}
