import pytest

from governor import ProtocolError
from governor.live_protocol.amendments.keys import format_limit, with_value
from governor.protocol import load, parse, warnings_for


def grounded(text, more=""):
    return parse(f"tools: {{{more} send: {{constraints: {{grounded: {text}}}}}}}", name="rules.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("to", ("to",)),
        ("{}", ()),
        (
            "{to: [User, Contacts], cc.address: prompt}",
            {"to": ("user", "Contacts"), "cc.address": ("prompt",)},
        ),
    ],
)
def test_grounded_is_a_list_or_a_mapping(text, expected):
    assert grounded(text).tools["send"].constraints.grounded == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{to: []}", "grounded.to: This needs at least one value"),
        ("{to: }", "grounded.to: This needs at least one value"),
        ("{to: 'web_*'}", "is a glob"),
        ("{to: 'user, prompt'}", "is several names"),
    ],
)
def test_bad_sources_get_one_error(text, message):
    with pytest.raises(ProtocolError, match=message) as caught:
        grounded(text)
    assert "\n" not in str(caught.value)


def test_sources_are_part_of_the_hash_and_survive_an_amendment():
    protocol, key = grounded("{to: user}"), ("tools", "send", "constraints")
    assert len({each.hash for each in (protocol, grounded("{to: prompt}"), grounded("to"))}) == 3
    assert format_limit(with_value(protocol, (*key, "max_repeats"), 2), (*key, "grounded")) == "{to: [user]}"


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("contact", "Did you mean `contacts`?"),
        ("usr", "Did you mean `user`?"),
        ("wiki", "list it under `tools`"),
    ],
)
def test_a_source_that_names_no_tool_is_reported(source, hint):
    (warning,) = warnings_for(
        grounded(f"{{to: [user, prompt, contacts, crm_find, {source}]}}", "contacts: , 'crm_*': , '*': ,")
    )
    assert warning.startswith(f"tools.send.constraints.grounded: The source `{source}`") and hint in warning


def test_a_list_that_replaces_a_globs_sources_is_reported():
    (warning,) = warnings_for(grounded("[to]", "'*': {constraints: {grounded: {to: user}}},"))
    assert "This replaces" in warning


def test_tainted_with_nothing_untrusted_is_reported():
    tools = {"send": {"constraints": {"approval": "tainted"}}}
    (warning,) = warnings_for(load({"tools": tools}))
    assert warning.startswith("tools.send.constraints.approval: `tainted` is never true")
    assert warnings_for(load({"tools": tools | {"web_*": {"untrusted": True}}})) == []
