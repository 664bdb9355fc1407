"""Asks the user's model which rules a written policy calls for."""

from langchain.chat_models import init_chat_model

from governor.errors import GovernorError


def proposed(model: str, instructions: str, question: str) -> str:
    """The answer of `model`, which is a name for `init_chat_model`."""
    try:
        return str(init_chat_model(model).invoke([("system", instructions), ("user", question)]).text)
    except Exception as error:
        raise GovernorError(
            f"The model {model} could not be asked: {error}\n"
            "Name it as PROVIDER:MODEL, such as openai:gpt-4o, with that provider's key in the environment."
        ) from error
