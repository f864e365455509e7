import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire.order.feistel import CHUNK, Permutation
from shardwire.order.order import MAX_LENGTH
from shardwire.order.plan import Plan
from shardwire_core.errors import ConfigError

TAILS = ["pad", "exact", "fill", "drop"]
layouts = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 7),
        "world_size": st.integers(1, 4),
        "tail": st.sampled_from(TAILS),
    }
)
bounds = st.none() | st.integers(-20, 20)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, 5, -1, -3]))


class Data:
    def __init__(self, length, fingerprint):
        self.length, self.fingerprint = length, fingerprint

    def __len__(self):
        return self.length


def lists(batches):
    return [batch.tolist() for batch in batches]


def ranks(length, world_size, **arguments):
    return [Plan(length, rank=r, world_size=world_size, **arguments) for r in range(world_size)]


def step(plans, k):
    """What all ranks read at step k, without the repeats."""
    return [index for plan in plans for index in plan[k][plan.valid(k)].tolist()]


def order(length, epoch):
    return Permutation(length).take(np.arange(length), epoch).tolist()


@pytest.fixture
def computed(monkeypatch):
    """The size of each call to the permutation."""
    sizes, take = [], Permutation.take

    def counting(self, positions, epoch):
        sizes.append(positions.size)
        return take(self, positions, epoch)

    monkeypatch.setattr(Permutation, "take", counting)
    return sizes


@pytest.mark.parametrize(
    ("tail", "last"),
    [
        ("pad", [[12, 13], [14, 0], [15, 1]]),
        ("exact", [[12, 13], [14], [15]]),
        ("fill", [[12, 13, 0, 1], [14, 2, 3, 4], [15, 5, 6, 7]]),
        ("drop", [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]),
    ],
)
def test_the_last_step_is_split_evenly(tail, last):
    assert lists(p[-1] for p in ranks(16, 3, batch_size=4, shuffle=False, tail=tail)) == last


@given(st.integers(0, 60), layouts)
def test_ranks_together_read_each_epoch_in_its_order(length, layout):
    plans = ranks(length, epochs=2, **layout)
    batch_size, world_size, tail = layout["batch_size"], layout["world_size"], layout["tail"]
    kept = length - length % (batch_size * world_size) if tail == "drop" else length
    steps = range(2 * plans[0].batches_per_epoch)
    for plan in plans:
        assert lists(plan) == lists(plan[k] for k in steps)
        assert len(plan) == len(steps)
        assert all(batch.dtype == np.int64 for batch in plan)
    for epoch in range(2):
        read = [i for k in steps if plans[0].epoch(k) == epoch for i in step(plans, k)]
        assert read == order(length, epoch)[:kept]
    for k in steps:
        sizes = [len(plan[k]) for plan in plans]
        repeats = sum(sizes) - len(step(plans, k))
        if tail == "pad":
            assert len(set(sizes)) == 1 and repeats < world_size
        elif tail == "exact":
            assert max(sizes) - min(sizes) <= 1 and repeats == 0
        else:
            assert set(sizes) == {batch_size}


@given(st.integers(1, 60), st.lists(st.tuples(layouts, st.integers(0, 12)), min_size=2, max_size=5))
def test_any_chain_of_resumes_goes_on_where_the_last_run_stopped(length, runs):
    orders = [order(length, epoch) for epoch in range(3)]
    state, epoch, offset, seen = None, 0, 0, 0
    for layout, most in runs:
        plans = ranks(length, epochs=3, state=state, **layout)
        size = layout["batch_size"] * layout["world_size"]
        least = size if layout["tail"] == "drop" else 1
        stop = min(most, len(plans[0]))
        for k in range(stop):
            if length - offset < least:
                epoch, offset = epoch + 1, 0
            expected = orders[epoch][offset : offset + size]
            assert (plans[0].epoch(k), step(plans, k)) == (epoch, expected)
            offset, seen = offset + len(expected), seen + len(expected)
        if stop and length - offset < least:
            epoch, offset = epoch + 1, 0
        state = json.loads(json.dumps(plans[0].state(stop)))
        assert (state["epoch"], state["offset"], state["records_seen"]) == (epoch, offset, seen)
        for plan in plans:
            assert plan.state(stop) == state
            assert lists(plan.resume(state)) == lists(plan)[stop:]


@pytest.mark.parametrize("tail", TAILS)
def test_the_end_of_an_epoch_resumes_into_the_next(tail):
    plan = Plan(10, 4, epochs=2, tail=tail)
    resumed = Plan(10, 1, epochs=2, state=plan.state(plan.batches_per_epoch))
    assert resumed.start_epoch == 1
    assert np.concatenate(list(resumed.rest_of_epoch())).tolist() == order(10, 1)


def test_a_finished_run_resumes_empty_or_with_more_epochs():
    end = Plan(10, 4, epochs=2).state(6)
    finished = Plan(10, 3, epochs=2, state=end)
    assert (len(finished), list(finished), finished.state(0)) == (0, [], end)
    assert lists(Plan(10, 10, epochs=3, state=end)) == [order(10, 2)]
    with pytest.warns(UserWarning, match="past the end of a run with epochs=1"):
        assert not Plan(10, 4, epochs=1, state=end)


def test_a_plan_asks_for_epochs_instead_of_being_empty():
    plan = pickle.loads(pickle.dumps(Plan(10, 4)))
    end = plan.state(3)
    for later in (lambda: Plan(10, state=end), lambda: plan.resume(end), lambda: plan.at_epoch(1)):
        with pytest.raises(ConfigError, match="Pass epochs"):
            later()
    assert len(Plan(10, 4, state=plan.state(2))) == 1
    assert not Plan(10, 4, epochs=1, state=end)


@given(st.integers(0, 60), st.integers(1, 7), st.integers(1, 6))
def test_spread_gives_each_record_once_in_equal_numbers_of_batches(length, batch_size, world_size):
    layout = {"batch_size": batch_size, "world_size": world_size, "tail": "spread", "epochs": 2}
    fewest_steps = -(-length // (batch_size * world_size))
    if fewest_steps * world_size > length:
        with pytest.raises(ConfigError, match="each record once"):
            ranks(length, **layout)
        return
    plans = ranks(length, **layout)
    assert {len(plan) for plan in plans} == {2 * fewest_steps}
    assert all(1 <= len(batch) <= batch_size for plan in plans for batch in plan)
    read = [index for batches in zip(*plans, strict=True) for batch in batches for index in batch]
    assert read == order(length, 0) + order(length, 1)
    for plan in plans:
        for k in range(len(plan)):
            assert plan.valid(k).tolist() == [True] * len(plan[k])
            assert lists(plan.resume(plan.state(k))) == lists(plan[k:])


def test_a_loader_can_go_epoch_by_epoch():
    whole = Plan(10, 4, epochs=None, tail="drop")
    plan = whole.resume(Plan(10, 3).state(1))
    assert lists(plan.rest_of_epoch()) == [order(10, 0)[3:7]]
    assert plan.batches_per_epoch == 2
    assert plan.at_epoch(1).state(0) == plan.rest_of_epoch().state(1)
    assert plan.at_epoch(0) == whole
    assert lists(plan.at_epoch(5).rest_of_epoch()) == lists(whole[10:12])
    assert whole.at_epoch(5).state(0) == whole.state(10)


@given(slices, slices)
def test_slices_act_like_those_of_a_list(outer, inner):
    whole = Plan(23, 2, epochs=3, rank=1, world_size=2)
    whole = whole.resume(whole.state(2))
    part, numbers = whole[outer][inner], range(len(whole))[outer][inner]
    assert lists(part) == lists(part[k] for k in range(len(part))) == lists(whole)[outer][inner]
    assert lists(reversed(part)) == lists(part)[::-1]
    assert lists(map(part.valid, range(len(part)))) == lists(map(whole.valid, numbers))
    assert lists(part.rest_of_epoch()) == lists(whole[k] for k in numbers if whole.epoch(k) == 0)


def test_only_a_slice_without_gaps_has_a_state():
    plan = Plan(100, 4)
    assert plan[5:].state(2) == plan.state(7)
    with pytest.raises(ConfigError, match="slice with step 2"):
        plan[::2].state(1)


def test_batch_numbers_are_checked_like_list_indices():
    plan = Plan(10, 4, shuffle=False)
    assert lists([plan[-1], plan[np.int32(-3)]]) == [[8, 9], [0, 1, 2, 3]]
    assert plan.state(-1) == plan.state(2)
    for call, past in ((plan.__getitem__, 3), (plan.valid, 3), (plan.epoch, 3), (plan.state, 4)):
        for k in (past, -4):
            with pytest.raises(IndexError, match="plan of 3 batches"):
                call(k)
        with pytest.raises(TypeError, match="must be an integer"):
            call(1.0)


def test_an_array_is_a_source_unless_it_has_no_axes():
    assert [Plan(source).length for source in (np.array(7), np.array([7]))] == [7, 1]


def test_a_plan_can_be_searched():
    plan = Plan(4, 2, shuffle=False, epochs=2)
    assert [2, 3] in plan and [3, 2] not in plan
    assert (plan.count([2, 3]), plan.index([2, 3]), plan.index([2, 3], 2)) == (2, 1, 3)
    with pytest.raises(ValueError, match="not a batch"):
        plan.index([9])


def test_an_endless_plan_has_every_batch_but_no_end():
    plan = Plan(5, 2, epochs=None)
    expected = lists(Plan(5, 2, epochs=1000))
    assert plan and plan.num_batches is None
    assert lists(itertools.islice(plan, 3000)) == expected
    assert lists(itertools.islice(plan[1::2], 1500)) == expected[1::2]
    assert plan[3 * 10**30].tolist() == order(5, 10**30)[:2]
    assert lists(plan[: 6 * 10**30 : 3 * 10**30]) == [order(5, 0)[:2], order(5, 10**30)[:2]]
    with pytest.raises(TypeError, match="never ends"):
        len(plan)
    for k in (-1, slice(-2, None), slice(None, None, -1)):
        with pytest.raises(IndexError, match="no end"):
            plan[k]


@pytest.mark.parametrize("length", [10**12 + 1, MAX_LENGTH])
@pytest.mark.parametrize(("batch_size", "world_size"), [(1, 1), (5, 3)])
def test_a_huge_run_crosses_an_epoch_and_resumes_there(length, batch_size, world_size):
    plans = ranks(length, world_size, batch_size=batch_size, epochs=4, tail="fill")
    size, last = batch_size * world_size, 3 * plans[0].batches_per_epoch - 1
    positions = np.array(range((length - 1) // size * size, length))
    assert step(plans, last) == Permutation(length).take(positions, 2).tolist()
    assert step(plans, last + 1) == Permutation(length).take(np.arange(size), 3).tolist()
    assert plans[0].state(last + 1)["records_seen"] == 3 * length
    resumed = plans[-1].resume(plans[0].state(last))
    assert lists(resumed[:3]) == lists(plans[-1][last : last + 3])


def test_batches_may_be_larger_than_a_block_or_than_the_dataset():
    assert np.concatenate(list(Plan(50_000, CHUNK + 1))).tolist() == order(50_000, 0)
    assert lists(Plan(3, 10**30)) == [order(3, 0)]
    assert lists(Plan(2, 5, shuffle=False, tail="fill")) == [[0, 1, 0, 1, 0]]


@pytest.mark.parametrize("stride", [1, 8, 1001, -3])
def test_a_steady_reader_computes_little_but_its_own_indices(computed, stride):
    plan = Plan(10**12, 64, rank=3, world_size=512)
    part = slice(10_000, 10_000 + 2000 * stride, stride)
    by_number = lists(plan[k] for k in range(len(plan))[part])
    assert sum(computed) <= 2000 * 64 + 3 * CHUNK and len(computed) <= 11
    computed.clear()
    assert lists(plan[part]) == by_number
    assert sum(computed) == 2000 * 64


def test_many_tiny_epochs_are_shuffled_together(computed):
    assert lists(Plan(3, 4, epochs=5000))[-1] == order(3, 4999)
    assert len(computed) < 10


def test_changing_a_batch_changes_nothing_else():
    plan = Plan(10, 4, epochs=2)
    expected = lists(plan)
    for k, batch in enumerate(plan):
        assert batch.tolist() == plan[k].tolist() == expected[k]
        batch[:] = plan[k][:] = -1
        plan.valid(k)[:] = False
    assert lists(plan) == lists(plan[k] for k in range(6)) == expected
    assert plan.valid(0).all()
    with pytest.raises(AttributeError):
        plan.batch_size = 8


def test_threads_can_share_a_plan():
    plan = Plan(200_000, 512)
    expected = lists(plan)
    numbers = [k * 37 % len(plan) for k in range(600)]
    with ThreadPoolExecutor(8) as pool:
        assert lists(pool.map(plan.__getitem__, numbers)) == [expected[k] for k in numbers]


def test_a_pickle_holds_neither_the_source_nor_computed_batches():
    plan = Plan(list(range(100_000)), 16, seed=3)[5::2]
    batch = plan[7]
    pickled = pickle.dumps(plan)
    assert len(pickled) < 1500
    assert pickle.loads(pickled) == plan
    assert np.array_equal(pickle.loads(pickled)[7], batch)


def test_repr_shows_settings_position_and_slice():
    plan = Plan(np.int64(10), np.int32(4), seed=np.uint8(1), epochs=None)
    text = "Plan(10, batch_size=4, seed=1, shuffle=True, epochs=None, rank=0, world_size=1, "
    assert repr(plan) == text + "tail='pad')"
    assert repr(plan.resume(plan.state(4))[1::2]).endswith("from epoch 1 offset 4)[1::2]")


def test_the_saved_form_never_changes():
    plan = Plan(Data(10, "abc"), np.int64(4), seed=np.int64(-7), epochs=2)
    assert json.loads(json.dumps(plan.state(np.int64(4)))) == {
        "version": 1,
        "order": "feistel-1",
        "seed": -7,
        "length": 10,
        "fingerprint": "abc",
        "epoch": 1,
        "offset": 4,
        "records_seen": 14,
    }


def test_other_data_of_the_same_length_needs_check_data_off():
    state = Plan(Data(10, "old"), 4).state(1)
    with pytest.raises(ConfigError, match=r"old.*new.*check_data=False"):
        Plan(Data(10, "new"), 4, state=state)
    assert Plan(Data(10, "new"), 4, state=state, check_data=False).state(0)["fingerprint"] == "new"
    assert len(Plan(10, 4, state=state)) == 2
    with pytest.raises(ConfigError, match="10 records, but this one has 11"):
        Plan(Data(11, "new"), 4, state=state, check_data=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "saved with seed=1, but this plan has seed=0"),
        ({"order": "sequential"}, "saved with shuffle=False"),
        ({"order": "later-1"}, "order 'later-1'.*upgrade"),
        ({"version": 2, "order": None}, "version 2.*upgrade"),
        ({"version": 0}, "damaged: 'version'"),
        ({"offset": 10}, "damaged: 'offset'"),
        ({"epoch": -1}, "damaged: 'epoch'"),
        ({"records_seen": 5}, "damaged: 'records_seen'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        Plan(10, 4, state=Plan(10, 4).state(1) | change)


@pytest.mark.parametrize("key", Plan(10).state(0))
def test_a_missing_or_garbled_field_is_named(key):
    state = Plan(10, 4).state(1)
    for garbage in (1.5, True, [], np.arange(3)):
        with pytest.raises(ConfigError, match=f"damaged: '{key}'"):
            Plan(10, state=state | {key: garbage})
    del state[key]
    with pytest.raises(ConfigError, match=f"has no '{key}'"):
        Plan(10, state=state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": -1}, "length must be from 0"),
        ({"source": 2**63}, "length must be from 0"),
        ({"source": 1e6}, "a source or a whole number"),
        ({"source": "train@8.bagz"}, "shardwire.open"),
        ({"source": Data(3, b"x")}, "fingerprint must be a str"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"seed": None}, "seed must be an integer"),
        ({"shuffle": "no"}, "shuffle must be True, False, 'blocks' or"),
        ({"epochs": -1}, "epochs must be at least 0"),
        ({"rank": -1}, "rank must be at least 0"),
        ({"rank": 2, "world_size": 2}, "rank must be below world_size=2"),
        ({"world_size": 0}, "world_size must be at least 1"),
        ({"tail": "dorp"}, "did you mean 'drop'"),
        ({"state": '{"version": 1}'}, "must be the dict"),
        ({"source": 0, "epochs": None}, "dataset is empty"),
        ({"tail": "drop", "epochs": None}, "leaves out all 10 records"),
    ],
)
def test_a_bad_argument_gets_one_sentence(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Plan(**{"source": 10} | arguments)
