"""Reads and checks the macros' fallback plans at load time, so that a bad one is found before it is needed."""

import re
from collections.abc import Callable
from pathlib import Path

from governor.errors import GovernorError
from governor.plan_format.checker import check_structure
from governor.plan_format.reader import read_plan, read_plan_file
from governor.protocol.diagnostics import Diagnostics, KeyPath
from governor.protocol.model import Macro, Protocol

PlanFileReader = Callable[[str], str]


def plan_file_reader(folder: Path) -> PlanFileReader:
    """Return a function that reads a plan file by its path relative to `folder`."""
    return lambda path: read_plan_file(folder / path)


def inline_plans(protocol: Protocol, problems: Diagnostics, read_file: PlanFileReader) -> Protocol:
    """Return the protocol with each plan's text in place of its path."""
    if not any(macro.plan for macro in protocol.planning.macros):
        return protocol
    macros = tuple(
        _inline_plan(macro, ("planning", "macros", index, "plan"), problems, read_file)
        for index, macro in enumerate(protocol.planning.macros)
    )
    return protocol.model_copy(update={"planning": protocol.planning.model_copy(update={"macros": macros})})


def _inline_plan(macro: Macro, path: KeyPath, problems: Diagnostics, read_file: PlanFileReader) -> Macro:
    if not macro.plan or problems.full:
        return macro
    text, prefix = macro.plan, ""
    try:
        if not ("{" in text and re.search(r"(?i)graph\b", text)):
            text, prefix = read_file(text), f"{text}: "
        check_structure(read_plan(text))
    except GovernorError as error:
        for line in str(error).split("\n"):
            problems.add(path, prefix + line)
    return macro.model_copy(update={"plan": re.sub(r"\r\n?", "\n", text).strip()})
