"""Whole values, as `grounded` matches them."""

import pytest

from governor.util.text_index import TextIndex
from governor.util.whole_values import is_only_fragment, occurs_whole

ANN = "ann@example.com"


def is_found(value, text):
    return TextIndex([text]).find(value) is not None and occurs_whole(value, text)


def is_found_by_list(value, text):
    return TextIndex([text]).find(value) is not None and not is_only_fragment(value, text)


@pytest.mark.parametrize(
    "around",
    [
        *(
            "{}",
            "to {}.",
            "{}, and",
            "{}...",
            "{}!",
            "{}?",
            "{};",
            "{}: hi",
            "({})",
            "[{}]",
            "<{}>",
            "{{{}}}",
        ),
        *('"{}"', "'{}'", "`{}`", "**{}**", "“{}”", "«{}»", "- {}", "{} - and", "{}—and"),
        *("to={}", "to:{}", "x,{},y", "x|{}|y", "x\n{}\ny", "{}'s", "...{}", "请发给{}谢谢"),
    ],
)
@pytest.mark.parametrize(
    "value",
    [ANN, "A-17", "42", 42, 4.5, "https://example.com/a", "docs/a.md", "/var/log", "build", "Ann Lee"],
)
def test_punctuation_and_case_do_not_hide_a_value(value, around):
    text = around.format(str(value).swapcase())
    assert is_found(value, text) and is_found_by_list(value, text)


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        (ANN, [f"{start}{ANN}" for start in ("jo", "jo.", "jo-", "jo_", "jo+", "o'", "7", "é")]),
        (ANN, [f"{ANN}{end}" for end in (".evil.org", "-evil.org", "munity", "@evil.org", "2")]),
        ("@example.com", [ANN]),
        ("example.com", [ANN, "mail.example.com", "my-example.com", "example.com.au"]),
        ("A-17", ["A-170", "BA-17", "A-17-B", "X-A-17", "A-17.1"]),
        *(
            (
                number,
                ["142", "420", "4.42", "42.5", " .42", "A42", "A-42", "1.2.42", "42,000", "10:42", "42af3"],
            )
            for number in (42, "42")
        ),
        ("200", ["1,200"]),
        (
            "/var/log",
            [
                "/var/log" + end
                for end in ("/*.gz", "/*", "/.old", "/**/a", "/$APP", "*", ".*", "/../a", "/{a,b}")
            ],
        ),
        ("/var/log/", ["/var/log/*.gz", "/var/log/app"]),
        ("/data", [start + "/data" for start in (".", "..", "~", "/srv", "${HOME}", "**", "c:")]),
        (
            "build",
            [
                "build/tmp",
                "build/*",
                "build\\tmp",
                "app/build",
                "/build",
                "../build",
                ".build",
                "https://ci.example/build/1",
            ],
        ),
        ("c:\\data", ["c:\\data\\old", "c:\\data\\new"]),
        ("/srv/strasse", ["/srv/stra\xdfe"]),
        ("docs/a", ["docs/a/b", "old/docs/a", "docs/a.md"]),
        (
            "https://example.com",
            ["https://example.com" + end for end in (".org", "/a", "/?a", ":x@evil.org")],
        ),
    ],
)
def test_a_part_of_a_longer_value_is_not_found(value, texts):
    assert [text for text in texts if is_found(value, text)] == []


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (ANN, f"jo{ANN} or {ANN}"),
        (ANN, f"mailto:{ANN}?subject=hi"),
        (42, "$42.00"),
        ("42", "$42.00"),
        (42, "42kg"),
        (3, "a 3-day trip"),
        (42, "41,42,43"),
        (1042, "1,042"),
        ("123", "/orders/123"),
        ("A-17", "https://shop.example/orders/A-17/items"),
        ("shop.example", "https://shop.example/orders"),
        ("/var/log", "/var/log/ is full"),
        ("build", "remove ./build/."),
        ("/var/log/*.gz", "rm /var/log/*.gz"),
        (ANN, f"{ANN}/bob@example.com"),
        ("STRASSE", "Stra\xdfe"),
    ],
)
def test_a_value_is_found_in_its_usual_forms(value, text):
    assert is_found(value, text)


@pytest.mark.parametrize("value", [ANN, 42])
def test_a_source_that_is_not_accepted_is_passed_over(value):
    index = TextIndex()
    for source in "abc":
        index.add(source, f"{ANN} 42")
    assert [index.find(value, each.__eq__) for each in "bcad"] == ["b", "c", "a", None]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *(
            (number, text)
            for number in (4711, "4711")
            for text in ("INC-4711", "no.4711", "10:4711", "4711/2")
        ),
        (50, "EUR50"),
        (2031, "2031-05-06"),
        ("101", "101,102"),
        ("102", "101,102"),
        ("A17", "A17.Thanks"),
        ("A-17", "A-17-B"),
        ("db1", "db1.prod"),
        ("build", "build/tmp"),
        ("/var/log", "/var/log/*.gz"),
        ("main.py", "src/main.py"),
        ("ann.lee", "ann.lee@example.com"),
        ("acme/shop", "https://git.example/acme/shop/pulls"),
        ("shop.example", "https://shop.example:8080/orders"),
        ("10.0.0.1", "10.0.0.1:8080"),
        ("10.0.0.9", "10.0.0.1-10.0.0.9"),
        ("https://shop.example", "See.https://shop.example/"),
        ("STRASSE", "Stra\xdfe"),
    ],
)
def test_the_list_form_takes_a_part_of_a_value(value, text):
    assert is_found_by_list(value, text)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *((ANN, text) for text in (f"jo.{ANN}", f"o'{ANN}", f"{ANN}.evil.org", f"jo{ANN} and {ANN}-x")),
        (f"Write to {ANN}", f"Write to {ANN}.au"),
        ("example.com", "mail.example.com"),
        ("10.0.0.1", "10.0.0.1.evil.org"),
        ("https://example.com", "https://example.com/a"),
        ("https://example.com/a/", "https://example.com/a/b"),
        ("example.com/a", "example.com/a/b"),
        ("strasse@example.com", "stra\xdfe@example.com"),
        ("ann@fa\xdf.example", "ann@fass.example"),
        ("https://fass.example", "https://fa\xdf.example"),
    ],
)
def test_neither_form_takes_another_address(value, text):
    assert not is_found_by_list(value, text) and not is_found(value, text)
