"""The table in docs/clients.md is what the conformance runs observe. To write it again:

UPDATE_CLIENTS_TABLE=1 pytest tests/conformance/clients/test_table.py
"""

import os
import re

import pytest

from tests.conformance.clients.cases import CASES
from tests.support.paths import ROOT
from tests.support.providers.clients import CLIENTS, is_async

PAGE = ROOT / "docs/clients.md"
TABLE = re.compile(r"<!-- BEGIN GENERATED TABLE[^\n]*-->\n(.*?)<!-- END GENERATED TABLE -->", re.DOTALL)


def passes(check):
    try:
        check()
    except AssertionError:
        return False
    return True


def verdict(results):
    return "Yes" if all(results) else "In some modes" if any(results) else "No"


def row(name, outcome_of):
    cases = [case for case in CASES if case.name == name]
    outcomes = [outcome_of(case) for case in cases]
    modes = {
        "sync": any(not is_async(case.mode) for case in cases),
        "async": any(is_async(case.mode) for case in cases),
        "streamed": any("stream" in case.mode for case in cases),
    }
    clamped = verdict([passes(outcome.check_clamped) for outcome in outcomes])
    return [
        name,
        ", ".join(mode for mode, tested in modes.items() if tested),
        verdict([passes(outcome.check_capped) for outcome in outcomes]),
        "No output" if CLIENTS[name].embeds else clamped,
        verdict([passes(outcome.check_billed) for outcome in outcomes]),
    ]


@pytest.mark.slow
def test_the_documented_table_is_what_is_observed(outcome_of):
    rows = [["Client", "Calls", "Capped", "Clamped", "Billed"], *(row(name, outcome_of) for name in CLIENTS)]
    header, *lines = [f"| {' | '.join(cells)} |\n" for cells in rows]
    observed = "".join([header, "|---" * len(rows[0]) + "|\n", *lines])

    if os.environ.get("UPDATE_CLIENTS_TABLE"):
        page = PAGE.read_text(encoding="utf-8")
        start, end = TABLE.search(page).span(1)
        PAGE.write_text(page[:start] + observed + page[end:], encoding="utf-8")

    assert TABLE.search(PAGE.read_text(encoding="utf-8"))[1] == observed, __doc__
