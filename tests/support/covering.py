"""`pytest --covering` runs each value of each parameter of a test, but not every combination of them.

That is "each choice" coverage. The conformance and compatibility suites still run in full.
"""

import random
from collections import defaultdict

from tests.support.paths import ROOT

COMPLETE_FOLDERS = {ROOT / "tests/compat", ROOT / "tests/conformance"}


def pytest_addoption(parser):
    parser.addoption(
        "--covering", action="store_true", help="run each parameter's values, not all combinations"
    )


def pytest_collection_modifyitems(config, items):
    if not config.option.covering:
        return
    cases = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and COMPLETE_FOLDERS.isdisjoint(item.path.parents):
            cases[item.parent, item.originalname].append(item)
    redundant = {item for (_, name), group in cases.items() for item in _redundant(group, seed=name)}
    config.hook.pytest_deselected(items=list(redundant))
    items[:] = [item for item in items if item not in redundant]


def _redundant(cases, seed):
    """The cases that are left once a greedy choice has covered every value."""
    shuffled = random.Random(seed).sample(cases, len(cases))
    # pytest has no public list of a case's ids, one for each `parametrize` and fixture.
    values = {case: set(enumerate(case.callspec._idlist)) for case in shuffled}
    uncovered = set().union(*values.values())
    while uncovered:
        uncovered -= values.pop(max(values, key=lambda case: len(values[case] & uncovered)))
    return values
