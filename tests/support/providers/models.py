"""The mock's models. Their rates are typed from the providers' price lists, and never read from Governor."""

from dataclasses import dataclass
from decimal import Decimal


@dataclass(frozen=True)
class Model:
    """Rates are USD for a million tokens. `served_as` is the name in replies, where it differs."""

    input: str
    output: str = "0"
    cache_read: str = "0"
    cache_write: str = "0"
    cache_write_1h: str = "0"
    max_output: int = 0
    served_as: str | None = None
    reasons: bool = False

    def cost(self, **tokens):
        return sum(Decimal(getattr(self, rate)) * count for rate, count in tokens.items()) / 1_000_000


MODELS = {
    "gpt-4o": Model("2.5", "10", "1.25", max_output=16_384, served_as="gpt-4o-2024-08-06"),
    "gpt-4o-mini": Model("0.15", "0.6", "0.075", max_output=16_384, served_as="gpt-4o-mini-2024-07-18"),
    "gpt-4.1": Model("2", "8", "0.5", max_output=32_768, served_as="gpt-4.1-2025-04-14"),
    "gpt-5": Model("1.25", "10", "0.125", max_output=128_000, served_as="gpt-5-2025-08-07", reasons=True),
    "o3": Model("2", "8", "0.5", max_output=100_000, served_as="o3-2025-04-16", reasons=True),
    "text-embedding-3-large": Model("0.13"),
    "text-embedding-3-small": Model("0.02"),
    "claude-sonnet-4-6": Model("3", "15", "0.3", "3.75", "6", max_output=128_000),
    "claude-haiku-4-5": Model(
        "1", "5", "0.1", "1.25", "2", max_output=64_000, served_as="claude-haiku-4-5-20251001"
    ),
    # A regional profile costs a tenth more than the model that its replies name.
    "us.anthropic.claude-sonnet-4-6": Model(
        "3.3", "16.5", "0.33", "4.125", "6.6", max_output=128_000, served_as="claude-sonnet-4-6"
    ),
    "amazon.nova-pro-v1:0": Model("0.8", "3.2", "0.2", max_output=10_000),
    "gemini-3.5-flash": Model("1.5", "9", "0.15", max_output=65_536),
    "gemini-embedding-001": Model("0.15"),
    "mistral-large-2411": Model("2", "6", max_output=131_072),
    "llama3.2": Model("2", "8", max_output=131_072),
}

# Azure's deployments. One may also have the name of its model.
DEPLOYMENTS = {
    "support-chat": "gpt-4o",
    "support-reasoning": "gpt-5",
    "support-search": "text-embedding-3-large",
}

# For `budget.prices`: a self-hosted model has no list price.
SELF_HOSTED_PRICES = {"llama3.2": {"input": 2, "output": 8}}
