"""Finds payment cards, IBANs, US Social Security numbers and email addresses."""

import re
from collections.abc import Iterator
from functools import lru_cache

from governor.detectors.regions import Region

_GAP = r"[ \t+_\-\xa0\u2009-\u2015\u202f\u2212]"
"""What groups digits: a space, also as a URL writes it, or a dash."""
_DIGITS = re.compile(r"\d++")
_HASH = r"(?=[\d-]{0,64}+[a-fA-F])(?:[\da-fA-F]{32,}+|[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12})"
_NUMBERS = re.compile(
    rf"(?<![^\W_]){_HASH}|(?P<digits>\d{{4}}(?:\.\d{{4}}){{3}}(?!\d)|\d\.\d++|\d++(?:(?:{_GAP}{{1,3}}+|\r?\n)\d++)*+)"
)
_GROUPINGS = ((4, 4, 4, 4, 3), *((4, 4, 4, last) for last in (4, 3, 2, 1)), (4, 6, 5), (4, 6, 4), (8, 8))
_ISSUERS = re.compile(
    r"""4(?:\d{12}|\d{15}|\d{18})                                            # Visa
      | (?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}     # Mastercard
      | 3[47]\d{13}                                                          # American Express
      | 3(?:0[0-5]|[689]\d)\d{11}(?:\d\d)?                                   # Diners Club
      | (?:6011|64[4-9]\d|65\d\d|62\d\d|352[89]|35[3-8]\d|220[0-4])\d{12}(?:\d{3})?  # Discover, UnionPay, JCB, Mir
      | (?:5018|5020|5038|5893|6304|6759|676[1-3]|508\d|60[78]\d)\d{12}(?:\d{3})?    # Maestro, RuPay
    """,
    re.X,
)
_IBAN_START = re.compile(rf"(?<![^\W_])([A-Za-z]{{2}}){_GAP}?[0-9]{{2}}(?=(?:{_GAP}?[A-Za-z0-9]){{11}})")
_SSN = re.compile(
    rf"(?<![^\W_])(?<!\d[-.])(?!000|666|9)\d{{3}}(?P<gap>{_GAP}|\.|)(?!00)\d\d(?P=gap)(?!0000)\d{{4}}(?![^\W_]|[-.]\d)"
)
_SSN_LABEL = re.compile(r"(?i)(?<![a-z])ssn|(?-i:Ssn|SSN)|social[\W_]?sec")
_EMAIL = re.compile(
    r"(?<![\w.%+-])(?!(?<=\\)[nrt])[\w.%+-]++@(?:[\w-]{1,63}+\.){1,8}(?P<last>[^\W\d_]{2,24}+)(?![\w-])"
)
_BEFORE_LOGIN = re.compile(
    r"(?:://(?:[\w.%-]++:)?|\b(?:ssh|sftp|ssh-copy-id)(?: -\w++(?: [^\s-]\S*+(?= ))?)* )\Z"
)
_REMOTE_PATH = re.compile(r":(?:[~/]|[\w.-]++/)")
_FILE_ENDINGS = {"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "json", "service"}


def find_payment_cards(text: str, key: str = "") -> Iterator[Region]:
    """A number counts if it has an issuer's prefix and length, and a valid check digit."""
    for run in _NUMBERS.finditer(text):
        if not run["digits"] or len(run[0]) < 13 or run[0][1] == ".":
            continue
        groups = list(_DIGITS.finditer(text, *run.span()))
        sizes = tuple(len(group[0]) for group in groups)
        # A whole number may be grouped in any way. Among other numbers, only the usual ways count.
        is_phone = text.endswith("+", 0, run.start()) and sum(sizes) < 16
        slices = [groups] if sum(sizes) in (15, 16) and not is_phone else []
        for at, size in enumerate(sizes):
            if size >= 13 and not is_phone:
                slices.append(groups[at : at + 1])
            elif size in (4, 8):
                slices += [groups[at : at + len(g)] for g in _GROUPINGS if sizes[at : at + len(g)] == g]
        for parts in slices:
            if _is_card("".join(part[0] for part in parts)):
                yield Region(parts[0].start(), parts[-1].end())


@lru_cache(maxsize=1)
def _iban_forms() -> dict[str, re.Pattern[str]]:
    """By country, a pattern for the length that its IBANs have."""
    from stdnum import numdb

    forms = {}
    for _, country, _, properties, _ in numdb.get("iban").prefixes:
        length = 4 + sum(map(int, _DIGITS.findall(properties["bban"])))
        forms[country] = re.compile(rf"(?:{_GAP}?[A-Za-z0-9]){{{length}}}(?![^\W_])")
    return forms


def _is_card(digits: str) -> bool:
    if not digits.isascii():
        digits = "".join(str(int(digit)) for digit in digits)
    if not _ISSUERS.fullmatch(digits):
        return False
    from stdnum import luhn

    return bool(luhn.is_valid(digits))


def find_ibans(text: str, key: str = "") -> Iterator[Region]:
    """A number counts if it has its country's structure and valid check digits."""
    for start in _IBAN_START.finditer(text):
        if (form := _iban_forms().get(start[1].upper())) and (found := form.match(text, start.start())):
            from stdnum import iban

            if iban.is_valid(re.sub(_GAP, "", found[0]), check_country=False):
                yield Region(*found.span())


def find_us_ssns(text: str, key: str = "") -> Iterator[Region]:
    """An SSN has no check digit, so nine digits in a row count only after a label or under a key that says so."""
    for found in _SSN.finditer(text):
        if found["gap"] or _SSN_LABEL.search(
            f"{key[:100]} {text[max(0, found.start() - 40) : found.start()]}"
        ):
            yield Region(*found.span())


def find_emails(text: str, key: str = "") -> Iterator[Region]:
    for found in _EMAIL.finditer(text) if "@" in text else ():
        if found["last"].lower() not in _FILE_ENDINGS and not _is_login(text, found):  # as logo@2x.png
            yield Region(*found.span())


def _is_login(text: str, found: re.Match[str]) -> bool:
    """Whether it is a user at a host, as Git, SSH and URLs write that."""
    if found[0].startswith("git@") or _REMOTE_PATH.match(text, found.end()):
        return True
    is_user = "@" in text[found.end() : found.end() + 64].partition(" ")[0].partition("/")[0]  # of a URL
    return not is_user and _BEFORE_LOGIN.search(text, max(0, found.start() - 80), found.start()) is not None
