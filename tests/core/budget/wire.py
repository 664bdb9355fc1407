"""What the budget tests share. The loopback server counts a token for every four bytes."""

from decimal import Decimal

from tests.core.engine.pipeline.builders import govern

LONG = "word " * 20_000
"""A reply that is longer than any limit in these tests."""
PRICES = {"gpt-4o": {"input": 1, "output": 10, "cache_read": "0.1"}}


def budgeted(llm=None, *, http=True, **budget):
    return govern({"budget": {"prices": PRICES, "allocations": {"llm": llm}} | budget}, http=http)


def usd(tokens_in, tokens_out):
    return Decimal(tokens_in + 10 * tokens_out) / 10**6


def bill(server):
    return usd(server.billed.input, server.billed.output)


def limit_in(request):
    """The most output that a server might allow this request."""
    limits = [request.get(key) for key in ("max_tokens", "max_completion_tokens", "max_output_tokens")]
    return max(filter(None, limits), default=None)
