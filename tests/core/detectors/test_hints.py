from hypothesis import given
from hypothesis import strategies as st

from governor.detectors.hints import any_of

LETTERS = "ae_.[\\Kß"


@given(st.lists(st.text(LETTERS, min_size=1, max_size=3), min_size=1, max_size=5), st.text(LETTERS))
def test_the_pattern_is_found_where_a_hint_is(hints, text):
    assert bool(any_of(hints).search(text)) == any(hint in text for hint in hints)
