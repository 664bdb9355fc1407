"""Whole values, as `grounded` matches them."""

import pytest

from governor.util.text_index import TextIndex, occurs_whole

ANN = "ann@example.com"


def is_found(value, text):
    index = TextIndex([text], whole_numbers=True)
    first, again = (index.find(value, occurs=occurs_whole) for _ in range(2))
    assert first == again
    return first is not None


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
    "value", [ANN, "A-17", "42", 42, 4.5, "https://example.com/a", "docs/a.md", "Ann Lee"]
)
def test_punctuation_and_case_do_not_hide_a_value(value, around):
    assert is_found(value, around.format(str(value).swapcase()))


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
