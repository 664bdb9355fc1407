"""Asks the user's model where a run went wrong."""

from langchain_core.language_models import BaseChatModel

from governor.attribution.llm_judge import INSTRUCTIONS, JudgePrompt
from governor.errors import GovernorError
from governor.records import Diagnosis, RunReport


def judged(
    diagnosis: Diagnosis, report: RunReport, step: str | None, judge: str | BaseChatModel
) -> Diagnosis:
    """The diagnosis with the opinion of `judge`: a chat model, or a name for `init_chat_model`."""
    hearing = JudgePrompt(diagnosis, report, step)
    name = judge if isinstance(judge, str) else _name_of(judge)
    try:
        if isinstance(judge, str):
            from langchain.chat_models import init_chat_model

            judge = init_chat_model(judge)
        answer = judge.invoke([("system", INSTRUCTIONS), ("user", hearing.question())]).text
    except Exception as error:
        raise GovernorError(
            f"The judge {name} could not be asked: {error}\n"
            "Name it as PROVIDER:MODEL, such as openai:gpt-4o, with that provider's key in the environment."
        ) from error
    return hearing.concluded(name, answer)


def _name_of(model: object) -> str:
    names = (getattr(model, field, None) for field in ("model_name", "model", "model_id"))
    return next((name for name in names if isinstance(name, str)), type(model).__name__)
