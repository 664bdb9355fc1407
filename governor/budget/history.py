"""What this process has seen of each model's replies."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

RECENT_REPLIES = 32
MAX_MODELS = 1024
MAX_SERVED_MODELS = 8


@dataclass(slots=True)
class ModelHistory:
    outputs: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT_REPLIES))
    """The output tokens of each choice. A reply that a clamp cut counts double, as it wanted more."""
    overruns: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT_REPLIES))
    """The output of each reply that its limit did not apply to."""
    served: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_SERVED_MODELS))
    """The other names that replies have given, as they do behind a gateway or an Azure deployment."""
    requests_unseen: bool = False
    """A call was expected to send a request through a hook, and did not."""


def model_histories() -> Callable[[str, str], ModelHistory]:
    """Returns a lookup by address and model name."""
    return lru_cache(MAX_MODELS)(lambda address, model: ModelHistory())
