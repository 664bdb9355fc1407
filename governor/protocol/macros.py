"""The macros' stored plans are read and checked on loading, since they are needed when all else has failed."""

import re
from collections.abc import Callable
from pathlib import Path

from governor.errors import GovernorError
from governor.protocol.diagnostics import KeyPath, Problems
from governor.protocol.model import Macro, Protocol


def plans_in(folder: Path) -> Callable[[str], str]:
    def read_plan(path: str) -> str:
        from governor.plan_format.reader import read_plan_file

        return read_plan_file(folder / path)

    return read_plan


def with_plans(protocol: Protocol, problems: Problems, read_plan: Callable[[str], str]) -> Protocol:
    """The protocol with each plan's text in place of its path."""
    if not any(macro.plan for macro in protocol.planning.macros):
        return protocol
    macros = tuple(
        _with_plan(macro, ("planning", "macros", index, "plan"), problems, read_plan)
        for index, macro in enumerate(protocol.planning.macros)
    )
    return protocol.model_copy(update={"planning": protocol.planning.model_copy(update={"macros": macros})})


def _with_plan(macro: Macro, path: KeyPath, problems: Problems, read_plan: Callable[[str], str]) -> Macro:
    from governor.plan_format.reader import read_plan as parse_plan
    from governor.planning.validation import check_alone

    if not macro.plan or problems.full:
        return macro
    text, name = macro.plan, ""
    try:
        if not ("{" in text and re.search(r"(?i)graph\b", text)):
            text, name = read_plan(text), f"{text}: "
        check_alone(parse_plan(text))
    except GovernorError as error:
        for line in str(error).split("\n"):
            problems.add(path, name + line)
    return macro.model_copy(update={"plan": re.sub(r"\r\n?", "\n", text).strip()})
