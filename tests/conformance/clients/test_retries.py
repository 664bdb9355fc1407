"""A library's own retries are attempts like any other, and never repeat a stop."""

from contextlib import suppress

import pytest

from governor import RunStopped
from tests.conformance.clients.cases import CASES, bill, charges, each, governor, model_steps, sent_steps
from tests.conformance.clients.overspending import CAP
from tests.support.providers.clients import call
from tests.support.providers.reply import Reply

pytestmark = pytest.mark.slow  # The first use of a client imports its library.

TOKENS = 2000
DROPPED = Reply(tokens=TOKENS, drop=True)
GATEWAY_TIMEOUT = Reply(tokens=TOKENS, status=504, billed=True)
RETRYING = [case for case in CASES if case.mode in case.client.retrying_modes]


def billed_failures(case):
    """Two that the client's library retries."""
    if case.client.model.startswith("gemini"):
        return [GATEWAY_TIMEOUT, GATEWAY_TIMEOUT]
    if case.client.model.startswith("mistral"):
        return [DROPPED, DROPPED]
    return [DROPPED, GATEWAY_TIMEOUT]


@each(CASES)
def test_a_stop_reaches_the_caller_and_is_not_retried(case, provider, backoffs):
    with governor(max_tokens=5) as gov:
        client = case.connect(provider, gov, retries=2)
        # The block may raise the stop again as it ends. What the call itself raises is the subject.
        with suppress(RunStopped), gov.run() as run, pytest.raises(Exception) as raised:
            call(client, case.mode)

        assert raised.type is RunStopped
        assert provider.requests == []
        assert backoffs == []
        assert [step.status for step in model_steps(run.report)] == ["refused"]


@each(RETRYING)
def test_each_retry_is_held_and_charged(case, provider, backoffs):
    """A call succeeds, the next succeeds on its third attempt, and the last fails until the cap is spent."""
    failures = billed_failures(case)
    provider.script(Reply(), *failures, Reply())
    provider.default = lambda request: failures[len(provider.requests) % 2]

    with governor(total=float(CAP)) as gov:
        client = case.connect(provider, gov, retries=60, max_tokens=TOKENS)
        with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
            case.run_graph(client, gov, calls=3)
        report = gov.report("last")

    steps, requests = sent_steps(report), provider.requests
    assert provider.rejections == []
    assert len(requests) > 4
    assert [step.status for step in steps] == ["ok", "failed", "failed", "ok"] + ["failed"] * (
        len(requests) - 4
    )
    for step, request in zip(steps, requests, strict=True):
        if step.status == "ok":
            assert charges([step]) == bill([request])
        else:
            assert step.cost.estimated
            assert step.cost.usd >= request.usd > 0
    assert provider.usd <= report.spent.usd <= CAP
    assert backoffs or case.wrapped  # It shows that the fixture sees this library's waits.
