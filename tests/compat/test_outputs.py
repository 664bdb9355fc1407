"""Exit codes, and the keys and value types of JSON output. Keys may be added, but never removed or changed."""

import pytest

from tests.compat.outputs import describe_output, describe_routes
from tests.compat.snapshots import breaking_changes, read_snapshot

OUTPUTS = read_snapshot("outputs")


@pytest.mark.parametrize("command", OUTPUTS)
def test_a_command_keeps_its_released_output(command):
    assert breaking_changes({command: OUTPUTS[command]}, {command: describe_output(command)}) == []


def test_the_viewer_keeps_its_released_routes():
    assert breaking_changes(read_snapshot("routes"), describe_routes()) == []
