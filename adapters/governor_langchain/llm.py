"""Models that Governor itself calls, such as the judge of `why`."""

from typing import Any

from governor.errors import GovernorError

OLLAMA_DEFAULT_CONTEXT = 4096
_PROVIDER_ALIASES = {
    "azure_openai": "azure",
    "bedrock": "amazon_bedrock",
    "bedrock_converse": "amazon_bedrock",
    "mistralai": "mistral",
}
"""Where `init_chat_model` has another name for a provider than the provider's models report."""


def split_model_name(target: str, default_provider: str | None) -> tuple[str | None, str]:
    """The provider and the model in `PROVIDER:MODEL` or `MODEL`. A model's own name may hold a colon."""
    provider, _, name = target.partition(":")
    if not name or not provider.isidentifier() or provider in ("arn", "ft"):  # ft: a fine-tuned model
        return default_provider, target
    return _PROVIDER_ALIASES.get(provider, provider), name


def resolve_model(model: Any) -> Any:
    """A name becomes the model that `init_chat_model` makes of it."""
    if not isinstance(model, str):
        return model
    from langchain.chat_models import init_chat_model

    return init_chat_model(model)


def context_window(model: Any) -> int | None:
    try:
        model = resolve_model(model)
    except Exception:  # Asking it gives the error.
        return None
    if hasattr(model, "num_ctx"):  # Ollama cuts a longer prompt short, and reports no error.
        return model.num_ctx or OLLAMA_DEFAULT_CONTEXT
    return (getattr(model, "profile", None) or {}).get("max_input_tokens")


def ask_model(model: Any, instructions: str, question: str, *, role: str) -> tuple[str, str]:
    names = (model, *(getattr(model, field, None) for field in ("model_name", "model", "model_id")))
    name = next((each for each in names if isinstance(each, str)), type(model).__name__)
    try:
        return name, str(resolve_model(model).invoke([("system", instructions), ("user", question)]).text)
    except Exception as error:
        raise GovernorError(
            f"The {role} {name} could not be asked: {error}\n"
            "Name it as PROVIDER:MODEL, such as openai:gpt-4o, with that provider's key in the environment."
        ) from error
