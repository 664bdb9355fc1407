"""Loads the primary adapter if the application imports its framework only after a run has begun.

It cannot be loaded during that import, when the framework's modules are incomplete. So a hook that the framework
reads before each call loads it then, and the framework goes on to read the hook that the adapter has added.
"""

import functools
from typing import Any

from governor.adapter import registry
from governor.adapter.runtime import SCOPES


@functools.cache
def load_primary_on_first_call() -> None:
    import wrapt

    wrapt.register_post_import_hook(_add_hook, f"{registry.PRIMARY}.tracers.context")


def _add_hook(module: Any) -> None:
    module.register_configure_hook(_LoadingVariable(), False)


class _LoadingVariable:
    """Acts as the context variable of a hook that never has a handler."""

    def get(self) -> None:
        if SCOPES.get():
            registry.primary()
