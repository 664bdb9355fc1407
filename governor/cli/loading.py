"""Options that name the user's code or give it values."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

from governor.errors import GovernorError
from governor.util.serialization import maybe_parse_json


def imported(flag: str, name: str, example: str, *, call: bool = False) -> Any:
    """What `module:attribute` or `file.py:attribute` names. With `call`, a function stands for its result."""
    module, found, attribute = name.rpartition(":")
    if not found:
        raise GovernorError(f"{flag} {name} must name a module and what is in it, as in {flag} {example}.")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).absolute().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        thing = getattr(importlib.import_module(module), attribute)
        return thing() if call and inspect.isfunction(thing) else thing
    except Exception as error:
        raise GovernorError(f"Cannot load {flag} {name}: {type(error).__name__}: {error}") from None


def named_value(flag: str, option: str, example: str) -> tuple[str, Any]:
    """`name=value`, where the value is JSON, text or @FILE."""
    name, found, text = option.partition("=")
    if not found:
        raise GovernorError(f"{flag} {option} needs a value, as in {flag} {example}.")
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
            f"The value for {name} starts like JSON but is not valid JSON. Mend it (JSON takes straight "
            "double quotes), or put it in double quotes if it is text."
        )
    return name.strip(), value
