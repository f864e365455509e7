from hypothesis import given
from hypothesis import strategies as st

from shardwire_protos import lane


@given(st.lists(st.binary(max_size=5), max_size=6), st.integers(0, 30))
def test_a_short_call_goes_on_from_the_very_next_byte(pieces, done):
    assert b"".join(lane.after(list(map(memoryview, pieces)), done)) == b"".join(pieces)[done:]
