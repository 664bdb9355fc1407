"""Hooks in the HTTP libraries. Each is installed when its library is imported, and acts only inside a run."""

import functools
import pkgutil
from typing import Any

import wrapt

_SDKS = ("anthropic", "cerebras.cloud.sdk", "groq", "together")
"""They are made by one generator. OpenAI's is too, but lets errors through."""

HOOKS = {
    "aiohttp": "aiohttp_session",
    "botocore.client": "botocore_events",
    "httpx": "httpx_transports",
    "httpx2": "httpx_transports",
    "requests": "requests_adapter",
    **{f"{sdk}._base_client": "sdk_clients" for sdk in _SDKS},
}
"""By library, the module here whose `install` is given it."""


def install() -> None:
    for library, hook in HOOKS.items():
        wrapt.register_post_import_hook(functools.partial(_install, hook), library)


def _install(hook: str, library: Any) -> None:
    pkgutil.resolve_name(f"{__name__}.{hook}:install")(library)
