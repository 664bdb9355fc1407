"""Secrets in their ordinary forms are found, and ordinary data is not."""

import json
from urllib.parse import quote

import pytest

from governor.detectors.scanner import SECRET_WORDS, Scanner
from governor.telemetry.redaction import Redactor
from governor.util.serialization import canonical_json

REDACTOR = Redactor(SECRET_WORDS)
STRICT = Scanner(["secrets"])
SECRET = "Zq7xWv9k"

TEXTS = [
    "Proxy-Authorization: §\r\nAccept: */*",
    "curl -H 'X-Api-Key: §' https://shop.example",
    "curl -u ann:§ https://shop.example",
    "https://shop.example/a?page=2&access_token=§&sort=up",
    "https://files.example/a?sv=1&sig=§&se=2",
    "Server=db;Uid=ann;Pwd=§;Database=shop",
    "KeyError: login failed with token: §, try again",
    'OperationalError("host=db password=§ port=5432")',
    "Settings(user='ann', client_secret='§')",
    "MYSQL_PWD=§ make",
    "SMTPPASSWORD=§ make",
    "DB_PASS=§ make",
    'export AWS_ACCESS_KEY="§"',
    "ENV API_KEY §\nRUN make",
    "deploy --auth-token § --force",
    "deploy --password='§' --force",
    "mysql -u ann -p§ shop",
    "sshpass -p § ssh host",
    "machine shop.example login ann password §",
    "CREATE USER ann WITH PASSWORD '§';",
    "CREATE USER ann IDENTIFIED BY '§';",
    "Hello, my password is § if you need it",
    "- **API key**: §\n- **Region**: west",
    "**Token:** §\nDone",
    "<b>Password:</b> §\nDone",
    "| Setting | Value |\n|---|---|\n| API key | § |\n| Region | west |",
    "| user | password | role |\n|---|---|---|\n| ann | § | admin |\n| bob | § | guest |",
    "user,password,role\nann,§,admin\nbob,§,guest",
    "[db]\npassword = §\nport = 5432",
    "Password:\n§\nDone",
    "### Password\n§\nDone",
    "__Password__: §\nDone",
    "API key - § (do not share)",
    "| Token | § | for tests |",
    "X-Auth: §\nHost: shop.example",
    '<Password id="1" value="§"/>',
    '<login><ws:Password type="text">§</ws:Password><user>ann</user></login>',
    '<add key="ApiKey" value="§"/><add key="Region" value="west"/>',
    '<property name="db.password">§</property>',
    "<entry><name>token</name><value>§</value></entry>",
    "env:\n  - name: REGION\n    value: west\n  - name: API_KEY\n    value: §\n  - name: MODE\n    value: on",
    "Header(name='Authorization', value='§')",
    "[(b'host', b'shop.example'), ('x-api-key', '§')]",
    'os.putenv("API_KEY", "§")',
]


def fill(template, secret):
    return template.replace("§", secret)


@pytest.mark.parametrize("template", TEXTS)
def test_only_the_secret_is_masked(template):
    expected = fill(template, "[redacted]")
    assert REDACTOR.redact_text(fill(template, SECRET)) == expected
    assert json.loads(REDACTOR.redact_json(canonical_json([fill(template, SECRET)]), None)) == [expected]
    assert STRICT.mask_text(fill(template, SECRET)) == expected


OTHER_TEXTS = [
    "Authorization: SSWS §",
    "Cookie: theme=dark; sid=§",
    "password: three plain words §",
    "Login failed. password: two words §",
    'Authorization: Digest username="ann", response="§"',
    "Authorization: AWS4-HMAC-SHA256 Credential=a/b, SignedHeaders=host, Signature=§",
    "api_keys:\n  - first\n  - §\nregion: west",
    "secret: |\n  first line\n  §\nregion: west",
    "Use this **token:** `§`",
    "<secret><![CDATA[§]]></secret>",
    "https://§§0123@git.example/shop.git",
    "https://maps.example/a?key=§§§",
    "-----BEGIN OPENSSH PRIVATE KEY-----\nabc\n§\n-----END OPENSSH PRIVATE KEY-----",
    "-----BEGIN PRIVATE KEY-----\n§",
    *(
        f"found {prefix}§§§§§ in the log"
        for prefix in ("sk-", "sk-ant-", "sk_live_", "ghp_", "xoxb-", "AIza", "hf_")
    ),
    "found eyJ§§.eyJ§.§ in the log",
]
DATA = [
    {"passwords": ["§", "other"]},
    {"tokens": {"github": "§"}},
    {"credentials": {"user": "ann", "key": "§"}},
    {"accesstoken": "§"},
    {"SECRETKEY": "§"},
    {"privateKey": "§"},
    [{"Name": "/shop/db/password", "Type": "SecureString", "Value": "§"}],
    {"value": "§", "name": "X-Auth-Token"},
    {"default_value": "§", "key": "secret"},
    ["X-Api-Key", "§"],
    [["Host", "shop.example"], ["Authorization", "Negotiate §"]],
    ["psql", "--password", "§", "shop"],
]


@pytest.mark.parametrize("template", [*TEXTS, *OTHER_TEXTS, *DATA], ids=str)
def test_no_encoding_and_no_cut_shows_it(template):
    value = json.loads(fill(json.dumps(template, ensure_ascii=False), SECRET))
    text = value if isinstance(value, str) else json.dumps(value)
    once = json.dumps({"body": value})
    forms = [value, repr(value), once, json.dumps([once]), json.dumps(value, indent=2), f"?q={quote(text)}"]
    for form in [*forms, once.replace("/", "\\/").replace("=", "\\u003d").replace("<", "\\u003c")]:
        data = canonical_json({"result": form})
        shown = REDACTOR.redact_json(data, None)
        assert SECRET not in shown and json.loads(shown), form
        assert any(STRICT.find_in_json(data.decode())), form
    data = canonical_json(["." * 20, value, "." * 300])
    assert [limit for limit in range(0, 200, 3) if SECRET[:3] in REDACTOR.redact_json(data, limit)] == []


ORDINARY = [
    {"max_tokens": 5, "input_tokens": "12", "tokens": 7, "token_count": 3, "token_type": "bearer"},
    {"tokens": {"in": 1, "out": [2, 3]}, "completion_tokens_details": {"kind": "audio"}, "secrets": None},
    {"required": ["password", "username"], "columns": ["id", "token", "expires_2030"]},
    {"name": "max_tokens", "value": 5},
    [{"name": "password"}, {"name": "colour", "value": "red"}],
    [{"name": "colour", "value": "red"}, {"name": "password"}],
    {"flag": "--token", "next": 1, "pass": True, "first_pass": 2, "cookie": "chocolate"},
    "max_tokens: 5, tokens: 1,200 and max_tokens: unlimited",
    "Please reset your password before Friday. The password is too short, and the token was revoked.",
    "She was the bearer of bad news. Send a Bearer token. Basic understanding is enough.",
    "Meet in the secret 3rd-floor room. Unexpected token 'return' in a token.\nSecond2Line",
    {"auth": "oauth2", "author": "Ann4Books", "auth_method": "Basic4Ever"},
    "Replace <token>, then run it with <password>",
    "It keeps secrets, tokens and passwords.\nFirst, second, third.",
    "usage: login <user> <password> [--no-token] [--password-file FILE]",
    "PWD=/home/ann mkdir -p build && pip install sk-learn-contrib-lightning",
    "| password | email |\n|---|---|",
    "ssh://git@git.example/shop.git?key=name",
]


@pytest.mark.parametrize("value", ORDINARY, ids=str)
def test_ordinary_data_is_kept(value):
    for data in (canonical_json(value), canonical_json(json.dumps(value))):
        assert REDACTOR.redact_json(data, None) == data.decode()
        assert list(STRICT.find_in_json(data.decode())) == []


@pytest.mark.parametrize(
    "value",
    [
        {"page_token": "CiAKGjBpNDd2", "nextToken": "CiAKGjBpNDd2", "token": "EUR"},
        {"password": None, "api_key": "", "secret": "***", "token": "${GITHUB_TOKEN}", "authorization": True},
        {"password_hint": "first pet", "secret_santa": "Ann"},
        {"headers": {"Accept": "text/html"}},
        "To change your password: open the settings and choose a new one.",
        "Password: must be 8 characters",
        "Send Authorization: Bearer <your token>",
    ],
    ids=str,
)
def test_what_is_masked_to_be_safe_is_no_reason_to_refuse_a_call(value):
    data = canonical_json(value)
    assert "[redacted]" in REDACTOR.redact_json(data, None)
    assert list(STRICT.find_in_json(data.decode())) == []


@pytest.mark.parametrize(
    "value",
    [
        "Reset your password: https://shop.example/reset/8f3a2c",
        "Bearer bonds are sold by the Bearer Shares desk.",
        "Lifetime of the token: 5 minutes",
        "Authorization: pending approval",
        "The secret: good butter",
        "Credentials: MBA, CPA",
        "def login(user: str, password: str, token: Token | None = None):",
        "password: str",
        'key = from_env("API_KEY", default=None)',
        "client = Client(api_key=api_key, password=settings.db_password, token=tokens[0])",
        "if not password:\n    raise ValueError(sha256_hint)",
        'fetch(url, {credentials: "same-origin"})',
        "credentials: include",
        "token: ${{ secrets.GITHUB_TOKEN }}",
        "secret: /run/secrets/db",
        'API_KEY = "SHOP_API_KEY"',
        "login(\n    password,\n    remember,\n)",
        {
            "credentials": "include",
            "password": {"type": "string", "minLength": 8},
            "tokens": ["Hello", "world"],
        },
    ],
    ids=str,
)
def test_prose_code_and_settings_are_no_reason_to_refuse_a_call(value):
    assert list(STRICT.find_in_json(canonical_json(value).decode())) == []


@pytest.mark.parametrize(
    "value",
    [
        "password: swordfish",
        "password: correct horse battery staple",
        "Password: Summer.2031",
        "password=Tr0ub4dor(3",
        "DB_PASSWORD=blue_moon7 make",
        "password: 1234",
        "password=Max.Power1!",
        "API_TOKEN=abcdefghij",
        "token: 482913",
        "Authorization: Bearer abcdefgh",
        "Use Bearer kQzXpLwRtYvN to log in",
        'password: str = "swordfish"',
        'if token:\n    login(password="swordfish")',
        "auth:\n  user: ann\n  password: swordfish",
        "Reset your password: https://shop.example/reset?token=8f3a2c9d",
        {"password": "password"},
        {"passwords": ["swordfish"]},
        {"credentials": {"password": "swordfish"}},
    ],
    ids=str,
)
def test_a_weak_secret_or_one_inside_code_is_a_reason(value):
    assert list(STRICT.find_in_json(canonical_json(value).decode()))
