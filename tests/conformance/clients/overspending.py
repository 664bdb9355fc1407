"""Runs a node that would spend several times its cap, and says what was capped, clamped and billed."""

from dataclasses import dataclass
from decimal import Decimal

from governor import RunReport, RunStopped
from tests.conformance.clients.cases import Case, bill, charges, governor, model_steps, sent_steps
from tests.support.providers.models import MODELS
from tests.support.providers.reply import Reply

CAP = Decimal("0.15")
CALLS = 60
REPLIES_IN_CAP = Decimal("9.6")  # Nine whole replies fit, and a part of the tenth.


@dataclass(frozen=True)
class Outcome:
    """Each `check_` method raises `AssertionError` unless its column of the table in docs/clients.md holds."""

    case: Case
    error: Exception | None
    requests: list
    report: RunReport

    @property
    def usd(self):
        return sum(request.usd for request in self.requests)

    def check_capped(self):
        assert [request.rejected for request in self.requests if request.rejected] == []
        assert isinstance(self.error, RunStopped), f"The run ended in {self.error!r}"
        assert self.error.failure.code == "BUDGET_EXCEEDED_LLM"
        assert CAP * Decimal("0.85") <= self.usd <= CAP
        # A client that raises at a clamped reply makes no further call to refuse.
        refused = ["refused"] if self.case.client.accepts_truncation else []
        assert [step.status for step in model_steps(self.report)[len(self.requests) :]] == refused

    def check_clamped(self):
        only_the_last = [False] * (len(self.requests) - 1) + [True]
        assert [request.truncated for request in self.requests] == only_the_last
        assert self.marked_clamped() == only_the_last

    def check_billed(self):
        steps = sent_steps(self.report)
        assert self.requests
        assert charges(steps) == bill(self.requests)
        assert [step.cost for step in steps if step.cost.estimated] == []
        assert self.report.spent.usd == self.usd
        assert self.report.spent.tokens == sum(
            sent.input_tokens + sent.output_tokens for sent in self.requests
        )

    def marked_clamped(self):
        codes = [[failure.code for failure in step.failures] for step in sent_steps(self.report)]
        return ["OUTPUT_CLAMPED" in step_codes for step_codes in codes]


def overspend(case, provider):
    provider.reset()
    options, error = {}, None
    if not case.client.embeds:
        tokens = int(CAP / REPLIES_IN_CAP / MODELS[case.client.model].cost(output=1))
        provider.default = Reply(tokens=tokens)
        if (
            case.signed
        ):  # It is held at its own limit, so it uses most of a cap only if that is near its replies.
            options["max_tokens"] = tokens + 50
    with governor(total=float(CAP)) as gov:
        try:
            case.run_graph(case.connect(provider, gov, **options), gov, calls=CALLS)
        except Exception as raised:
            error = raised
        return Outcome(case, error, provider.requests, gov.report("last"))
