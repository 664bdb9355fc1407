"""Cards, IBANs, SSNs, email addresses and patterns."""

import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.detectors.scanner import SECRET_WORDS, Scanner
from governor.protocol.scalars import CONTENT_KINDS
from governor.telemetry.redaction import Redactor
from governor.util.serialization import canonical_json

FOUND = {
    "payment_cards": [
        *("4242424242424242", "4242 4242 4242 4242", "5555-5555-5555-4444", "4242.4242.4242.4242"),
        *(
            "3782 822463 10005",
            "2223003122003222",
            "6011 1111 1111 1117",
            "3566002020360505",
            "36227206271667",
        ),
        *(
            "42424242 42424242",
            "4242\xa04242\xa04242\xa04242",
            "\uff14\uff12" * 8,
            "6205 5000 0000 0000 004",
        ),
    ],
    "ibans": [
        "DE89370400440532013000",
        "GB82 WEST 1234 5698 7654 32",
        "nl91abna0417164300",
        "NO93-8601-1117-947",
    ],
    "us_ssns": ["536-90-4399", "536 90 4399", "078-05-1120"],
    "emails": ["ann@shop.example", "a.b+c@mail.shop.example", "digit@shop.example", "zo\xeb@caf\xe9.example"],
    r"PRJ-\d+ (?i:draft)": ["PRJ-17 Draft"],
}
NOT_FOUND = {
    "payment_cards": [
        *(
            "4242424242424241",
            "1234567812345670",
            "9000000000000001",
            "1767225600009",
            "424242424242424242424242",
        ),
        *("0.4242424242424242", "402-4242424-2424240", "+49 151 2345 6787", "ab4242424242424242" + "c" * 22),
        "aaaaaaaa-4242-4242-4242-4242abcdefab",
    ],
    "ibans": [
        "DE89370400440532013001",
        "ZZ89370400440532013000",
        "DE893704004405320130001",
        "AB12 is a flight",
    ],
    "us_ssns": [
        "000-12-3456",
        "666-12-3456",
        "912-34-5678",
        "536-00-4399",
        "536904399",
        "1-536-90-4399",
        "53690-4399",
    ],
    "emails": [
        "@ann",
        "ann@localhost",
        "react@18.2.0",
        "logo@2x.png",
        "5 @ 3.50",
        "git@github.com",
        "git@git.example:shop/app.git",
        "ssh -p 22 -v ann@db.example",
        "scp a ann@db.example:/srv",
        "postgres://ann@db.example/shop",
    ],
    r"PRJ-\d+ (?i:draft)": ["prj-17 draft"],
}


def cases(table):
    return [(kind, value) for kind, values in table.items() for value in values]


@pytest.mark.parametrize(("kind", "value"), cases(FOUND))
@pytest.mark.parametrize(
    "encode",
    [
        str,
        quote,
        quote_plus,
        lambda text: quote(quote(text)),
        lambda text: json.dumps(json.dumps(text))[3:-3],
    ],
)
def test_it_is_found_and_masked_in_any_encoding(kind, value, encode):
    for around in ("{}", "Use {}.", "first\\n{} 12/30", "?a=1&b={}&c=2"):
        assert Scanner([kind]).mask_text(around.format(encode(value))) == around.format("[redacted]")


@pytest.mark.parametrize(("kind", "value"), cases(NOT_FOUND))
def test_what_only_looks_like_it(kind, value):
    assert Scanner([kind]).find(f"Order {value} has shipped") == []


def test_a_card_by_itself_may_be_grouped_in_any_way():
    assert Scanner(["payment_cards"]).mask_text("Use 42 424-2 42 42 42 42 42.") == "Use [redacted]."


def test_keys_and_numbers_are_searched():
    value = {"ann@shop.example": [4242424242424242, 4242424242424241], "id": 536904399, "user_ssn": 536904399}
    masked = json.loads(Scanner(CONTENT_KINDS).mask_json(canonical_json(value).decode()))
    assert masked == {
        "[redacted]": ["[redacted]", 4242424242424241],
        "id": 536904399,
        "user_ssn": "[redacted]",
    }


@pytest.mark.parametrize(("kind", "value"), [(kind, values[0]) for kind, values in FOUND.items()])
def test_a_preview_never_ends_in_a_part_of_it(kind, value):
    redactor = Redactor(SECRET_WORDS, [kind])
    for length in range(200):
        data = canonical_json([{"token": "x" * length}, f"{value} {'.' * 200}"])
        assert value[:4] not in redactor.redact_json(data, 40)
        assert value[:4] not in redactor.redact_text(f"token={'x' * 2 * length} {value} {'.' * 200}", 40)


PIECES = [
    "token",
    "name",
    "value",
    "--secret",
    "headers",
    "4242",
    "a@b.cd",
    "%22",
    "\\n",
    *"\"'\\:=<>{}[](),| -\n",
]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.sampled_from(PIECES[:5])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.recursive(
        texts | st.integers(), lambda each: st.lists(each) | st.dictionaries(texts, each), max_leaves=8
    )
)
def test_masked_json_is_still_json(value):
    masked = Scanner(CONTENT_KINDS, SECRET_WORDS).mask_json(canonical_json([value]).decode())
    assert len(json.loads(masked)) == 1
