"""Checks that an installed framework has the private parts that its adapter uses."""

import pkgutil
from collections.abc import Mapping


def missing_attributes(required: Mapping[str, str]) -> list[str]:
    """`required` maps a `module` or `module:Class` to the names that it must have, with spaces between them."""
    missing = []
    for owner, names in required.items():
        try:
            found = pkgutil.resolve_name(owner)
        except (ImportError, AttributeError):
            found = None
        present = {*dir(found), *getattr(found, "__dataclass_fields__", ())}
        missing += [f"{owner.replace(':', '.')}.{name}" for name in names.split() if name not in present]
    return missing
