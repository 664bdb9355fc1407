"""What the tests of the request hooks share."""

from tests.core.engine.pipeline.builders import govern, line
from tests.support.providers.clients import CLIENTS

CHAT = "OpenAI SDK, chat completions"
HI = [{"role": "user", "content": "Hi"}]


def capped(**budget):
    return govern({"budget": budget or {"total": 1}})


def tenant_cap(total=1, **budget):
    return capped(shared=[{"per": "task", "window": "day", "total": total}], **budget)


def sdk(provider, **options):
    """OpenAI's sync client."""
    return CLIENTS[CHAT](provider, **options).sync_sdk


def chat_model(provider, name="ChatOpenAI", *, retries=0, **fields):
    return CLIENTS[name](provider, retries=retries).build(**fields)


def in_node(gov, work, checkpointer=None):
    """A governed graph whose one node calls `work`."""
    return gov.wrap(line(checkpointer, work=lambda state: {"text": work()}))


def model_steps(gov):
    return [step for step in gov.report("last").steps if step.kind == "model"]


def spent(gov):
    return gov.report("last").spent
