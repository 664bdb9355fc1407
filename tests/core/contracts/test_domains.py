"""These URLs are only parsed. Nothing here opens a connection."""

import copy

import pytest

from governor.contracts.domains import allows, filter_records, pattern, urls_in

PATTERNS = ("*.example.org", "example.com", "b\xfccher.example", "strasse.example", "[2001:db8::1]")


@pytest.mark.parametrize(
    "url",
    [
        "https://example.org",
        "HTTPS://A.b.Example.ORG.:8443/x?y=https://other.test#z",
        "https://other.test:pw@example.com/",
        "//example.com/a",
        "example.com/a",
        " example.com:8080 ",
        "https://xn--bcher-kva.example",
        "https://B\xdcCHER.example",
        "http://[2001:DB8:0::1]:80/",
    ],
)
def test_allowed(url):
    assert allows(PATTERNS, url)


@pytest.mark.parametrize(
    "url",
    [
        "https://www.example.com",
        "https://notexample.org",
        "https://example.org.other.test",
        "https://example.org@other.test",
        "https://other.test/example.org",
        "https://other.test#@example.org",
        "https://other.test\\@example.org",
        "https://other.test\\.example.org",
        "https://other.test%2f.example.org",
        "https://other.test .example.org",
        "https://example.org:x",
        "https://ex\u0430mple.org",
        "https://stra\xdfe.example",
        "https:other.test",
        "//other.test",
        "other.test/https://example.org",
        "file://example.org/a",
        "mailto:a@example.org",
        "http://[",
        "",
    ],
)
def test_not_allowed(url):
    assert not allows(PATTERNS, url)


@pytest.mark.parametrize(
    "text", ["https://example.org", "example.org/a", "example.org:80", "a.*.org", ".org"]
)
def test_a_pattern_is_a_host_alone(text):
    with pytest.raises(ValueError, match="not a host alone"):
        pattern(text)


@pytest.mark.parametrize(
    ("args", "urls"),
    [
        ({"query": "news: example.org at 10:30", "curl": "x", "n": 1}, []),
        ({"a": [{"b": ("ftp://a.test/x",)}], "c": "//b.test/y"}, ["ftp://a.test/x", "//b.test/y"]),
        ({"q": "See (https://a.test), [b](HTTP://b.test/p)."}, ["https://a.test", "HTTP://b.test/p"]),
        ({"q": "https://a.test,https://b.test"}, ["https://a.test", "https://b.test"]),
        ({"q": "https://a.test/?next=https://b.test"}, ["https://a.test/?next=https://b.test"]),
        ({"q": '<a href="https://a.test">'}, ["https://a.test"]),
        ({"q": "https://a.test'@b.test"}, ["https://a.test'@b.test"]),
        ({"q": "\u770bhttps://a.test\xa0now"}, ["https://a.test"]),
        ({"q": "https:/a.test"}, ["https:/a.test"]),
        (
            {"URL": "a.test/x", "image_urls": ["b.test"], "baseUri": "c.test"},
            ["a.test/x", "b.test", "c.test"],
        ),
        (
            {"url": "https://a.test/x https://b.test"},
            ["https://a.test/x https://b.test", "https://a.test/x", "https://b.test"],
        ),
        ({"url": "/docs", "link": "", "href": "/\\a.test"}, ["/\\a.test"]),
        ("https://a.test", ["https://a.test"]),
    ],
)
def test_urls_in(args, urls):
    assert urls_in(args) == urls


def test_records_from_elsewhere_are_dropped_from_a_copy():
    good, bad = {"url": "https://example.org/a"}, {"Link": "https://other.test"}
    result = {"hits": [good, bad, {"href": "/a", "more": (bad, good)}], "top": bad, "n": 3}
    before = copy.deepcopy(result)
    assert filter_records(PATTERNS, result) == ({"hits": [good, {"href": "/a", "more": (good,)}], "n": 3}, 5)
    assert result == before
    assert filter_records(PATTERNS, bad) == (None, 1)


@pytest.mark.parametrize(
    ("result", "checked"), [([{"url": "example.com"}], 1), ([{"url": None}], 0), ("a", 0)]
)
def test_a_result_with_nothing_to_drop_is_the_same_object(result, checked):
    kept, count = filter_records(PATTERNS, result)
    assert kept is result
    assert count == checked
