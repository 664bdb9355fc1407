"""OpenAI's embeddings."""

import struct
from base64 import b64encode

from tests.support.providers.formats.base import Rejected
from tests.support.providers.formats.openai_chat import OpenAIFormat

VECTOR = [0.5, -0.5, 0.5, 0.5]


class EmbeddingsFormat(OpenAIFormat):
    path = r"/v1/embeddings"
    prompt_keys = ("input",)
    choices = 0

    def validate(self):
        super().validate()
        if unknown := self.body.keys() - {"model", "input", "encoding_format", "dimensions", "user"}:
            raise Rejected(f"Unrecognized request arguments supplied: {sorted(unknown)}")

    def response(self, answer):
        given = self.body["input"]
        count = 1 if isinstance(given, str) or isinstance(given[0], int) else len(given)
        packed = self.body.get("encoding_format") == "base64"
        vector = b64encode(struct.pack("<4f", *VECTOR)).decode() if packed else VECTOR
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": index, "embedding": vector} for index in range(count)],
            "model": answer.model,
            **answer.usage("usage", {"prompt_tokens": answer.input, "total_tokens": answer.input}),
            **answer.reply.extra,
        }
