"""Fixtures for tests that call the mock provider with real clients."""

import asyncio
import os
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

_AMBIENT = ("OPENAI_", "AZURE_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "AWS_", "OLLAMA_", "MISTRAL_")


@pytest.fixture
def provider(monkeypatch, tmp_path):
    """A running `MockProvider`, in an environment where no client finds credentials or another address."""
    from tests.support.providers.server import MockProvider

    for name in [name for name in os.environ if name.startswith(_AMBIENT)]:
        monkeypatch.delenv(name)
    # tiktoken would download its vocabularies. LlamaIndex ships them.
    [llama_index] = find_spec("llama_index.core").submodule_search_locations
    environment = {
        "AWS_CONFIG_FILE": tmp_path / "no-aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "no-aws-credentials",
        "AWS_EC2_METADATA_DISABLED": "true",
        "OPENAI_AGENTS_DISABLE_TRACING": "true",
        "TIKTOKEN_CACHE_DIR": Path(llama_index, "_static/tiktoken_cache"),
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    with MockProvider() as running:
        yield running


@pytest.fixture
def backoffs(monkeypatch):
    """Skips every sleep outside Governor's own threads, so that retries are immediate. Lists the seconds skipped."""
    import anyio

    skipped, real_sleep, real_async_sleep = [], time.sleep, asyncio.sleep

    def shorten(seconds):
        if seconds <= 0 or threading.current_thread().name.startswith("governor"):
            return seconds
        skipped.append(seconds)
        return 0

    async def async_sleep(seconds, result=None):
        return await real_async_sleep(shorten(seconds), result)

    monkeypatch.setattr(time, "sleep", lambda seconds: real_sleep(shorten(seconds)))
    monkeypatch.setattr(asyncio, "sleep", async_sleep)
    monkeypatch.setattr(anyio, "sleep", async_sleep)
    return skipped
