"""Redis key names. The keys that one script uses share a hash tag (in braces), so they are in one Cluster slot."""

import os
from urllib.parse import quote, unquote

FORMAT = b"governor:format"
RUN_INDEX = [
    b"governor:{runs}:" + part for part in b"started expiring indexed numbers entries bitmaps bounds".split()
]
"""In the order that index.lua expects."""
RUNS_STARTED, RUNS_PENDING, _, RUN_NUMBERS, RUN_ENTRIES, _, _ = RUN_INDEX
CAPS_PATTERN = b"governor:{task:*}:caps"
LEDGERS = b"governor:ledgers"
RECEIPT_SECONDS = 120

_LEDGER_PARTS = b"caps windows holds leases ended overrides thresholds audit spend listed".split()


def run(run_id: str) -> bytes:
    return f"attribution:exec_{run_id}".encode(errors="surrogatepass")


def span(span_id: str) -> bytes:
    return f"governor:span:{span_id}".encode(errors="surrogatepass")


def task_runs(task: str) -> list[bytes]:
    """The two sorted sets that list one task's runs: by start, and by expiry."""
    return [key + b":" + _escape(task) for key in (RUNS_STARTED, RUNS_PENDING)]


def space(name: str) -> bytes:
    return b"governor:{space:%s}" % _escape(name)


def space_pattern(prefix: str) -> bytes:
    """A SCAN pattern that matches spaces, but not their receipt keys."""
    return b"governor:{space:%s*}" % _escape(prefix)


def space_name(key: bytes) -> str:
    return unquote(key.removeprefix(b"governor:{space:").removesuffix(b"}"), errors="surrogatepass")


def ledger(name: str) -> list[bytes]:
    """A ledger's keys, in the order that ledger_keys.lua expects."""
    prefix = _task_prefix(name)
    return [b"%s:%s" % (prefix, part) for part in _LEDGER_PARTS]


def ledger_part(name: str, part: str) -> bytes:
    return _task_prefix(name) + b":" + _escape(part)


def task_name(caps: bytes) -> str:
    return unquote(caps.removeprefix(b"governor:{task:").removesuffix(b"}:caps"))


def rate_slots(task: str, key: str) -> bytes:
    return _task_prefix(task) + b":turns:" + _escape(key)


def receipt(key: bytes) -> bytes:
    """A unique key with the same hash tag as `key`. It records that a request took effect, in case of a retry."""
    return key + b":receipt:" + os.urandom(12).hex().encode()


def _task_prefix(task: str) -> bytes:
    return b"governor:{task:%s}" % _escape(task)


def _escape(text: str) -> bytes:
    """Percent-encode the text, so that it contains no braces or glob characters."""
    return quote(text, safe=":", errors="surrogatepass").encode()
