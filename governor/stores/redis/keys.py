"""The names of Redis keys. A script's keys have the same part in braces, so Cluster keeps them together."""

import os
from urllib.parse import quote, unquote

FORMAT = b"governor:format"
ALL_CAPS = b"governor:{task:*}:caps"


def run(run_id: str) -> bytes:
    return f"attribution:exec_{run_id}".encode(errors="surrogatepass")


def span(span_id: str) -> bytes:
    return f"governor:span:{span_id}".encode(errors="surrogatepass")


def index(task: str | None) -> list[bytes]:
    """Of one task's runs, or of all."""
    suffix = b"" if task is None else b":" + _quoted(task)
    return [b"governor:{runs}:started" + suffix, b"governor:{runs}:expiring" + suffix]


def space(name: str) -> bytes:
    return b"governor:{space:%s}" % _quoted(name)


def spaces(prefix: str) -> bytes:
    """A pattern, which leaves out the receipts beside them."""
    return b"governor:{space:%s*}" % _quoted(prefix)


def space_of(key: bytes) -> str:
    return unquote(key.removeprefix(b"governor:{space:").removesuffix(b"}"), errors="surrogatepass")


def ledger(task: str) -> list[bytes]:
    """In the order of ledger.lua."""
    prefix = _task(task)
    return [prefix + part for part in (b":caps", b":windows", b":holds", b":leases", b":ended")]


def task_of(caps: bytes) -> str:
    return unquote(caps.removeprefix(b"governor:{task:").removesuffix(b"}:caps"))


def turns(task: str, key: str) -> bytes:
    return _task(task) + b":turns:" + _quoted(key)


def receipt(beside: bytes) -> bytes:
    """A new key with the hash tag of another."""
    return beside + b":receipt:" + os.urandom(12).hex().encode()


def _task(task: str) -> bytes:
    return b"governor:{task:%s}" % _quoted(task)


def _quoted(text: str) -> bytes:
    """With no brace or glob left in it."""
    return quote(text, safe=":", errors="surrogatepass").encode()
