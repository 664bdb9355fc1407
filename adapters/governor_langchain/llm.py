"""Models that Governor itself calls, such as the judge of `why`."""

from typing import Any

from governor.errors import GovernorError


def resolve_model(model: Any) -> Any:
    """A name becomes the model that `init_chat_model` makes of it."""
    if not isinstance(model, str):
        return model
    from langchain.chat_models import init_chat_model

    return init_chat_model(model)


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
