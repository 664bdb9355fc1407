import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.telemetry.redaction import Redactor
from governor.util.serialization import canonical_json

REDACTOR = Redactor(["password", "token", "authorization", "api_key", "secret"])


def shown(value):
    return json.loads(REDACTOR.redact_json(canonical_json(value), None))


@pytest.mark.parametrize(
    "key",
    [
        "token",
        "access_token",
        "refreshToken",
        "APIToken",
        "apiKey",
        "X-Api-Key",
        "APIKEY",
        "API key",
        "token2",
    ],
)
@pytest.mark.parametrize("secret", ['a "b" \\', 17, None, ["x", {"y": "]}"}]])
def test_a_secret_of_any_type_is_hidden_at_any_depth_of_json_text(key, secret):
    value, expected = {key: secret, "z": 1}, {key: "[redacted]", "z": 1}
    for _ in range(4):
        assert shown(value) == expected
        value, expected = [json.dumps(value, indent=1)], [json.dumps(expected, indent=1)]


@pytest.mark.parametrize(
    "key", ["max_tokens", "total_tokens", "maxTokens", "MAX_TOKENS", "tokenizer", "secretary"]
)
def test_a_longer_word_is_not_a_secret(key):
    value = {key: 5, "text": f"{key}=5", "note": "token"}
    assert shown(value) == value


@pytest.mark.parametrize(
    "template",
    [
        "password=@ and more",
        "DB_PASSWORD: @",
        "GET /find?api-key=@&page=2",
        "Authorization: @",
        "sent Bearer @ today",
        "postgres://ann:@\0db.example:5432/main",
        "redis://:@\0db.example",
        "{'token': '@', 'page': 2}",
        'login(secret="@", page=2)',
        "headers['X-Api-Key'] = '@'",
    ],
)
def test_secrets_in_text(template):
    def fill(secret):
        return template.replace("@", secret).replace("\0", "@")

    expected = fill("[redacted]")
    assert REDACTOR.redact_text(fill("hunter2")) == expected
    assert shown([fill("hunter2")]) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "Authorization: Basic hunter2",
        "password=ab,hunter2",
        "password=ab'hunter2",
        "password=(ab)hunter2",
        "password='ab hunter2",
        "{'token': b'ab hunter2'}",
        "token=Secret('ab hunter2')",
        "amqp://ann:a@b/hunter2@host",
        "amqp://ann@example.org:hunter2@host",
        r"first\ntoken=hunter2",
    ],
)
def test_awkward_secrets_in_text(text):
    assert "hunter2" not in REDACTOR.redact_text(text)
    assert "hunter2" not in str(shown({text: text}))


@pytest.mark.parametrize("text", ["https://example.org:8443/ann@home", "The token has expired.", "password:"])
def test_harmless_text_is_left_alone(text):
    assert REDACTOR.redact_text(text) == text


def test_no_cut_shows_any_part_of_a_secret():
    secret = "§" * 60
    texts = [
        f"db://ann:{secret}@host",
        f"é\x01 token={secret}",
        json.dumps({"apiKey": [secret]}, ensure_ascii=False),
    ]
    data = canonical_json([{"password": secret}, {"token": {"a": secret}}, *texts, "Bearer " + "Z" * 60])
    for limit in range(len(data)):
        preview = REDACTOR.redact_json(data, limit)
        assert not {"§", "Z"} & set(preview)
        assert len(preview) <= limit + 1
    assert preview == REDACTOR.redact_json(data, None)


def test_only_a_cut_preview_ends_in_an_ellipsis():
    assert REDACTOR.redact_json(canonical_json("😀" * 8), 10) == '"' + "😀" * 8 + '"'
    assert REDACTOR.redact_json(canonical_json("😀" * 99), 10) == '"' + "😀" * 9 + "…"


def test_the_words_are_the_users_own():
    data = canonical_json({"cardNumber": 1, "token": 2, "Contraseña": 3})
    hidden = json.loads(Redactor(["card number", "contraseña", ""]).redact_json(data, None))
    assert hidden == {"cardNumber": "[redacted]", "token": 2, "Contraseña": "[redacted]"}
    assert Redactor([]).redact_json(data, None) == data.decode()


pieces = st.lists(st.sampled_from(["token", "Bearer ", "://", *"\"'\\:=@{}[] ,u\n\x01é"])).map("".join)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.recursive(pieces, lambda inner: st.lists(inner) | st.dictionaries(pieces, inner), max_leaves=5),
    st.integers(0, 40),
)
def test_any_json_stays_json_and_can_be_cut_anywhere(value, limit):
    assert type(shown(value)) is type(value)
    assert len(REDACTOR.redact_json(canonical_json(value), limit)) <= limit + 1
