"""A run's labels, from wherever the application gives them."""

from collections.abc import Mapping

from governor.errors import ProtocolError
from governor.util.serialization import fix_surrogates


def as_labels(given: object, origin: str) -> dict[str, str]:
    """Values become text, so that the tenant 7 and the tenant "7" share one cap. `None` is no label."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ProtocolError(
            f'{origin} must be a mapping such as {{"tenant": "acme"}}, not {type(given).__name__}.'
        )
    return {
        fix_surrogates(str(name)): fix_surrogates(str(value))
        for name, value in given.items()
        if value is not None
    }
