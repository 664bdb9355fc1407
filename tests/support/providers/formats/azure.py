"""Azure OpenAI, where the deployment in the path decides the model."""

from tests.support.providers.formats.base import Rejected
from tests.support.providers.formats.openai_chat import ChatFormat
from tests.support.providers.formats.openai_embeddings import EmbeddingsFormat
from tests.support.providers.models import DEPLOYMENTS


class _Deployed:
    @property
    def model(self):
        return DEPLOYMENTS.get(self.match["deployment"], self.match["deployment"])


class AzureChatFormat(_Deployed, ChatFormat):
    path = r"/openai/deployments/(?P<deployment>[^/]+)/chat/completions"

    def validate(self):
        if "max_tokens" in self.body and "max_completion_tokens" in self.body:
            raise Rejected(
                "Setting 'max_tokens' and 'max_completion_tokens' at the same time is not supported."
            )
        super().validate()

    def events(self, answer):
        # The content filter's verdict on the prompt comes first, with no model and no choices.
        verdicts = [{"prompt_index": 0, "content_filter_results": {}}]
        yield {
            "id": "",
            "object": "",
            "created": 0,
            "model": "",
            "choices": [],
            "prompt_filter_results": verdicts,
        }
        yield from super().events(answer)


class AzureEmbeddingsFormat(_Deployed, EmbeddingsFormat):
    path = r"/openai/deployments/(?P<deployment>[^/]+)/embeddings"
