"""Loads a protocol: parses it, builds the model and validates it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from governor.errors import ProtocolError
from governor.protocol import tree
from governor.protocol.builder import ProtocolBuilder
from governor.protocol.diagnostics import Diagnostics
from governor.protocol.macros import PlanFileReader, inline_plans, plan_file_reader
from governor.protocol.model import Protocol
from governor.protocol.validation import validate_protocol
from governor.util.error_text import shorten


def load(source: str | os.PathLike[str] | Mapping[str, Any] | Protocol) -> Protocol:
    """Load a file, a dict or a Protocol. A ProtocolError lists every problem, one on each line."""
    problems = Diagnostics("protocol")
    if isinstance(source, Mapping):
        source = ProtocolBuilder(problems).read_section(Protocol, tree.from_dict(source, problems), ())
    if isinstance(source, Protocol):
        return _validate(source, problems)
    if not isinstance(source, str | os.PathLike):
        raise ProtocolError(f"A protocol is a path, a dict or a Protocol, not {type(source).__name__}.")
    name = shorten(os.fspath(source), 1000)
    text, read_plan = read_text(Path(source), name), plan_file_reader(Path(source).parent)
    return parse(text, name=name, read_plan=read_plan, needs_keys=True)


def parse(
    text: str, *, name: str, read_plan: PlanFileReader | None = None, needs_keys: bool = False
) -> Protocol:
    """Load YAML text. Errors show `name` as the file. `read_plan` reads a macro's `plan` file."""
    if len(text.encode(errors="replace")) > tree.MAX_BYTES:
        raise ProtocolError(f"{name}: {tree.TOO_LARGE}")
    problems = Diagnostics(name)
    root = tree.from_yaml(text.removeprefix("\ufeff"), problems)
    if needs_keys and root.value in (None, {}, ""):
        raise ProtocolError(
            f"{name}: The file has no keys, so it would enforce nothing. {_no_keys_hint(text)}"
        )
    return _validate(ProtocolBuilder(problems).read_section(Protocol, root, ()), problems, read_plan)


def _no_keys_hint(text: str) -> str:
    if len(text.strip().splitlines()) == 1 and "#" in text and ":" in text:
        return "It is one line, and all of that is a comment. Restore its line breaks."
    return "If you mean that, write `mode: enforce`."


def _validate(protocol: Protocol, problems: Diagnostics, read_plan: PlanFileReader | None = None) -> Protocol:
    validate_protocol(protocol, problems)
    protocol = inline_plans(protocol, problems, read_plan or plan_file_reader(Path()))
    if problems.messages:
        raise problems.error()
    return protocol


def read_text(path: Path, name: str) -> str:
    if "\n" in str(path):
        raise ProtocolError("Expected the path of a protocol, not its text. Pass a file or a dict.")
    try:
        with path.open("rb") as file:
            data = file.read(tree.MAX_BYTES + 1)
    except FileNotFoundError:
        raise ProtocolError(f"{name}: No such file. Check the path, or run `governor init`.") from None
    except IsADirectoryError:
        raise ProtocolError(f"{name}: This is a folder. Give the path of a YAML file.") from None
    except (OSError, ValueError) as error:
        raise ProtocolError(f"{name}: Cannot read the file: {getattr(error, 'strerror', error)}.") from None
    if len(data) > tree.MAX_BYTES:
        raise ProtocolError(f"{name}: {tree.TOO_LARGE}")
    try:
        return data.decode(json.detect_encoding(data))  # YAML and JSON allow the same encodings.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ProtocolError(f"{name}:{line}: This is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
