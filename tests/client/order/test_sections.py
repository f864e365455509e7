"""A slice or a concatenation of a mix keeps the mix's order, and so its weights in each batch."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError, Plan, concat
from shardwire.order.feistel import Permutation


def indices(plan):
    return [index for batch in plan for index in batch.tolist()]


def web_in_batches(source):
    batches = source.stream(Plan(source, 8, epochs=2))
    return [sum(record[:1] == b"w" for record in batch) for batch in batches]


NEIGHBOURS = {
    "head": lambda mixed: mixed[:32],
    "rest": lambda mixed: mixed[5:37],
    "reversed": lambda mixed: mixed[::-1],
    "range": lambda mixed: mixed.select(range(8, 40)),
    "array": lambda mixed: mixed.select(np.arange(8, 40)),
    "falling list": lambda mixed: mixed.select([*range(31, -1, -1)]),
    "mapped": lambda mixed: mixed.map(bytes)[4:].map(bytes)[:32],
    "concat": lambda mixed: concat([mixed, mixed[:0], mixed[:16]]),
    "nested": lambda mixed: concat([concat([mixed[:8], mixed]).map(bytes), mixed])[8:-8],
}


@pytest.mark.parametrize("view", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_batches_keep_the_weights_and_epochs_stay_within_the_view(mixed, view):
    source = pickle.loads(pickle.dumps(view(mixed)))
    assert set(web_in_batches(source)) == {6}
    assert indices(Plan(source, 8, epochs=2)) == [*range(len(source))] * 2


def test_mixes_in_turn_each_keep_their_own_weights(parts, mixed):
    later = shardwire.mix(parts, [1, 1], 16, start=mixed.counts(24))
    assert web_in_batches(concat([mixed[:24], later])) == [6, 6, 6, 4, 4] * 2


def test_other_sources_beside_a_mix_are_shuffled_anew_for_each_epoch(parts, mixed):
    web, code = parts
    source = concat([web[:10], code[:10], mixed, web[:20]])
    first, second = np.reshape(indices(Plan(source, 7, epochs=2)), (2, 80)).tolist()
    for epoch in (first, second):
        assert epoch[20:60] == [*range(20, 60)]
        assert sorted(epoch) == [*range(80)]
        assert max(epoch[:10]) >= 10 and max(epoch[:20]) < 20
    assert first[:20] != second[:20] and first[60:] != second[60:]
    assert first[:20] != [index - 60 for index in first[60:]]
    assert first != indices(Plan(source, 7, seed=1))


@given(outer=st.slices(100), inner=st.slices(100), batch_size=st.integers(1, 9))
def test_any_slice_follows_the_definition(parts, mixed, outer, inner, batch_size):
    source = concat([parts[1][:9], mixed, parts[0][:11], mixed[:25], parts[1][:15]])
    in_mix = [False] * 9 + [True] * 40 + [False] * 11 + [True] * 25 + [False] * 15
    for part in (outer, inner):
        gaps = abs(part.step or 1) > 1 and len(in_mix[part]) > 1
        source, in_mix = source[part], [each and not gaps for each in in_mix[part]]
    expected = []
    for epoch in range(2):
        start = 0
        for stop in [*np.flatnonzero(np.diff(in_mix)) + 1, len(in_mix)] if in_mix else []:
            stream = f"section/{start:x}" if any(in_mix) else ""
            order = np.arange(stop - start)
            if not in_mix[start]:
                order = Permutation(stop - start, 3, stream).take(order, epoch)
            expected, start = expected + (start + order).tolist(), stop
    assert indices(Plan(source, batch_size, seed=3, epochs=2)) == expected


def test_a_selection_with_gaps_is_shuffled_like_any_source(mixed):
    for source in (mixed[::2], mixed.select([0, 2, 1, 3]), mixed.select([0, 1, 1, 3])):
        assert indices(Plan(source, epochs=2)) == indices(Plan(len(source), epochs=2))


def test_a_state_goes_on_in_the_order_that_it_names(parts, mixed):
    source = concat([parts[1], mixed[:30]])
    for saved_for, name in ((source, "sections-1"), (len(source), "feistel-1")):
        plan = Plan(saved_for, 8, epochs=2)
        state = json.loads(json.dumps(plan.state(2)))
        resumed = Plan(source, 5, epochs=2, state=state)
        assert indices(resumed) == indices(plan)[16:]
        assert state["order"] == resumed.at_epoch(1).state(1)["order"] == name
    with pytest.raises(ConfigError, match=r"'sections-1', which does not fit"):
        Plan(len(source), state=Plan(source, 8).state(1))


def test_the_order_never_changes(parts, mixed):
    source = concat([parts[1][:5], mixed[:3], parts[0][:4]])
    expected = [3, 2, 4, 1, 0, 5, 6, 7, 8, 10, 9, 11, 4, 0, 1, 2, 3, 5, 6, 7, 9, 8, 11, 10]
    assert indices(Plan(source, seed=7, epochs=2)) == expected
