"""One value changes, and the rest of the text stays."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.live_protocol.amendments.keys import format_limit
from governor.live_protocol.amendments.yaml_edit import apply_change, as_yaml
from governor.live_protocol.document import ProtocolDocument
from governor.protocol import tree
from governor.protocol.diagnostics import Diagnostics
from tests.support.paths import ROOT

CALLS = ("tools", "pay", "constraints", "max_calls_per_task")
SHIPPED = sorted((ROOT / "protocols").glob("*.yaml"))


@pytest.mark.parametrize(
    ("key", "value", "before", "after"),
    [
        (("budget", "total"), 5, "BUDGET:\n  Total: '$2'  # why\n", "BUDGET:\n  Total: 5  # why\n"),
        (("budget", "total"), 5, "budget:  # none\ntask: a", "budget:\n  total: 5  # none\ntask: a"),
        (("budget", "total"), 5, "budget: {}", "budget: {total: 5}"),
        (("budget", "total"), 5, "task: a  # one", "task: a  # one\nbudget:\n  total: 5"),
        (
            ("budget", "total"),
            5,
            '{"task": "\U0001f600",}',
            '{"task": "\U0001f600", "budget": {"total": 5},}',
        ),
        (
            CALLS,
            5,
            "tools:\n  pay:\n    description: |\n      Pays.\n  # next\n  Pay:\n",
            "tools:\n  pay:\n    description: |\n      Pays.\n"
            "    constraints:\n      max_calls_per_task: 5\n  # next\n  Pay:\n",
        ),
        (
            CALLS,
            5,
            "tools: {Pay: {}}",
            "tools: {Pay: {}, pay: {constraints: {max_calls_per_task: 5}}}",
        ),
        (
            (*CALLS[:3], "rate_limit"),
            "9/minute",
            "tools: {pay: {constraints: {rate_limit_seconds: 2}}}",
            'tools: {pay: {constraints: {rate_limit: "9/minute"}}}',
        ),
        (
            (*CALLS[:3], "after"),
            ["b"],
            "tools:\n pay:\n  constraints:\n   after:\n   - a\n\n# end\n",
            'tools:\n pay:\n  constraints:\n   after: ["b"]\n\n# end\n',
        ),
    ],
)
def test_the_rest_of_the_text_is_preserved(key, value, before, after):
    assert apply_change(ProtocolDocument.of("test", before, {}), key, value).text == after


@pytest.mark.parametrize(
    "entries", ["pay: &a {X}, look: *a", "look: &a {X}, pay: *a", "look: &a {X}, pay: {<<: *a}"]
)
def test_an_anchor_does_not_spread_the_change(entries):
    entry = "constraints: {max_calls: 1, max_repeats: 2}, spec: {output: {enum: ['1e3', 1e3, 'null', null, true]}}"
    old = ProtocolDocument.of("test", f"tools: {{{entries.replace('X', entry)}}}", {})
    tools = apply_change(old, CALLS, 5).protocol.tools
    assert tools["look"] == old.protocol.tools["look"]
    assert (tools["pay"].constraints.max_calls_per_task, tools["pay"].constraints.max_repeats) == (5, 2)


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_shipped_protocols_keep_their_comments(file):
    old = ProtocolDocument.read(file, file.name)
    keys = [("tools", name, "constraints", "max_repeats") for name in [*old.protocol.tools, "new"]]
    for key in [*keys, ("execution", "max_steps"), ("budget", "allocations", "llm", "max_calls")]:
        new = apply_change(old, key, 77)
        assert (format_limit(new.protocol, key), new.text.count("#")) == ("77", old.text.count("#"))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text() | st.sampled_from(["null", "NULL", "~", "*a", "!!x", "a: b", "a #b", "- a", "[a]"]))
def test_any_text_is_one_ascii_line_that_reads_back(text):
    written = as_yaml(text)
    assert written.isascii() and written.isprintable()
    read = tree.from_yaml(f"key: {written}", Diagnostics("test")).value["key"].value
    assert read == text
