"""Builders for tests of protocols that change."""

from contextlib import closing

from langchain.agents import create_agent
from langchain_core.tools import tool

from governor.live_protocol.document import ProtocolDocument
from governor.live_protocol.versions import Versions
from governor.protocol import parse
from governor.stores import open_store
from governor.testing import ScriptedModel, call
from tests.integration.fleet.support import HELLO
from tests.support.redis import wait_until


def rules(calls, more=""):
    return f"task: shop\ntools:\n  pay:\n    constraints: {{max_calls: {calls}{more and ', '}{more}}}\n"


def hash_of(text):
    return parse(text, name="test").hash


def push(text, url=None, *followers):
    """Also waits until the followers have it."""
    with closing(open_store(url)) as store:
        version = Versions(store, "shop").push(ProtocolDocument.of("test", text, {}))
    for gov in followers:
        arrived(gov, text)
    return version


def arrived(gov, text):
    wanted = hash_of(text)
    wait_until(lambda: gov._engine.policies.current.hash == wanted, "the new version", 30)


def looked(gov):
    """Waits until the watcher has begun and ended a poll."""
    watcher, polls = gov._engine.policies, []
    poll = watcher.poll
    watcher.poll = lambda: (poll(), polls.append(None))
    wait_until(lambda: len(polls) >= 2, "a poll", 30)
    del watcher.poll


def parts(body=lambda: None, calls=3):
    """A model that tries so many payments in each turn, and the tool."""

    @tool
    def pay(number: int) -> str:
        """Pay."""
        body()
        return "paid"

    def reply(messages):
        asked = max(at for at, each in enumerate(messages) if each.text == "hello")
        made = sum(each.type == "ai" for each in messages[asked:])
        return call("pay", number=made) if made < calls else "done"

    return ScriptedModel(reply), [pay]


def payer(gov, body=lambda: None, calls=3, **options):
    return gov.wrap(create_agent(*parts(body, calls), **options))


def paid(state):
    return sum(message.content == "paid" for message in state["messages"])


def payments(agent):
    return paid(agent.invoke(HELLO))
