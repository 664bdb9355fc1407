"""Parses options that import the user's code or pass values to it."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

from governor.errors import GovernorError
from governor.util.serialization import maybe_parse_json


def import_object(flag: str, name: str, example: str, *, call: bool = False) -> Any:
    """Import `module:attribute` or `file.py:attribute`. With `call`, a function is called for its result."""
    module, colon, attribute = name.rpartition(":")
    if not colon:
        raise GovernorError(f"{flag} {name} must name a module and an attribute, as in {flag} {example}.")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).absolute().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        target = getattr(importlib.import_module(module), attribute)
        return target() if call and inspect.isfunction(target) else target
    except Exception as error:
        raise GovernorError(f"Cannot load {flag} {name}: {type(error).__name__}: {error}") from None


def parse_assignments(flag: str, options: list[str] | None, example: str) -> dict[str, Any]:
    """Parse each `name=value`, where the value is JSON, text or @FILE."""
    values = {}
    for option in options or ():
        name, equals, text = option.partition("=")
        if not equals:
            raise GovernorError(f"{flag} {option} needs a value, as in {flag} {example}.")
        values[name.strip()] = _parse_value(name, text)
    return values


def _parse_value(name: str, text: str) -> Any:
    if text.startswith("@"):
        try:
            text = Path(text[1:]).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise GovernorError(
                f"Cannot read {text[1:]}: {error.strerror}. For text that starts with @, put it in double quotes."
            ) from None
        except UnicodeDecodeError:
            raise GovernorError(f"{text[1:]} is not UTF-8 text. Save it as UTF-8.") from None
    value = maybe_parse_json(text)
    if value is text and text.lstrip().startswith(("{", "[")):
        raise GovernorError(
            f"The value for {name} starts like JSON but is not valid JSON. Fix it (JSON needs straight "
            "double quotes), or put it in double quotes if it is text."
        )
    return value
