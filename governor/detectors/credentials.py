"""Finds secrets that have no name beside them, by their own form."""

import re
from collections.abc import Iterator

from governor.detectors.hints import any_of
from governor.detectors.regions import Region

# Each pattern is listed under texts of which it needs one, since those are much quicker to find.
_ISSUED_TOKENS = {
    ("sk-",): r"sk-(?:proj-|ant-|(?=[\w-]{0,128}[A-Z\d]))[\w-]{16,}+",
    ("k_live_", "k_test_", "whsec_"): r"(?:[sr]k_(?:live|test)_|whsec_)\w{16,}+",
    ("ghp_", "gho_", "ghu_", "ghs_", "ghr_"): r"gh[pousr]_\w{20,}+",
    ("github_pat_", "glpat-", "shpat_", "lsv2_"): r"(?:github_pat_|glpat-|shpat_|lsv2_[ps][tk]_)[\w-]{20,}+",
    ("hf_", "npm_", "gsk_", "xai-"): r"(?:hf_|npm_|gsk_|xai-)[A-Za-z0-9]{30,}+",
    ("pypi-A", "ya29.", "SG."): r"(?:pypi-AgE|ya29\.|SG\.(?=[\w-]{22}\.))[\w.-]{20,}+",
    ("xox", "xapp-"): r"(?:xox[abeprs]|xapp)-[\w-]{10,}+",
    ("KIA", "SIA", "AIza"): r"A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{30,}+",
    ("eyJ",): r"eyJ[\w-]{8,}+\.[\w-]{2,}+(?:\.[\w-]++)*+",
}
_TOKEN = r"[\w.~+/=-]"
_BASE64 = "[A-Za-z0-9+/]"
_ARGUMENT = r"""["']?(?P<secret>(?<=')[^'\n]++|(?<=")[^"\n]++|[^\s"']++)"""
_FORMS: dict[tuple[str, ...], str] = {
    ("earer ", "EARER "): rf"(?:Bearer|BEARER|bearer(?! ++[a-z]{{1,15}}\b(?!{_TOKEN}{{2}}))) ++"
    rf"(?!(?i:tokens?|auth\w*|scheme|of)\b(?!{_TOKEN}{{2}}))(?P<secret>{_TOKEN}++)",
    ("Basic ",): rf"\bBasic (?={_BASE64}{{0,256}}[a-z0-9][A-Z])(?=[A-Za-z]{{0,256}}[\d=])"
    rf"(?P<secret>(?:{_BASE64}{{4}}){{2,}}+(?:{_BASE64}{{2,3}}=+)?)(?!\w)",
    ("://",): r"""://(?:[^\s/:"]*+:(?![\d]+/|@)|(?=[\w-]{16,}+:?@)(?=[\w-]{0,128}\d))"""
    r"""(?P<secret>(?:(?!://)[^\s"])+)(?=@)""",
    ("sig=", "ignature=", "key=", "auth="): r"(?i:[?&](?:[\w-]{0,16}signature|sig|auth|key(?==[\w-]{16})))="
    r"""(?P<secret>[^\s&#"'\\<]++)""",
    (
        "/services/",
        "/api/webhooks/",
    ): r"(?:hooks\.slack\.com/services|/api/webhooks)/(?P<secret>[\w/-]{20,}+)",
    ("PRIVATE KEY",): r"(?s)(?P<secret>-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
    r".*?(?:-----END [A-Z0-9 ]{0,40}-----|\Z))",
    ("curl ",): r"""\s(?:-[uU] ?|--(?:proxy-)?user[ =])["']?[^\s:"']{0,128}+:(?P<secret>[^\s"']++)""",
    ("mysql", "mariadb"): rf"(?:mysql|mariadb)[^\n]{{0,200}}? -p{_ARGUMENT}",
    ("sshpass ", "docker login "): rf"(?:sshpass|docker login)[^\n]{{0,200}}? -p ?{_ARGUMENT}",
    ("redis-cli ",): rf"redis-cli[^\n]{{0,200}}? -a {_ARGUMENT}",
    ("identified by ", "IDENTIFIED BY "): rf"(?i:identified by )(?=['\"]){_ARGUMENT}",
    **{hints: rf"(?<![\w-])(?P<secret>{pattern})" for hints, pattern in _ISSUED_TOKENS.items()},
}
_PATTERNS = [(hints, re.compile(pattern)) for hints, pattern in _FORMS.items()]
_HINT = any_of(hint for hints in _FORMS for hint in hints)

_CUT_URL_PASSWORD = re.compile(r'(://[^\s/:"]*+:)(?!\d+/)(?:(?!://)[^\s"])*+\Z')


def may_find_credentials(text: str) -> bool:
    return _HINT.search(text) is not None


def find_credentials(text: str) -> Iterator[Region]:
    for hints, pattern in _PATTERNS:
        if any(map(text.__contains__, hints)):
            yield from (Region(*found.span("secret")) for found in pattern.finditer(text))


def without_cut_password(text: str) -> str:
    """A URL's password is recognised by the @ after it, which a text that was cut may have lost."""
    return _CUT_URL_PASSWORD.sub(r"\1", text)
