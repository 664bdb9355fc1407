"""Python names for operations, parameters and inputs, whose own names may be any text."""

import keyword
import re
import unicodedata
from collections.abc import Container, Iterable
from itertools import count

WAIT_FOR = "wait_for"
"""The argument with which a call waits for another whose result it does not read."""


def python_name(name: str) -> str:
    name = re.sub(r"\W", "_", unicodedata.normalize("NFKC", name))
    name = name if name.isidentifier() else "_" + re.sub(r"(?a)\W", "_", name)
    return f"{name}_" if keyword.iskeyword(name) or name == WAIT_FOR else name


def unused_name(name: str, taken: Container[str]) -> str:
    return next(each for n in count(1) if (each := name if n == 1 else f"{name}_{n}") not in taken)


def by_python_name(names: Iterable[str]) -> dict[str, str]:
    """Each name under a Python name of its own, in the order given."""
    names = list(names)
    taken, found = set(names), {}
    for name in names:
        alias = name if (plain := python_name(name)) == name else unused_name(plain, taken)
        taken.add(alias)
        found[alias] = name
    return found
