from hypothesis import given, settings
from hypothesis import strategies as st

from governor.telemetry.content import payload
from governor.telemetry.digests import Chains


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abc"), max_size=5), max_size=12))
def test_a_conversations_hash_does_not_depend_on_what_was_seen_before(conversations):
    chains = Chains(watch_edits=True)
    for messages in conversations:
        chain, _ = chains.follow(messages, lambda message: message)
        assert (chain.payload.hash, chain.payload.size) == (payload(messages).hash, payload(messages).size)
