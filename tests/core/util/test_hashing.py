from hypothesis import given, settings
from hypothesis import strategies as st

from governor.util.hashing import HashChains
from governor.util.serialization import to_payload


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abc"), max_size=5), max_size=12))
def test_a_conversations_hash_does_not_depend_on_what_was_seen_before(conversations):
    chains = HashChains(watch_edits=True)
    for messages in conversations:
        chain, _ = chains.update(messages, lambda message: message)
        assert (chain.payload.hash, chain.payload.size) == (
            to_payload(messages).hash,
            to_payload(messages).size,
        )
