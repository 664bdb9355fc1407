"""Audits of runs that made requests."""

from contextlib import suppress

import pytest

from governor import RunStopped
from governor.protocol import load
from governor.tuning.audit.auditor import audit
from governor.tuning.history.sources import from_store
from tests.adapters.http.builders import CHAT, in_node
from tests.core.engine.pipeline.builders import govern
from tests.support.providers.clients import CLIENTS
from tests.support.providers.reply import Reply


def run_under(protocol, provider, name):
    gov, client = govern(protocol), CLIENTS[name](provider)
    embed = CLIENTS["OpenAI SDK, embeddings"](provider).invoke
    with suppress(RunStopped):
        in_node(gov, lambda: [embed(["a"]) and client.invoke().text for _ in range(6)]).invoke({})
    return gov


@pytest.mark.parametrize("rules", [{"budget": {"total": 0.05}}, {"execution": {"max_steps": 3}}])
@pytest.mark.parametrize("name", [CHAT, "Anthropic SDK", "AzureChatOpenAI"])
def test_an_audit_finds_the_call_that_enforcement_refuses(provider, name, rules):
    provider.default = Reply(tokens=1500)
    recorded, enforced = run_under({}, provider, name), run_under(rules, provider, name)
    [result] = audit(load(rules), list(from_store(recorded._engine.store)))
    refused = next(each.step for each in result.findings if each.effect == "refused")
    assert refused == enforced.report("last").stopped_by.step
