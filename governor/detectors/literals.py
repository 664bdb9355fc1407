"""Decides whether the value of a secret's name is a credential, or only prose, code or a setting.

A call is refused for a credential, so this asks for more than redaction does.
"""

import re

from governor.detectors.secret_names import SecretName

PUNCTUATION = " \t\r\n\\\"'`*[]}.\u2022\u2026"

_PLACEHOLDER = re.compile(
    r"""(?ix) (?:(?:bearer|basic)\b[ ]?)? (?: \$[{(]?\w+(?::?[-?][a-z ]*)? | <[\w -]+> | \$?\{\{? [\w .]+
        | %(?:\(\w+\))?s | [a-z_][\w.]*+\(.* | x{3,} | (?:your|fake|dummy|example)[\w -]+ | (?:os\.|process\.env).* )?
    | null | none | nil | undefined | true | false | yes | off | redacted | hidden | required | optional | missing
    | expired | invalid | incorrect | unknown | unchanged | changed | reset | empty | enabled | disabled | default | n/a
    | (?:secret)?(?:str|string|bytes) | int | bool(?:ean)? | number | text | any | object | varchar | value"""
)
_PLAIN_WORDS = re.compile(r"(?:[A-Za-z][a-z']*+\d?(?!\w)|\d{1,3}+(?!\w)|[ ,.!?-])*+")
_SENTENCE_WORD = re.compile(
    r"""(?ix)\b(?:an?|and|are|as|at|be|by|can|for|from|has|if|in|is|it|must|not?|of|on|or|please|see|that|the|this
    |to|use|was|when|will|with|your?|pass(?:word|phrase)s?|characters|days|minutes)\b"""
)
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token) +(?=\S{6,}\Z)")
_QUOTED = re.compile(r"""[bru]?\\*+["'`]""")
_STRUCTURE = re.compile(r"[\[{(]|[^\n]*+\n")
_ITEM = re.compile(
    r"""(?mx) ["']([^\s"'\\]++)(?=\\*+["'](?![ ]*+:)) | ^[ \t]*+(?:-[ ]|[\w-]++:[ ])?([^\s"'\[{(]\S*+)[ \t\r]*+$
    | [\[,][ ]?([\w-]++)(?=[ ]?[,\]])"""
)
_WORD = re.compile(r"""[^\s"'`,;=<>\[\]\\]++""")
_LOCATION = re.compile(
    r"(?i)[a-z]++://|www\.|(?:~|\.{0,2})/[\w.-]{1,16}(?:/|\Z)|[\w.+-]++@[\w-]++\.[a-z.]++\Z"
)
_EXPRESSION = re.compile(
    r"""(?x) (?:await[ ]|not[ ]|new[ ]|[*&!])? [A-Za-z_]\w*+
        (?: (?:\.[A-Za-z_]\w*+)*+ (?:\(|\[|<[A-Za-z]) | (?:\.[A-Za-z_][A-Za-z_]*+\d?(?!\w))++
          | [ ]++(?:[|=+]|if[ ]|or[ ]) )
    | f\\*+["'] | lambda\b | [a-z_]++=(?:None|True|False|str|\\*+["']{2})"""
)
_VARIABLE = re.compile(r"[A-Za-z]*+\d?(?:_++[A-Za-z]++\d?)++[,;:)]*+|[A-Za-z]++(?:[,;]|\)[,;:)]*+)")
_TERM = re.compile(
    r"""(?ix) (?:sha|md|aes|rsa?|hs|es|utf|base|u?int|float|oauth|auth|ipv|tlsv?|sslv?|x|rfc|iso|pbkdf|argon|krb|s|ec|v)
    -?\d{1,4}(?![\d]) | \A0x[\da-f]{1,8}\Z | \A\d{1,4}-?(?:[a-z]{1,2}|bit|digit|days?|hours?|min\w*)\Z
    | \A\d{4}-\d\d-\d\d.*"""
)
_LETTER_AND_DIGIT = re.compile(r"(?=.*?\d).*?[^\W\d_]|\d{6,}\Z")
_DIGIT = re.compile(r"\d")
_REGEX_SYNTAX = re.compile(r"[\[\]{}()|^]")
_UNLIKE_CODE = re.compile(r"[\w.-]++(?:[@#$%^&*]++\w|!(?!=))")
_SYMBOL = re.compile(r"\w[!@#$%^&*]++\w")
_CASE_CHANGE = re.compile(r"[a-z][A-Z](?![a-z]{2})|[A-Z]{2}[a-z](?![a-z])")
_INNER_DIGITS = re.compile(r"[A-Za-z]\d++(?=[A-Za-z])")
_ONE_RUN = re.compile(r"[a-z]{20,}|[A-Z]{20,}")
_NAME_PARTS = re.compile(r"[A-Z]?[a-z]++|[A-Z]++(?![a-z])")
_CREDENTIAL_TOKEN = re.compile(r"(?i:access|auth|api|bearer|refresh|session|bot)[\W_]?(?i:token)|_TOKEN")
_AMBIGUOUS_WORDS = ("token", "auth", "authorization", "cookie", "credential")
_PASSWORD_WORDS = ("password", "passwd", "passphrase", "pwd", "_pass")
_MAX_WORD = 256


def is_placeholder(value: str) -> bool:
    return _PLACEHOLDER.fullmatch(value.strip(PUNCTUATION)) is not None or value.strip("\"'").endswith("...")


def is_plain_words(value: str) -> bool:
    return _PLAIN_WORDS.fullmatch(value.strip(PUNCTUATION)) is not None


def looks_generated(word: str) -> bool:
    """Whether it is unlike a word, a name in code, a technical term, a date, a path and a URL."""
    word = word[:_MAX_WORD].strip("()*{}.:!?")
    if len(word) < 6 or _LOCATION.match(word) or _EXPRESSION.fullmatch(word) or _VARIABLE.fullmatch(word):
        return _is_random(word) and not _LOCATION.match(word)
    if _LETTER_AND_DIGIT.match(_TERM.sub("", word)) or _SYMBOL.search(word) or _ONE_RUN.fullmatch(word):
        return True
    return len(_CASE_CHANGE.findall(word)) > 1


def is_credential(name: SecretName, label: str, value: str) -> bool:
    """`label` is the name as it is written. `value` has its quotes, if there are any."""
    bare, is_quoted = value.strip(PUNCTUATION), _QUOTED.match(value) is not None
    is_location = _LOCATION.match(bare) and ("://" in bare or name.word not in _PASSWORD_WORDS)
    if len(bare) < 3 or is_location or (is_placeholder(value) and not _is_random(bare)):
        return False
    if not is_quoted and _STRUCTURE.match(value):
        return _holds_credential(name, value)
    if not is_quoted and _EXPRESSION.match(value) and not _is_random(bare):
        # A type may be followed by a default: `password: str = "..."`.
        default = value.partition(" = ")[2][:_MAX_WORD].rstrip(",)")
        return _QUOTED.match(default) is not None and is_credential(name, label, default)
    if scheme := _SCHEME.match(bare):
        return looks_generated(token := bare[scheme.end() :]) or not _is_name(token, label)
    if any(looks_generated(word) for word in _WORD.findall(bare)):
        return True
    # What is left is made of words. They count only under a name that has no other meaning.
    if name.word in _AMBIGUOUS_WORDS and not (_CREDENTIAL_TOKEN.search(label) and len(bare) >= 6):
        return False
    if " " in bare:
        is_phrase = is_quoted or (bare.islower() and is_plain_words(bare))
        return name.word in _PASSWORD_WORDS and is_phrase and not _SENTENCE_WORD.search(bare)
    if name.word in _PASSWORD_WORDS and (is_quoted or _DIGIT.search(bare)):
        return True
    if is_quoted:
        return not _is_name(bare, label)
    return not (name.plural or _VARIABLE.fullmatch(value) or _is_name(bare, label))


def _holds_credential(name: SecretName, value: str) -> bool:
    """For a list, an object or an indented block. The secret names inside it are judged by themselves."""
    items = (found[found.lastindex or 0] for found in _ITEM.finditer(value))
    if name.word in _PASSWORD_WORDS and value.startswith("[") and _QUOTED.match(value, 1):
        return not all(map(is_placeholder, items))
    return any(looks_generated(each) and not _REGEX_SYNTAX.search(each) for each in items)


def _is_random(text: str) -> bool:
    """Whether its first word mixes symbols, digits and cases more than a name in code does."""
    word = text[:_MAX_WORD].partition(" ")[0]
    if _UNLIKE_CODE.match(word) or len(_CASE_CHANGE.findall(word)) > 3:
        return True
    return len(_INNER_DIGITS.findall(_TERM.sub("", word))) > 1


def _is_name(value: str, label: str) -> bool:
    """Whether it has the last word of its own label, as a variable or a type does: `api_key=openai_key`."""
    wanted = [each.lower() for each in _NAME_PARTS.findall(label)[-1:]]
    return any(each.lower() in (*wanted, "token") for each in _NAME_PARTS.findall(value))
