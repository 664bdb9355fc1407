"""With only the graph wrapped, every client is capped, clamped and billed."""

import pytest

from tests.conformance.clients.cases import CASES, bill, charges, each, governor, model_steps
from tests.support.providers.generation import filler
from tests.support.providers.reply import Reply

pytestmark = pytest.mark.slow  # The first use of a client imports its library.


@each(CASES)
def test_a_node_that_would_overspend_is_stopped_near_its_cap(case, outcome_of):
    outcome = outcome_of(case)

    outcome.check_capped()
    outcome.check_billed()
    if case.signed or case.client.embeds:
        assert not any(request.truncated for request in outcome.requests)
        assert not any(outcome.marked_clamped())
    else:
        outcome.check_clamped()


@each(CASES)
def test_a_roomy_cap_changes_nothing(case, provider):
    long_reply = Reply(tokens=8000)
    provider.default = long_reply
    [bare] = case.run_graph(case.connect(provider))
    provider.reset()
    provider.default = long_reply

    with governor(total=100) as gov:
        [governed] = case.run_graph(case.connect(provider, gov), gov)
        report = gov.report("last")

    assert governed.text == ("" if case.client.embeds else filler(8000))
    assert governed.data == bare.data
    assert report.failures == ()
    assert charges(model_steps(report)) == bill(provider.requests)
