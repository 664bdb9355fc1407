"""What has been released may grow, but never change. Do not regenerate a snapshot to make a test pass."""

import pytest

from governor.operations import file_read, http_get, sql_query
from tests.compat.snapshots import breaking_changes, read_snapshot
from tests.compat.surface import SURFACES

# These limits can also be written by label. A released protocol loads with the same values and types.
WIDENED = [
    f"Protocol.budget.shared fields: {name} changed from '{types}, = None' to '{types} model, = None'"
    for name, types in [
        ("total", "Decimal NoneType"),
        ("max_tokens", "NoneType int"),
        ("credits", "Decimal NoneType"),
    ]
]


@pytest.mark.parametrize("name", SURFACES)
def test_nothing_released_is_removed_or_changed(name):
    assert breaking_changes(read_snapshot(name), SURFACES[name]()) == (WIDENED if name == "api" else [])


@pytest.mark.parametrize(
    ("operation", "arguments"),
    [(file_read, ["."]), (http_get, []), (sql_query, [{"shop": "sqlite:///shop.db"}])],
)
def test_built_in_operations_take_the_released_settings(operation, arguments):
    settings = {
        "name": "lookup",
        "description": "Looks things up.",
        "output_schema": {"type": "object"},
        "timeout_seconds": 3,
        "rate_limit": "5/minute",
        "retries": 4,
        "backoff_seconds": 2,
    }
    made = operation(*arguments, **settings)
    assert {name: getattr(made, name) for name in settings} == settings


@pytest.mark.parametrize(
    ("current", "changes"),
    [
        ({"f()": {"a": "= 1", "b": "= 2"}, "g()": {"c": "required"}}, []),
        ({}, ["f() is missing"]),
        ({"f()": {}}, ["f(): a is missing"]),
        ({"f()": {"a": "= 2"}}, ["f(): a changed from '= 1' to '= 2'"]),
        ({"f()": {"a": "= 1", "b": "required"}}, ["f(): b is new and required"]),
    ],
)
def test_only_optional_additions_are_compatible(current, changes):
    assert breaking_changes({"f()": {"a": "= 1"}}, current) == changes
