"""The real model that a user names."""

import os

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel

from governor.errors import GovernorError


def real_model(name: str, base_url: str | None, key_variable: str | None) -> BaseChatModel:
    """A server at `base_url` gets only the key that was named for it, never the one meant for OpenAI."""
    options = {}
    if base_url is not None:
        name = name.removeprefix("openai:")
        options = {"model_provider": "openai", "base_url": base_url, "api_key": "none"}
    if key_variable is not None:
        if not (key := os.environ.get(key_variable, "").strip()):
            raise GovernorError(
                "--key-env takes the name of an environment variable, and that one is not set."
            )
        options["api_key"] = key
    try:
        model: BaseChatModel = init_chat_model(name, **options)  # type: ignore[call-overload]
    except Exception as error:  # Each provider's package has errors of its own.
        raise GovernorError(
            f"Cannot set up the model {name!r}: {error}\n"
            "Write it as provider:name and set that provider's key, or give its server with --base-url."
        ) from error
    return model
