"""`allowed_domains`: finds URLs in data and checks their parsed hosts."""

import ipaddress
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

import idna

from governor.contracts.data import JsonView
from governor.util.error_text import quoted

_RECORD_KEYS = ("url", "link", "href")
_URL_KEY = re.compile(r"(?:(?:^|[\W_])(?i:url|uri|link|href)|[a-z](?:Url|URL|Uri|URI|Link|Href))[sS]?$")
_RELATIVE = re.compile(r"$|[#?]|\.\.?/|/(?![\s/\\])")
_HAS_SCHEME = re.compile(r"//|[a-z][a-z0-9+.-]*:(?!\d+(?:[/?#]|$))", re.IGNORECASE)
_START = r"(?:\b[a-z][a-z0-9+]{0,30}://|https?:(?=[\w/\\]))"
# A URL that follows `=` or `/` inside another is a part of its query or path.
_URL_IN_TEXT = re.compile(
    rf"""{_START}(?:[^\s/?#]{{0,2000}}@)?(?:[=/]{_START}|(?!{_START})(?u:[^\s<>"'`]))++|^//[\w-]+\.\S+$""",
    re.IGNORECASE | re.ASCII,
)
_PUNCTUATION = ".,;:!?)}*|([\u2019\u201d\u3002"


def pattern(text: str) -> str:
    """Normalize a host, `*.host` or `*`. Raises ValueError for anything else."""
    if text == "*":
        return text
    wildcard = "*." if text.startswith("*.") else ""
    rest = text.removeprefix(wildcard)
    if host := _normalize_host(rest):
        return wildcard + host
    host = _parse_host(rest.replace("//*.", "//").lstrip("*."))
    hint = f"Write `{host}`, or `*.{host}`" if host else "Write it like `example.org`, or `*.example.org`"
    raise ValueError(
        f"{quoted(text)} is not a host alone. {hint} with its subdomains: no scheme, port or path."
    )


def allows(patterns: Iterable[str], url: str) -> bool:
    """Whether the host of `url` is allowed. A URL with no host, or one that parsers disagree on, is not."""
    host = _parse_host(url)
    globs = map(pattern, patterns)  # `*.host` includes the host itself.
    return host is not None and any(fnmatchcase(host, each) or each == f"*.{host}" for each in globs)


def urls_in(args: object) -> list[str]:
    """Return the distinct URLs in `args`, in order."""
    return list(dict.fromkeys(_find_urls(JsonView(args).value, under_url_key=False)))


def filter_records(patterns: Iterable[str], result: Any) -> tuple[Any, int]:
    """Return `result` without the records that link to other hosts, and how many records had a link."""
    patterns, checked, ancestors = tuple(patterns), 0, set[int]()

    def rejects(record: object) -> bool:
        nonlocal checked
        if not isinstance(record, Mapping):
            return False
        links = [link for key, link in record.items() if str(key).lower() in _RECORD_KEYS]
        links = [link for link in links if isinstance(link, str) and not _RELATIVE.match(link.strip())]
        checked += bool(links)
        return not all(allows(patterns, link) for link in links)

    def without_rejected(value: Any) -> Any:
        """Return a copy without the rejected records, or `value` itself if it has none."""
        if not isinstance(value, Mapping | list | tuple) or id(value) in ancestors:
            return value
        ancestors.add(id(value))
        items = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
        kept = {key: without_rejected(item) for key, item in items.items() if not rejects(item)}
        ancestors.remove(id(value))
        if len(kept) == len(items) and all(kept[key] is item for key, item in items.items()):
            return value
        if isinstance(value, Mapping):
            return kept
        return tuple(kept.values()) if isinstance(value, tuple) else list(kept.values())

    return None if rejects(result) else without_rejected(result), checked


def _find_urls(value: Any, under_url_key: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_urls(key, under_url_key=False)
            yield from _find_urls(item, under_url_key=bool(_URL_KEY.search(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _find_urls(item, under_url_key)
    elif isinstance(value, str):
        text = value.strip()
        whole = under_url_key and not _RELATIVE.match(text)
        if whole:
            yield text
        if ":" in text or text.startswith("//"):
            yield from (_trim_url(url) for url in _URL_IN_TEXT.findall(text) if not (whole and url == text))


def _trim_url(url: str) -> str:
    """Remove trailing punctuation that belongs to the surrounding sentence."""
    return url.rstrip(_PUNCTUATION if "://[" in url else _PUNCTUATION + "]")


def _parse_host(url: str) -> str | None:
    url = url.strip()
    try:
        parts = urlsplit(url if _HAS_SCHEME.match(url) else f"//{url}")
        _ = parts.port  # Raises for a port that is not a number.
    except ValueError:
        return None
    # Browsers end the host at a backslash and Python's clients do not; `file:` ignores its host.
    if "\\" in parts.netloc or parts.scheme == "file":
        return None
    return _normalize_host(parts.hostname or "")


def _normalize_host(host: str) -> str | None:
    try:
        if ":" in host:
            return str(ipaddress.IPv6Address(host.removeprefix("[").removesuffix("]")))
        host = host.lower() if host.isascii() else idna.encode(host, uts46=True).decode()
    except ValueError:
        return None
    host = host.removesuffix(".")
    return host if re.fullmatch(r"[\w-]+(\.[\w-]+)*", host) else None
